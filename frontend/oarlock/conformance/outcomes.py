"""What is tested, and what a case can come to."""

from __future__ import annotations

import enum
from dataclasses import dataclass


@dataclass(frozen=True)
class Subject:
    # A backend's name, perhaps with a variant.
    target: str
    # As for `oarlock.load`.
    device: str | None = None


class Status(enum.StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    # An op fell back and still gave the right result, or the device lacks an optional ability.
    UNSUPPORTED = "unsupported"


@dataclass(frozen=True)
class Outcome:
    name: str
    status: Status
    message: str = ""
    seconds: float = 0.0
    # The other cases that it takes to see the failure again.
    companions: tuple[str, ...] = ()


class FailureError(Exception):
    """The backend has broken a rule."""


class UnsupportedError(Exception):
    """The backend lacks what the check is about, and may."""
