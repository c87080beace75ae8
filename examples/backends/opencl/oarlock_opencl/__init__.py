"""An Oarlock backend for OpenCL 1.2."""
