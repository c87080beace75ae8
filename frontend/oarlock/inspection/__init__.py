"""What `oarlock inspect` and `oarlock bench --profile` show. Reading an artifact needs no MLIR."""
