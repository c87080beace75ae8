"""The CPU target: linalg to the vector dialect to LLVM."""
