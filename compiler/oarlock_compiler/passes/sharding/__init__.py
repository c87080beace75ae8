"""From a few annotations to the program that each device of a mesh runs."""
