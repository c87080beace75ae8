"""Passes that place the launches' results in memory."""
