"""Op builders with the semantics of PyTorch eager, shared by the importer and the tracer.

They promote types, broadcast, count negative axes from the end, and accept 0-d and empty tensors.
Each appends the dialect's strict ops inside `scope.building()`, and raises `CompileError` for
what eager rejects. Nothing here imports torch.
"""
