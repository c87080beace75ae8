"""The backend API: all that a backend imports of the compiler, beside the kits in `targets`.

docs/backend-api.md describes it. Whatever changes incompatibly here raises `API_VERSION`.
"""

from oarlock_compiler.artifact.words import WordWriter
from oarlock_compiler.backend.adapters import NativePass, PatternPass
from oarlock_compiler.backend.base import API_VERSION, Backend
from oarlock_compiler.backend.chip import Chip
from oarlock_compiler.backend.code import (
    Binary,
    LaunchShape,
    code_module,
    declare_kernel,
    new_code_module,
)
from oarlock_compiler.backend.stages import Pipeline
from oarlock_compiler.custom.call import Call, custom_op
from oarlock_compiler.custom.kernel import Kernel
from oarlock_compiler.custom.libraries import require_function
from oarlock_compiler.custom.prototype import Parameter
from oarlock_compiler.passes.base import Pass, run_upstream
from oarlock_compiler.passes.constants import find_constants
from oarlock_compiler.passes.kernels.attention_codes import RUN, padded_keys, slot_of_key
from oarlock_compiler.passes.kernels.form_kernels import launched_kernels
from oarlock_compiler.passes.kernels.lay_out_biases import LayOutBiases
from oarlock_compiler.passes.kernels.lay_out_images import LayOutImages
from oarlock_compiler.passes.kernels.loops import loop_name, rename, value_name
from oarlock_compiler.passes.kernels.lower_to_linalg import BLOCKS, CONTRACTION, TF32
from oarlock_compiler.passes.kernels.pack_weights import PackWeights, terms_in_a_group
from oarlock_compiler.passes.kernels.split_sums import SplitSums
from oarlock_compiler.passes.kernels.tile_attention import TileAttention
from oarlock_compiler.passes.kernels.widen_activations import WidenActivations
from oarlock_compiler.passes.placement import DevicePass
from oarlock_compiler.passes.plan.overwriting import shared_buffers
from oarlock_compiler.passes.remarks import remark
from oarlock_compiler.passes.rewriting import clean_up
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program

__all__ = [
    "API_VERSION",
    "BLOCKS",
    "CONTRACTION",
    "RUN",
    "TF32",
    "Backend",
    "Binary",
    "Call",
    "Chip",
    "CompileError",
    "DevicePass",
    "Kernel",
    "LaunchShape",
    "LayOutBiases",
    "LayOutImages",
    "NativePass",
    "PackWeights",
    "Parameter",
    "Pass",
    "PatternPass",
    "Pipeline",
    "Program",
    "SplitSums",
    "TileAttention",
    "WidenActivations",
    "WordWriter",
    "clean_up",
    "code_module",
    "custom_op",
    "declare_kernel",
    "find_constants",
    "launched_kernels",
    "loop_name",
    "new_code_module",
    "padded_keys",
    "remark",
    "rename",
    "require_function",
    "run_upstream",
    "shared_buffers",
    "slot_of_key",
    "terms_in_a_group",
    "value_name",
]


def __dir__() -> list[str]:
    return __all__
