"""The tensors that a traced function computes with."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, ParamSpec, TypeVar

import numpy as np
from mlir import ir
from numpy.typing import DTypeLike

from oarlock import recording
from oarlock.functional import arithmetic, indexing, products, reductions, scope, views
from oarlock.functional.promotion import category, convert
from oarlock.subscripts import Subscript
from oarlock_dialects import ops, sizes, tensors
from oarlock_dialects.dtypes import Array, DType
from oarlock_dialects.errors import CompileError
from oarlock_dialects.sizes import Size, Symbolic

P = ParamSpec("P")
R = TypeVar("R")
View = Callable[[ir.Value], ir.Value]
Axes = int | Sequence[int] | None

_ALIASES = {"dim": "axis", "keepdim": "keepdims", "correction": "ddof"}


def with_aliases(function: Callable[P, R]) -> Callable[P, R]:
    """Lets a function take PyTorch's names for its keyword arguments too."""

    @functools.wraps(function)
    def renamed(*args: P.args, **kwargs: P.kwargs) -> R:
        for alias in _ALIASES.keys() & kwargs.keys():
            if _ALIASES[alias] in kwargs:
                raise TypeError(f"{function.__name__}() got both {alias} and {_ALIASES[alias]}")
            kwargs[_ALIASES[alias]] = kwargs.pop(alias)
        return function(*args, **kwargs)

    return renamed


def unwrap(item: Any) -> Any:
    """An argument of a tensor function, as the op builders take it."""
    if isinstance(item, Tensor):
        return item._read()
    if isinstance(item, DynamicSize):
        return item._size
    if isinstance(item, np.ndarray):
        return recording.current().capture(item)
    if isinstance(item, np.generic):
        return item.item()
    if isinstance(item, slice):
        return slice(*map(unwrap, (item.start, item.stop, item.step)))
    return list(map(unwrap, item)) if isinstance(item, list | tuple) else item


def apply(name: str, build: Callable[..., ir.Value], *args: Any, tensor_count: int = 1) -> Tensor:
    """A new tensor from an op builder, whose first `tensor_count` arguments must be tensors."""
    with recording.operation(name):
        operands = unwrap(args)
        for operand in operands[:tensor_count]:
            if not isinstance(operand, ir.Value):
                raise CompileError(f"expected a tensor, but got a {type(operand).__name__}")
        return Tensor(build(*operands))


def _binary(name: str, build: arithmetic.Binary) -> tuple[Callable[[Any, TensorLike], Tensor], ...]:
    """An operator, its reflection, and its in-place form."""
    tensor_count = 2 if build is products.matmul else 0

    def forward(left: Any, right: Any) -> Tensor:
        return apply(name, build, left, right, tensor_count=tensor_count)

    def in_place(target: Tensor, other: TensorLike) -> Tensor:
        result = forward(target, other)
        with recording.operation(name):
            if category(result.dtype) > category(target.dtype):
                raise CompileError(f"cannot write {result.dtype} into a tensor of {target.dtype}")
            target._write(result._read())
        return target

    return forward, lambda right, left: forward(left, right), in_place


def _reduction(name: str, build: Callable[..., ir.Value], summary: str) -> Callable[..., Tensor]:
    def reduction(x: Tensor | Array, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return apply(name, build, x, axis, keepdims)

    reduction.__name__ = reduction.__qualname__ = name
    reduction.__doc__ = summary
    return with_aliases(reduction)


class Tensor:
    """A value inside a function that is being compiled. It has a shape and a dtype, but no data.

    As in NumPy, slices, transposes and reshapes are views, and a write shows in all of them.
    """

    # Makes `array + tensor` call the tensor's operator.
    __array_ufunc__ = None

    def __init__(self, value: ir.Value) -> None:
        self._recording = recording.current()
        self._value = value
        # A view has the tensor that owns the elements, and the steps from that one to this.
        self._owner = self
        self._steps: tuple[View, ...] = ()
        self._owner_value = value
        self._is_strided = False
        # NumPy copies some reshapes of strided views, and not others.
        self._may_be_copy = False

    @property
    def shape(self) -> tuple[int | DynamicSize, ...]:
        return tuple(map(_public_size, tensors.shape(self._value)))

    @property
    def dtype(self) -> DType:
        return tensors.dtype(self._value)

    @property
    def ndim(self) -> int:
        return tensors.rank(self._value)

    def __repr__(self) -> str:
        return f"Tensor({sizes.format_shape(tensors.shape(self._value))}, {self.dtype})"

    def _read(self) -> ir.Value:
        if self._recording is not recording.current():
            raise CompileError("this tensor belongs to an earlier compilation")
        if self._steps and self._owner_value != self._owner._value:
            self._owner_value = self._owner._value
            self._value = self._replay(self._owner_value)
        return self._value

    def _write(self, value: Any) -> None:
        value = convert(value, self.dtype, tensors.shape(self._read()))
        if self._steps:
            whole = self._owner._value
            offsets = self._replay(indexing.flat_positions(tensors.shape(whole)))
            value = indexing.replace_view(whole, value, offsets)
        self._owner._value = value

    def _replay(self, value: ir.Value) -> ir.Value:
        if self._may_be_copy:
            raise CompileError("a write involves a reshape of a strided view; call copy() first")
        return functools.reduce(lambda source, step: step(source), self._steps, value)

    def _view(self, name: str, build: Callable[..., ir.Value], *args: Any) -> Tensor:
        view = apply(name, build, self, *args)
        settings = unwrap(args)
        view._owner, view._owner_value = self._owner, self._owner._value
        view._steps = (*self._steps, lambda value: build(value, *settings))
        view._is_strided = self._is_strided or build is not views.reshape
        view._may_be_copy = self._may_be_copy or (self._is_strided and build is views.reshape)
        return view

    def _subscript(self, key: Any) -> Subscript:
        items = key if isinstance(key, tuple) else (key,)
        arrays = [np.array(item) if isinstance(item, list | tuple) else item for item in items]
        with recording.operation("index"):
            return Subscript.parse(unwrap(arrays), self.ndim)

    def __getitem__(self, key: Any) -> Tensor:
        subscript = self._subscript(key)
        view = self._view("index", subscript.view)
        return (
            apply("index", indexing.index, view, subscript.indices) if subscript.indices else view
        )

    def __setitem__(self, key: Any, value: TensorLike) -> None:
        subscript = self._subscript(key)
        view = self._view("assign", subscript.view)
        with recording.operation("assign"):
            new = convert(unwrap(value), self.dtype)
            if subscript.indices:
                new = indexing.index_put(view._read(), subscript.indices, new)
            (self if view._read() == self._read() else view)._write(new)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def _refuse_data(self, *_: object, **__: object) -> NoReturn:
        recording.refuse(
            "conversion",
            "a tensor has no data while it is compiled; use Oarlock's functions on it, "
            "and oarlock.where in the place of `if`",
        )

    __bool__ = __int__ = __float__ = __index__ = __array__ = _refuse_data

    __add__, __radd__, __iadd__ = _binary("add", arithmetic.add)
    __sub__, __rsub__, __isub__ = _binary("subtract", arithmetic.sub)
    __mul__, __rmul__, __imul__ = _binary("multiply", arithmetic.mul)
    __truediv__, __rtruediv__, __itruediv__ = _binary("divide", arithmetic.div)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary("floor_divide", arithmetic.floor_divide)
    __mod__, __rmod__, __imod__ = _binary("remainder", arithmetic.remainder)
    __pow__, __rpow__, __ipow__ = _binary("power", arithmetic.power)
    __matmul__, __rmatmul__, __imatmul__ = _binary("matmul", products.matmul)
    __and__, __rand__, __iand__ = _binary("and", arithmetic.bitwise_and)
    __or__, __ror__, __ior__ = _binary("or", arithmetic.bitwise_or)
    __xor__, __rxor__, __ixor__ = _binary("xor", arithmetic.bitwise_xor)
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

    def __abs__(self) -> Tensor:
        return apply("abs", arithmetic.absolute, self)

    def __invert__(self) -> Tensor:
        return apply("invert", arithmetic.invert, self)

    def copy(self) -> Tensor:
        return apply("copy", lambda value: value, self)

    def astype(self, dtype: DTypeLike) -> Tensor:
        return apply("astype", ops.cast, self, np.dtype(dtype))

    def reshape(self, *shape: int | DynamicSize | Sequence[int | DynamicSize]) -> Tensor:
        """Takes the sizes one by one, or as a sequence. One may be -1."""
        is_sequence = len(shape) == 1 and isinstance(shape[0], Sequence)
        return self._view("reshape", views.reshape, shape[0] if is_sequence else shape)

    def transpose(self, axes: Sequence[int] | None = None) -> Tensor:
        """Permutes the axes, by default into reverse order."""
        return self._view(
            "transpose", views.permute, range(self.ndim)[::-1] if axes is None else axes
        )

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

    sum = _reduction("sum", reductions.total, "Integers and bools add up as int64.")
    prod = _reduction("prod", reductions.product, "Integers and bools multiply as int64.")
    mean = _reduction("mean", reductions.mean, "The mean of nothing is NaN.")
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


def _public_size(size: Size) -> int | DynamicSize:
    return size if isinstance(size, int) else DynamicSize(size)


def _size_operator(
    on_sizes: Callable[[Size, Size], Size] | None, name: str, on_numbers: arithmetic.Binary
) -> tuple[Callable[[Any, Any], Any], ...]:
    """An operator and its reflection. With integers it gives a size, if `on_sizes` can."""

    def forward(left: Any, right: Any) -> Any:
        if on_sizes and all(isinstance(x, int | np.integer | DynamicSize) for x in (left, right)):
            with recording.operation(name):
                return _public_size(on_sizes(unwrap(left), unwrap(right)))
        return apply(name, on_numbers, left, right, tensor_count=0)

    return forward, lambda right, left: forward(left, right)


def _size_comparison(test: Callable[[int, int], bool]) -> Callable[[DynamicSize, Any], Any]:
    """It has an answer only if that is the same over the whole range."""

    def compare(size: DynamicSize, other: Any) -> Any:
        if not isinstance(other, int | np.integer | DynamicSize):
            return NotImplemented
        with recording.operation("comparison"):
            gap = size._size - unwrap(other)
            answer = test(scope.builder().ranges.example(gap), 0)
            scope.require(
                sizes.names(gap),
                lambda values: test(sizes.evaluate(gap, values), 0) == answer,
                f"comparing {size} with {other} has another outcome",
            )
        return answer

    return compare


class DynamicSize:
    """An entry of `Tensor.shape` that changes from call to call.

    With integers, `+ - * // %` give another size. Any other arithmetic gives a 0-d tensor.
    """

    __array_ufunc__ = None

    def __init__(self, size: Symbolic) -> None:
        self._size = size

    def __repr__(self) -> str:
        return str(self._size)

    def __neg__(self) -> Any:
        return _public_size(-self._size)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> NoReturn:
        recording.refuse(
            "conversion", f"the size {self} is dynamic, so it cannot be a Python number"
        )

    __add__, __radd__ = _size_operator(operator.add, "add", arithmetic.add)
    __sub__, __rsub__ = _size_operator(operator.sub, "subtract", arithmetic.sub)
    __mul__, __rmul__ = _size_operator(operator.mul, "multiply", arithmetic.mul)
    __floordiv__, __rfloordiv__ = _size_operator(scope.quotient, "divide", arithmetic.floor_divide)
    __mod__, __rmod__ = _size_operator(scope.modulo, "remainder", arithmetic.remainder)
    __truediv__, __rtruediv__ = _size_operator(None, "divide", arithmetic.div)
    __pow__, __rpow__ = _size_operator(None, "power", arithmetic.power)
    __lt__, __le__ = _size_comparison(operator.lt), _size_comparison(operator.le)
    __gt__, __ge__ = _size_comparison(operator.gt), _size_comparison(operator.ge)
    __eq__, __ne__ = _size_comparison(operator.eq), _size_comparison(operator.ne)


TensorLike = Tensor | Array | DynamicSize | bool | int | float
