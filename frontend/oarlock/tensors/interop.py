"""A tensor as text, as Python's numbers, and as the arrays of other libraries."""

from __future__ import annotations

import ctypes
import operator
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from oarlock.tensors import recording, trees
from oarlock_dialects import dtypes
from oarlock_dialects.dtypes import Array, DType

# NumPy exports none of these, whose numbers in DLPack are the values.
_DLPACK_CODES = {dtypes.BF16: 4, dtypes.F8E4M3FN: 10, dtypes.F8E5M2: 12, dtypes.F8E8M0FNU: 14}
# Where that number lies, by the name of the capsule.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_DLPACK_CPU = (1, 0)
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

# The operators of two tensors, by the names of NumPy's ufuncs. `tensor.py` fills it.
OPERATORS: dict[str, Callable[[Any, Any], Any]] = {}


def describe(data: Array) -> str:
    text = np.array2string(_widened(data), separator=", ", prefix="Tensor(")
    shape = f", shape={data.shape}" if "..." in text or (data.ndim > 1 and not data.size) else ""
    return f"Tensor({text}{shape}, dtype={data.dtype})"


def _widened(data: Array) -> Array:
    return data if data.dtype == dtypes.F16 else data.astype(dtypes.widened(data.dtype), copy=False)


class Convertible:
    """What only an eager tensor can do. It is no `ABC`, whose `isinstance` slows every op."""

    __slots__ = ()

    @property
    @abstractmethod
    def dtype(self) -> DType: ...

    @property
    @abstractmethod
    def ndim(self) -> int: ...

    @abstractmethod
    def _data(self, for_numpy: str | None = None) -> Array:
        """Nobody may write to it. `for_numpy` names the function of NumPy's that wants it."""

    def numpy(self) -> Array:
        """A copy. `np.asarray` gives a read-only array without one."""
        return self._data().copy()

    def tolist(self) -> Any:
        return _widened(self._data()).tolist()

    def item(self) -> Any:
        data = self._data()
        if data.size != 1:
            recording.refuse(
                "conversion",
                f"a tensor of shape {list(data.shape)} is not one number; "
                "reduce it first, as with sum(), any() or all()",
            )
        return _widened(data).item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        # NumPy asks this of an index first, and takes it for an array after a TypeError.
        return operator.index(self._data())

    def __format__(self, style: str) -> str:
        return format(self.item(), style) if style else str(self)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        view = self._data().view()
        view.flags.writeable = False
        return np.asarray(view, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        """`array + tensor` is the tensor's operator. The rest is NumPy's, and gives arrays."""
        if method == "__call__" and ufunc.__name__ in OPERATORS and not keywords:
            return OPERATORS[ufunc.__name__](*inputs)
        return _in_numpy(ufunc.__name__, getattr(ufunc, method), inputs, keywords)

    def __array_function__(
        self, function: Any, _: object, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        if function in (np.shape, np.ndim, np.size):
            return function.__wrapped__(*args, **keywords)
        return _in_numpy(function.__name__, function.__wrapped__, args, keywords)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    def __dlpack__(
        self, *, max_version: tuple[int, int] | None = None, copy: bool | None = None, **rest: Any
    ) -> Any:
        data = np.asarray(self)
        # Only DLPack 1.0 can say read-only, and PyTorch aborts on a negative stride.
        if copy is None and (max_version is None or min(data.strides, default=0) < 0):
            data = data.copy()
        if data.dtype not in _DLPACK_CODES:
            return data.__dlpack__(max_version=max_version, copy=copy, **rest)
        bits = data.view(f"uint{8 * data.itemsize}")
        capsule = bits.__dlpack__(max_version=max_version, copy=copy, **rest)
        name = _capsule_name(capsule)
        code = ctypes.c_uint8.from_address(_capsule_address(capsule, name) + _CODE_OFFSETS[name])
        code.value = _DLPACK_CODES[data.dtype]
        return capsule


def _in_numpy(
    name: str, function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    def as_array(leaf: Any) -> Any:
        if not isinstance(leaf, Convertible):
            return leaf
        leaf._data(for_numpy=name)
        return np.asarray(leaf)

    return function(*trees.mapped(as_array, args), **trees.mapped(as_array, keywords))
