"""OpenCL C 1.2, with the names that prelude.cl adds."""

from __future__ import annotations

from oarlock_compiler.targets.gpu.frame import GLOBAL, PRIVATE, SHARED
from oarlock_compiler.targets.gpu.spellings import Spellings

_BARRIER = "barrier(CLK_LOCAL_MEM_FENCE)"
# PoCL needs a barrier on each side of a test that guards others. Without the first it copies all
# the code that follows, which is slow. Without either it may give every thread the branches of
# thread 0. All threads get the same answer, so these are legal anywhere.
_ENCLOSED = f"{_BARRIER}, {{}} && ({_BARRIER}, true)"

OPENCL = Spellings(
    kernel="__kernel __attribute__((reqd_work_group_size({threads}, 1, 1)))\n"
    "void {name}({parameters},\n    __local uint4* shared)",
    pointer={PRIVATE: "{type}*", GLOBAL: "__global {type}*", SHARED: "__local {type}*"},
    # The host has only handles, and a sub-buffer would need more alignment than a tensor has.
    buffer_parameter="__global u8* {name}_memory, u64 {name}_offset",
    buffer_prologue="{pointer} {restrict}{name} = ({pointer})({name}_memory + {name}_offset);",
    restrict="restrict ",
    long_suffix="l",
    unroll="UNROLL",
    bit_cast="as_{type}(({from_type})({value}))",
    load="({address})[0]",
    store="({address})[0] = {value}",
    load_vector="FOR_EACH_LANE({value}) {value}[lane] = ({address})[lane]",
    store_vector="FOR_EACH_LANE({value}) ({address})[lane] = {value}[lane]",
    uniform_test=_ENCLOSED,
    uniform_branch=f"for (bool is_due = {{}}; {_ENCLOSED.format('is_due')}; is_due = false)",
    ops={
        "gpu.thread_id": "get_local_id(0)",
        "gpu.block_id": "get_group_id(0)",
        "gpu.grid_dim": "get_num_groups(0)",
        "gpu.barrier": _BARRIER,
        "llvm.cmpxchg": "atom_cmpxchg({}, {}, {})",
        "arith.extf f16": "f32_from_f16({})",
        "arith.truncf f16": "f16_from_f32({})",
        "arith.truncf bf16": "bf16_from_f32({})",
        "math.absf": "fabs({})",
        "math.copysign": "copysign({}, {})",
        "math.floor": "floor({})",
        "math.fma": "fma({}, {}, {})",
        "math.roundeven": "rint({})",
        "math.sqrt": "sqrt({})",
        "vector.fma": "fma({}, {}, {})",
    },
)
