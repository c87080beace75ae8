"""Custom kernels: functions of a user or a backend that take the place of ops."""
