"""A builder for each op of the graph. Importing it also fills `rules.RULES`.

Builders are as strict as the ops: axes count from 0, and nothing is broadcast or promoted. They
append at the current insertion point and location, and raise `CompileError` if the op is invalid.
"""

from oarlock_dialects.ops import arithmetic as arithmetic
from oarlock_dialects.ops import complex_forms as complex_forms
from oarlock_dialects.ops import linear as linear
from oarlock_dialects.ops.attending import attention
from oarlock_dialects.ops.attention_gradients import flash_gradient
from oarlock_dialects.ops.bits import bitcast, pack, through_bytes, unpack
from oarlock_dialects.ops.collectives import shard
from oarlock_dialects.ops.contractions import conv, matmul
from oarlock_dialects.ops.custom import custom
from oarlock_dialects.ops.derivatives import gradient, stop_gradient, variable
from oarlock_dialects.ops.experts import routed_matmul
from oarlock_dialects.ops.fused import layer_norm, rms_norm, rotary, softmax
from oarlock_dialects.ops.indexing import gather, scatter
from oarlock_dialects.ops.piecewise import concat, pad
from oarlock_dialects.ops.pointwise import cast, compare, elementwise, select
from oarlock_dialects.ops.quantizing import amax, dequantize, quantize_as
from oarlock_dialects.ops.randomness import random_bits
from oarlock_dialects.ops.reductions import argsort, reduce, scan
from oarlock_dialects.ops.scaled_products import scaled_matmul
from oarlock_dialects.ops.slices import slice, windows
from oarlock_dialects.ops.sources import (
    append,
    full,
    full_like,
    iota,
    size,
    splat_value,
    state,
    update,
    weight,
)
from oarlock_dialects.ops.views import broadcast, materialize, reshape, transpose

__all__ = [
    "amax",
    "append",
    "argsort",
    "attention",
    "bitcast",
    "broadcast",
    "cast",
    "compare",
    "concat",
    "conv",
    "custom",
    "dequantize",
    "elementwise",
    "flash_gradient",
    "full",
    "full_like",
    "gather",
    "gradient",
    "iota",
    "layer_norm",
    "materialize",
    "matmul",
    "pack",
    "pad",
    "quantize_as",
    "random_bits",
    "reduce",
    "reshape",
    "rms_norm",
    "rotary",
    "routed_matmul",
    "scaled_matmul",
    "scan",
    "scatter",
    "select",
    "shard",
    "size",
    "slice",
    "softmax",
    "splat_value",
    "state",
    "stop_gradient",
    "through_bytes",
    "transpose",
    "unpack",
    "update",
    "variable",
    "weight",
    "windows",
]
