"""The public functions of tensors. Names follow NumPy, and results PyTorch.

Wherever a tensor is expected, a NumPy array may stand. In a trace it becomes a weight.
"""

from oarlock.functions.creation import asarray
from oarlock.tensors.tensor import Data, Length

__all__ = ["Data", "Length", "asarray"]
