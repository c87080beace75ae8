"""The kinds of fault that compilers are known for. Each name starts with its kind."""

from semantics_cases import (  # noqa: F401
    aliasing,
    dynamic_sizes,
    emptiness,
    indices,
    nan,
    numbers,
    reductions,
    rewrites,
    windows,
)
