"""The cases that are compiled and compared with the interpreter. Importing it fills `CASES`."""

from oarlock.conformance.cases import elementwise, models, products, structure  # noqa: F401
from oarlock.conformance.cases.drafting import CASES, Case

__all__ = ["CASES", "Case"]
