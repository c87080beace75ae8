"""The refusal that the dialect and the compiler raise."""


class CompileError(Exception):
    """The program cannot be compiled. The message names the cause, and is meant for the user."""
