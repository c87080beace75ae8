"""Checks of a device library, which call its table directly."""
