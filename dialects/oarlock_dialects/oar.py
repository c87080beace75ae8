"""What MLIR's bindings import when they meet an op of the `oar` dialect.

It defines nothing, but must exist: they remember only a search that succeeds, and would otherwise
search the file system again for each op that a pass looks at.
"""
