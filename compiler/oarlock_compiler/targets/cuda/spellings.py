"""CUDA C++, in terms of the primitives, so that the host can compile it too."""

from __future__ import annotations

from oarlock_compiler.targets.gpu.frame import GLOBAL, PRIVATE, SHARED
from oarlock_compiler.targets.gpu.spellings import Spellings

_FLOAT_FUNCTIONS = {
    "math.absf": "fabs{suffix}({{}})",
    "math.copysign": "copysign{suffix}({{}}, {{}})",
    "math.floor": "floor{suffix}({{}})",
    "math.fma": "fma{suffix}({{}}, {{}}, {{}})",
    "math.roundeven": "rint{suffix}({{}})",
    "math.sqrt": "sqrt{suffix}({{}})",
    "vector.fma": "fma{suffix}({{}}, {{}}, {{}})",
}

CUDA = Spellings(
    kernel="OAR_KERNEL({threads}, 1) {name}({parameters})",
    pointer=dict.fromkeys((PRIVATE, GLOBAL, SHARED), "{type}*"),
    buffer_parameter="{pointer} {restrict}{name}",
    restrict="__restrict__ ",
    tensor_map_parameter="OAR_BY_VALUE TensorMap {name}",
    unroll="OAR_UNROLL",
    bit_cast="bit_cast<{type}, {from_type}>({value})",
    load="load({address})",
    store="store({address}, {value})",
    load_vector="load_vector({value}, {address})",
    store_vector="store_vector({address}, {value})",
    function_value="[&]({}) __attribute__((always_inline))",
    ops={
        "gpu.thread_id": "thread_index()",
        "gpu.block_id": "block_index()",
        "gpu.grid_dim": "block_count()",
        "gpu.barrier": "block_barrier()",
        "gpu.shuffle": "shuffle_xor({}, {})",
        "llvm.cmpxchg": "compare_and_swap({}, {}, {})",
        # NVRTC would repeat the inline PTX of `power_of_two` in each pass over a row.
        "math.exp2 float": "exp2f({})",
        "arith.extf f16": "f32_from_f16({})",
        "arith.truncf f16": "f16_from_f32({})",
        "arith.truncf bf16": "bf16_from_f32({})",
        "arith.extf f8E4M3FN": "f32_from_f16(f16_pair_from_e4m3({}))",
        "arith.truncf f8E4M3FN": "e4m3_pair_from_f32({}, 0)",
        **{
            f"{name} {kind}": form.format(suffix=suffix)
            for name, form in _FLOAT_FUNCTIONS.items()
            for kind, suffix in (("float", "f"), ("double", ""))
        },
    },
)
