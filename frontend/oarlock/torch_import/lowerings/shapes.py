"""ATen's views, and its ops that join, split or pad tensors."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from oarlock.op_builders import creation, padding, views
from oarlock.op_builders.promotion import Scalar
from oarlock.torch_import.lowerings.table import lower, lowers
from oarlock_dialects import ops
from oarlock_dialects.errors import CompileError
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import rank, shape

lower("view view_copy reshape _unsafe_view", views.reshape)
lower("view_as reshape_as", lambda value, other: views.reshape(value, shape(other)))
lower("flatten.using_ints prims::collapse_view", views.flatten)
lower("unflatten.int", views.unflatten)
lower("unsqueeze unsqueeze_copy", views.unsqueeze)
lower("squeeze squeeze.dim squeeze.dims prims::squeeze", views.squeeze)
lower("squeeze_copy squeeze_copy.dim squeeze_copy.dims", views.squeeze)
lower("expand expand_copy broadcast_to", views.broadcast_to)
lower("expand_as", lambda value, other: views.broadcast_to(value, shape(other)))
lower("prims::broadcast_in_dim", ops.broadcast)
lower("permute permute_copy prims::transpose", views.permute)
lower("transpose.int transpose_copy.int swapaxes swapdims", views.swap_axes)
lower("t t_copy numpy_T", lambda value: views.permute(value, range(rank(value))[::-1]))
lower("mT", lambda value: views.swap_axes(value, -1, -2))
lower("movedim.int movedim.intlist", views.move_axes)
lower("slice.Tensor slice_copy.Tensor", views.slice_axis)
lower("narrow narrow_copy", views.narrow)
lower("flip prims::rev", views.flip)
lower("split.Tensor split.sizes split_with_sizes split_with_sizes_copy", views.split)
lower("unsafe_split.Tensor unsafe_split_with_sizes split_copy.Tensor", views.split)
lower("chunk unsafe_chunk", views.chunk)
lower("unbind.int unbind_copy.int", views.unbind)
lower("repeat tile", views.tile)
lower("unfold unfold_copy", views.unfold)
lower("diagonal diagonal_copy", views.diagonal)
lower("cat concat concatenate", creation.concatenate)
lower("stack", creation.stack)
lower("roll", creation.roll)
lower("tril", creation.tril)
lower("triu", creation.triu)
lower(
    "repeat_interleave.self_int",
    lambda value, count, axis, output_size: views.repeat_each(value, count, axis),
)


@lowers("pad")
def _pad(value: ir.Value, widths: Sequence[Size], mode: str, fill: Scalar | None = 0) -> ir.Value:
    """ATen lists the widths from the last axis backward."""
    if not isinstance(fill, int | float | complex | None):
        raise CompileError("the padding value must be a constant")
    pairs = list(zip(widths[::2], widths[1::2], strict=True))
    return padding.pad(value, pairs[::-1], mode, 0 if fill is None else fill)


lower("constant_pad_nd", lambda value, widths, fill: _pad(value, widths, "constant", fill))
for count in (1, 2, 3):
    lower(f"reflection_pad{count}d", lambda value, widths: _pad(value, widths, "reflect"))
    lower(f"replication_pad{count}d", lambda value, widths: _pad(value, widths, "replicate"))
