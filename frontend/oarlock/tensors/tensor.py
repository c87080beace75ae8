"""Tensors, which compute at once, or add to the program while a function is traced."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from mlir import ir
from numpy.typing import DTypeLike

from oarlock.op_builders import arithmetic, complexes, indexing, products, reductions, views
from oarlock.op_builders.promotion import Computed, category
from oarlock.tensors import eager, interop, recording, writes
from oarlock.tensors.dynamic_size import DynamicSize, public_size
from oarlock.tensors.eager import Held
from oarlock.tensors.keyword_aliases import with_aliases
from oarlock.tensors.routines import Builder
from oarlock.tensors.subscripts import Subscript, basic_view
from oarlock.tensors.varying_numbers import Varying, pinned
from oarlock_dialects import ops, sizes, tensors
from oarlock_dialects.dtypes import Array, DType
from oarlock_dialects.errors import CompileError
from oarlock_runtime import Error

Axes = int | Sequence[int] | None
Length = int | DynamicSize


def _plain(item: Any, on_data: Callable[[Any], Any]) -> Any:
    if isinstance(item, _DATA):
        return on_data(item)
    if isinstance(item, list | tuple):
        return [_plain(entry, on_data) for entry in item]
    if isinstance(item, slice):
        return slice(*_plain((item.start, item.stop, item.step), on_data))
    item = pinned(item)
    if isinstance(item, np.generic):
        if trace := recording.active():
            trace.notice(item)
        return item.item()
    return item._size if isinstance(item, DynamicSize) else item


def _held(item: Tensor | Array) -> Any:
    return item._read() if isinstance(item, Tensor) else item


def _in_program(item: Tensor | Array) -> ir.Value:
    value = _held(item)
    if isinstance(value, ir.Value):
        return value
    trace = recording.current()
    trace.notice(item)
    return trace.capture(value.data if isinstance(value, Held) else value)


def unwrap(item: Any) -> Any:
    """An argument of a tensor function in a trace, as the op builders take it."""
    return _plain(item, _in_program)


def _unwrap_number(item: Any) -> Any:
    value = item._as_input() if type(item) is Varying else None
    return unwrap(item) if value is None else Computed(value)


def apply_all(
    name: str, build: Builder, *args: Any, tensor_count: int = 1, numbers_as_data: bool = False
) -> list[Any]:
    """A tensor for each result of an op builder, whose first `tensor_count` arguments are tensors.

    Eager calls are quick only if `build` is the same object each time. `numbers_as_data` says
    that it takes a `Computed` for any number among `args`, to the same effect.
    """
    for item in args[:tensor_count]:
        if not isinstance(item, _DATA):
            recording.refuse(name, f"expected a tensor, but got a {item.__class__.__name__}")
    try:
        if recording.is_active():
            with recording.operation(name):
                built = build(*map(_unwrap_number if numbers_as_data else unwrap, args))
            results = built if isinstance(built, list | tuple) else [built]
        else:
            try:
                results = eager.call(name, build, _plain(args, _held), numbers_as_data)
            except CompileError as error:
                raise recording.refusal(name, error) from None
    except (TypeError, AttributeError) as error:
        # The builders trust the types of their settings, which the importer has from a schema.
        problem = "a setting has the wrong type; sizes and axes are integers, not floats or tensors"
        raise recording.refusal(name, problem) from error
    return [None if result is None else Tensor(result) for result in results]


def apply(
    name: str, build: Builder, *args: Any, tensor_count: int = 1, numbers_as_data: bool = False
) -> Tensor:
    """As `apply_all`, for a builder of one result."""
    results: list[Tensor] = apply_all(
        name, build, *args, tensor_count=tensor_count, numbers_as_data=numbers_as_data
    )
    return results[0]


def _binary(name: str, build: arithmetic.Binary) -> tuple[Callable[[Any, TensorLike], Tensor], ...]:
    """An operator, its reflection, and its in-place form."""
    tensor_count = 2 if build is products.matmul else 0

    def forward(left: Any, right: Any) -> Tensor:
        # A constant exponent chooses how a power is computed.
        as_data = build is not arithmetic.power or isinstance(right, _DATA)
        return apply(name, build, left, right, tensor_count=tensor_count, numbers_as_data=as_data)

    def in_place(target: Tensor, other: TensorLike) -> Tensor:
        result = forward(target, other)
        if category(result.dtype) > category(target.dtype):
            recording.refuse(name, f"cannot write {result.dtype} into a tensor of {target.dtype}")
        target._write(name, result)
        return target

    interop.OPERATORS[name] = forward
    return forward, lambda right, left: forward(left, right), in_place


def _reduction(name: str, build: Builder, summary: str) -> Callable[..., Tensor]:
    def reduction(x: Tensor | Array, /, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return apply(name, build, x, axis, keepdims)

    reduction.__name__ = reduction.__qualname__ = name
    reduction.__doc__ = summary
    return with_aliases(reduction)


def _spread(name: str, build: Builder) -> Callable[..., Tensor]:
    def spread(
        x: Tensor | Array, /, axis: Axes = None, *, keepdims: bool = False, ddof: float = 0
    ) -> Tensor:
        """The divisor is the count less `ddof`, which is 0 by default, as in NumPy."""
        return apply(name, build, x, axis, keepdims, ddof)

    spread.__name__ = spread.__qualname__ = name
    return with_aliases(spread)


def listed(items: Sequence[Any]) -> Any:
    """What a function got either one by one, or as one sequence."""
    return items[0] if len(items) == 1 and isinstance(items[0], Sequence | None) else items


def _index_array(items: Sequence[Any]) -> Array:
    return np.array(items, None if items else np.int64)


def identity(value: ir.Value) -> ir.Value:
    return value


class Tensor(interop.Convertible):
    """An array that Oarlock computes with. `oarlock.asarray` makes one.

    It is eager, and has its elements, except in a function that is being compiled. As in NumPy,
    slices, transposes and reshapes are views, and a write shows in all of them.
    """

    # A view has the tensor that owns the elements, that one's value when the view's was found,
    # and the steps from that one to this.
    _base: Tensor | None = None
    _base_value: Any = None
    _steps: tuple[writes.Step, ...] = ()
    _is_strided = False
    # NumPy copies some reshapes of strided views, and not others.
    _may_be_copy = False
    _recording: recording.Recording | None = None

    def __init__(self, value: ir.Value | Held) -> None:
        self._value: Any = value
        self._shape: sizes.Shape
        if isinstance(value, Held):
            self._shape, self._dtype = value.data.shape, value.data.dtype
        elif isinstance(value, ir.Value):
            self._recording = recording.current()
            self._region = self._recording.region
            self._shape, self._dtype = tensors.shape(value), tensors.dtype(value)
        else:
            raise Error("make a tensor with oarlock.asarray")

    @property
    def shape(self) -> tuple[Length, ...]:
        return tuple(map(public_size, self._shape))

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> Length:
        return public_size(
            sizes.product(self._shape) if self._recording else math.prod(self._shape)
        )

    def __repr__(self) -> str:
        if self._recording:
            return f"Tensor({sizes.format_shape(self._shape)}, {self.dtype})"
        return interop.describe(self._data())

    @property
    def _owner(self) -> Tensor:
        return self if self._base is None else self._base

    def _read(self) -> Any:
        """An `ir.Value` of the trace in progress, or else what an eager tensor holds."""
        if self._recording and self._recording is not recording.active():
            raise CompileError(
                "this tensor was made while a function was compiled, and has no data outside it; "
                "return it from that function"
            )
        if self._base is not None and self._base_value is not self._base._value:
            self._require_certain_view()
            whole = self._base._value
            if self._recording:
                self._value = writes.replayed(whole, self._steps)
            else:
                (self._value,) = eager.call("view", writes.replayed, unwrap([whole, self._steps]))
            self._base_value = whole
        return self._value

    def _data(self, for_numpy: str | None = None) -> Array:
        with recording.operation(f"numpy.{for_numpy}" if for_numpy else "conversion"):
            held = self._read()
            if self._recording:
                raise CompileError(
                    "a tensor has no data while it is compiled; use Oarlock's functions on it, "
                    "and oarlock.where or oarlock.cond in the place of `if`"
                )
            if for_numpy and held.is_differentiated:
                raise CompileError(
                    "NumPy would lose the derivative; use Oarlock's functions, or numpy() first"
                )
        if trace := recording.active():
            trace.notice_reading(self)
        data: Array = held.data
        return data

    def _require_certain_view(self) -> None:
        if self._may_be_copy:
            raise CompileError("a write involves a reshape of a strided view; call copy() first")

    def _write(self, name: str, value: Tensor) -> None:
        owner = self._owner
        with recording.operation(name):
            self._require_certain_view()
            if recording.is_active() and not owner._recording:
                raise CompileError(
                    "a compiled function cannot write to a tensor that it captures; "
                    "pass that as an argument"
                )
            if owner._recording and owner._region is not owner._recording.region:
                raise CompileError(
                    "a branch or a loop cannot write to a tensor from outside it; pass that as an "
                    "operand or in init, and return it"
                )
        owner._value = apply(name, writes.written, owner, value, self._steps)._value

    def _view(self, name: str, build: Builder, *args: Any) -> Tensor:
        view = apply(name, build, self, *args)
        view._base, view._base_value = self._owner, self._owner._value
        view._steps = (*self._steps, (build, unwrap(args)))
        view._is_strided = self._is_strided or build not in _RESHAPES
        view._may_be_copy = self._may_be_copy or (self._is_strided and build is views.reshape)
        return view

    def _subscript(self, key: Any) -> Subscript:
        items = key if isinstance(key, tuple) else (key,)
        arrays = [_index_array(item) if isinstance(item, list | tuple) else item for item in items]
        with recording.operation("index"):
            return Subscript.parse(_plain(arrays, identity), self.ndim)

    def __getitem__(self, key: Any) -> Tensor:
        subscript = self._subscript(key)
        view = self._view("index", basic_view, subscript.basic)
        return (
            apply("index", indexing.index, view, subscript.indices) if subscript.indices else view
        )

    def __setitem__(self, key: Any, value: TensorLike) -> None:
        subscript = self._subscript(key)
        view = self._view("assign", basic_view, subscript.basic)
        new = apply("assign", writes.assigned, view, subscript.indices, value, numbers_as_data=True)
        is_whole = view._shape == self._shape and subscript.keeps_order
        (self if is_whole else view)._write("assign", new)

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a 0-d tensor has no length")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (Held(self._data()),)

    def __copy__(self) -> Tensor:
        return self.copy()

    def __deepcopy__(self, _: object) -> Tensor:
        return self.copy()

    __add__, __radd__, __iadd__ = _binary("add", arithmetic.add)
    __sub__, __rsub__, __isub__ = _binary("subtract", arithmetic.sub)
    __mul__, __rmul__, __imul__ = _binary("multiply", arithmetic.mul)
    __truediv__, __rtruediv__, __itruediv__ = _binary("divide", arithmetic.div)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary("floor_divide", arithmetic.floor_divide)
    __mod__, __rmod__, __imod__ = _binary("remainder", arithmetic.remainder)
    __pow__, __rpow__, __ipow__ = _binary("power", arithmetic.power)
    __matmul__, __rmatmul__, __imatmul__ = _binary("matmul", products.matmul)
    __and__, __rand__, __iand__ = _binary("bitwise_and", arithmetic.bitwise_and)
    __or__, __ror__, __ior__ = _binary("bitwise_or", arithmetic.bitwise_or)
    __xor__, __rxor__, __ixor__ = _binary("bitwise_xor", arithmetic.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _binary("left_shift", arithmetic.shift_left)
    __rshift__, __rrshift__, __irshift__ = _binary("right_shift", arithmetic.shift_right)
    __lt__ = _binary("less", arithmetic.lt)[0]
    __le__ = _binary("less_equal", arithmetic.le)[0]
    __gt__ = _binary("greater", arithmetic.gt)[0]
    __ge__ = _binary("greater_equal", arithmetic.ge)[0]
    __eq__ = _binary("equal", arithmetic.eq)[0]  # type: ignore[assignment]
    __ne__ = _binary("not_equal", arithmetic.ne)[0]  # type: ignore[assignment]

    def __neg__(self) -> Tensor:
        return apply("negative", arithmetic.neg, self)

    def __pos__(self) -> Tensor:
        return self.copy()

    def __abs__(self) -> Tensor:
        return apply("abs", arithmetic.absolute, self)

    def __invert__(self) -> Tensor:
        return apply("invert", arithmetic.invert, self)

    def copy(self) -> Tensor:
        result = apply("copy", identity, self)
        if not result._recording:
            # DLPack lends the memory out, and a slice's would keep the whole alive.
            result._value.data = result._value.data.copy()
        return result

    def astype(self, dtype: DTypeLike) -> Tensor:
        return apply("astype", ops.cast, self, np.dtype(dtype))

    def reshape(self, *shape: Length | Sequence[Length]) -> Tensor:
        """Takes the sizes one by one, or as a sequence. One may be -1."""
        return self._view("reshape", views.reshape, listed(shape))

    def flatten(self) -> Tensor:
        """A copy with one axis."""
        return apply("flatten", views.flatten, self)

    def transpose(self, *axes: Axes) -> Tensor:
        """Permutes the axes, by default into reverse order."""
        return self._view("transpose", views.permute, listed(axes) or range(self.ndim)[::-1])

    def swapaxes(self, first: int, second: int, /) -> Tensor:
        return self._view("swapaxes", views.swap_axes, first, second)

    @with_aliases
    def squeeze(self, axis: Axes = None) -> Tensor:
        """Drops those of the axes whose size is a static 1."""
        return self._view("squeeze", views.squeeze, axis)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        return self.swapaxes(-1, -2)

    @property
    def real(self) -> Tensor:
        return apply("real", complexes.real, self)

    @property
    def imag(self) -> Tensor:
        return apply("imag", complexes.imag, self)

    def conj(self) -> Tensor:
        return apply("conj", complexes.conj, self)

    sum = _reduction("sum", reductions.total, "Integers and bools add up as int64.")
    prod = _reduction("prod", reductions.product, "Integers and bools multiply as int64.")
    mean = _reduction("mean", reductions.mean, "The mean of nothing is NaN.")
    var, std = _spread("var", reductions.variance), _spread("std", reductions.deviation)
    any = _reduction("any", reductions.any_true, "Whether any element is not zero.")
    all = _reduction("all", reductions.all_true, "Whether no element is zero.")
    max = _reduction("max", functools.partial(reductions.extreme, "max"), "NaN if any element is.")
    min = _reduction("min", functools.partial(reductions.extreme, "min"), "NaN if any element is.")
    argmax = _reduction(
        "argmax", functools.partial(reductions.arg_extreme, "max"), "The first NaN or maximum."
    )
    argmin = _reduction(
        "argmin", functools.partial(reductions.arg_extreme, "min"), "The first NaN or minimum."
    )


_RESHAPES = (views.reshape, views.squeeze, views.unsqueeze)
_DATA = (Tensor, np.ndarray)
Data = Tensor | Array
TensorLike = Tensor | Array | DynamicSize | bool | int | float | complex
