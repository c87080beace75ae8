"""The half of the bundle that needs the compiler, and stays behind."""
