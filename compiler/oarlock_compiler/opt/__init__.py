"""`oarlock opt`: runs passes on IR and prints the result."""
