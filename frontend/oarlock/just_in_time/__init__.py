"""`oarlock.jit`: keeps the compiled traces of a function, and chooses one for each call."""
