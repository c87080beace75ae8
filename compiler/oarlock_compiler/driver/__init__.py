"""Takes a program through its stages."""
