"""Wording that several refusals share."""
