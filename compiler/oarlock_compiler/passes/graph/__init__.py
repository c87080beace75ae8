"""Passes that take graph IR and leave graph IR."""
