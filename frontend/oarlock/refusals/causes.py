"""Shortens another library's exception to a line of a refusal."""

_MAX_LENGTH = 300


def first_line(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if not lines:
        return type(error).__name__
    # A line that ends in a colon only introduces the next.
    line = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    if isinstance(error, KeyError):
        line = f"unknown key {line}"
    return line if len(line) <= _MAX_LENGTH else line[:_MAX_LENGTH] + "..."
