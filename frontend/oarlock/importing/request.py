"""What a user says about a model besides naming it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from oarlock_dialects.errors import CompileError


@dataclass(frozen=True)
class Examples:
    """Example inputs and their dynamic sizes, as `torch.export` takes them."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    dynamic_shapes: Any = None

    @staticmethod
    def checked(args: object, kwargs: object, dynamic_shapes: object) -> Examples:
        if not isinstance(args, tuple | list):
            raise CompileError(
                f"args must be a tuple of example inputs, not a {type(args).__name__}; "
                "write (x,) for a single one"
            )
        if not isinstance(kwargs, Mapping | None):
            raise CompileError(
                f"kwargs must be a dict of example inputs, not a {type(kwargs).__name__}"
            )
        return Examples(tuple(args), dict(kwargs or {}), dynamic_shapes)

    def __bool__(self) -> bool:
        return bool(self.args or self.kwargs) or self.dynamic_shapes is not None


@dataclass(frozen=True)
class Trust:
    """The parts of a model that may run code of their author's."""

    remote_code: bool = False
    pickles: bool = False


ALLOW_REMOTE_CODE = "If you trust it, pass --trust-remote-code (in Python, trust_remote_code=True)."
ALLOW_PICKLE = "If you trust it, pass --allow-pickle (in Python, allow_pickle=True)."
WITHOUT_WEIGHTS = "To compile without them, pass --no-weights (in Python, weights=False)."
