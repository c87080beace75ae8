"""What GPU backends share: the matrix tier, the chip's limits, and the count of reused kernels."""

import dataclasses
import functools
import re

import numpy as np
import pytest
from compiled import assert_matches_interpreter, program_of
from emulated_gpus import emulated, ragged_product, variants

from oarlock_compiler.backend import CompileError
from oarlock_compiler.driver import pipeline
from oarlock_compiler.targets.gpu.lower_to_gpu import LowerToGpu
from oarlock_compiler.targets.gpu.matrix_instruction import MatrixInstruction
from oarlock_dialects import ops
from oarlock_dialects.dtypes import BF16, F32, F64

# mma.sync.m16n8k16, from PTX's manual. The emulator's form of it is checked against CuTe.
MMA = MatrixInstruction(
    "mma_bf16",
    BF16,
    rows=16,
    columns=8,
    depth=16,
    left=lambda lane, n: (lane // 4 + n // 2 % 2 * 8, lane % 4 * 2 + n % 2 + n // 4 * 8),
    right=lambda lane, n: (lane % 4 * 2 + n % 2 + n // 2 * 8, lane // 4),
    sums=lambda lane, n: (lane // 4 + n // 2 * 8, lane % 4 * 2 + n % 2),
)
MMA_SOURCE = """
OAR_DEVICE void mma_bf16(float (&d)[4], const u16 *left, const u16 *right, const float *sums) {
  u32 a[4], b[2];
  __builtin_memcpy(a, left, sizeof a);
  __builtin_memcpy(b, right, sizeof b);
  __builtin_memcpy(d, sums, sizeof d);
  mma<Factor::bf16>(d, a, b[0], b[1]);
}
"""
# No lane of this one holds two adjacent elements of anything.
SCATTERED = MatrixInstruction(
    "scattered",
    F32,
    rows=32,
    columns=8,
    depth=8,
    left=lambda lane, n: (lane % 16 + n % 2 * 16, lane // 16 + n // 2 * 4),
    right=lambda lane, n: (lane % 8, lane // 8),
    sums=lambda lane, n: (lane // 8 + n * 8, lane % 8),
)
SCATTERED_SOURCE = """
OAR_DEVICE void scattered(float *d, const float *left, const float *right, const float *sums) {
  static thread_local float all_a[4][32][8], all_b[4][8][8];
  const u32 warp = thread_index() / 64, lane = thread_index() % 64;
  for (u32 n = 0; n < 4; ++n)
    all_a[warp][lane % 16 + n % 2 * 16][lane / 16 + n / 2 * 4] = left[n];
  all_b[warp][lane % 8][lane / 8] = right[0];
  warp_barrier();
  for (u32 n = 0; n < 4; ++n) {
    d[n] = sums[n];
    for (u32 k = 0; k < 8; ++k)
      d[n] += all_a[warp][lane / 8 + n * 8][k] * all_b[warp][k][lane % 8];
  }
  warp_barrier();
}
"""


def with_instruction(instruction):
    return type("WithInstruction", (LowerToGpu,), {"matrix_instructions": (instruction,)})


def product(dtype=F32, rows=512):
    factors = np.empty((rows, 64), dtype), np.empty((64, 512), dtype)
    return program_of(lambda a, b: [ops.matmul(a, b)], *factors)


def attention(queries=100):
    inputs = np.empty((1, queries, 64), F32), np.empty((1, 100, 64), F32)
    return program_of(lambda q, k: [ops.attention(q, k, k, 0.125)], *inputs)


@pytest.mark.parametrize(
    ("instruction", "source", "warp_size"),
    [(MMA, MMA_SOURCE, 32), pytest.param(SCATTERED, SCATTERED_SOURCE, 64, marks=pytest.mark.slow)],
    ids=["mma.sync", "scattered"],
)
def test_the_matrix_tier_takes_other_instructions(instruction, source, warp_size):
    program, calls = ragged_product(instruction.dtype)
    with emulated(with_instruction(instruction), source, warp_size=warp_size) as target:
        assert {"matrix_128x128", "matrix_64x64"} < variants(program, target)
        assert_matches_interpreter(program, calls, target)
        assert variants(product(F64), target) == {"simt_64x64"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sums": lambda lane, n: (lane // 4, lane % 4 * 2 + n % 2)}, r"`sums` .* gives \(8, 0\)"),
        ({"right": lambda lane, n: (lane % 4 * 4 + n, lane // 4 ^ n)}, "`right` .* each bit of"),
        ({"rows": 12}, "`left` of mma_bf16 is of 12x16, but needs sides that are powers of two"),
        ({"dtype": F64}, "multiplies float64, not bf16, f16 or f32"),
    ],
)
def test_a_wrong_description_is_refused(changes, message):
    with pytest.raises(CompileError, match=message):
        dataclasses.replace(MMA, **changes).fragments(32)


@pytest.mark.parametrize(
    ("lowering", "dtype", "tier"),
    [(LowerToGpu, F32, "simt"), (with_instruction(MMA), BF16, "matrix")],
)
def test_shared_memory_limits_the_tiles(lowering, dtype, tier):
    def tiles_within(shared_bytes):
        with emulated(lowering, warp_size=32, memories={"shared": shared_bytes}) as target:
            text = pipeline.emit(product(dtype), target, "gpu")
        ((name, used),) = re.findall(r"gpu\.func @matmul_\d+_(\w+).*shared_bytes = (\d+)", text)
        return name, int(used)

    name, large = tiles_within(1 << 16)
    assert name == f"{tier}_128x128" == tiles_within(large)[0]
    name, small = tiles_within(large - 1)
    assert name == f"{tier}_64x64"
    with pytest.raises(CompileError, match=f"needs {small} bytes of shared .* only {small - 1}$"):
        tiles_within(small - 1)


@pytest.mark.parametrize(
    ("chip", "message"),
    [
        ({"memories": {"lds": 1 << 16}}, 'needs a memory called "shared"'),
        ({"alignment": 4}, "alignment of 4, but GPU kernels need 16"),
        ({"warp_size": 512}, "a warp size that divides 256"),
        ({"memories": {"shared": 1 << 14}}, r"flash_\w+ needs \d+ bytes of shared memory"),
    ],
)
def test_a_chip_that_cannot_run_the_kernels_is_refused(chip, message):
    with emulated(**chip) as target, pytest.raises(CompileError, match=message):
        pipeline.emit(attention(), target, "gpu")


def disguised(builder):
    return functools.partial(functools.wraps(builder)(lambda *arguments: builder(*arguments)))


class OwnBuilders(LowerToGpu):
    def tier(self, contraction):
        tier = super().tier(contraction)
        return dataclasses.replace(tier, build=disguised(tier.build))

    def flash_tier(self, flash):
        return disguised(super().flash_tier(flash))


@pytest.mark.parametrize(
    ("lowering", "program", "overridden"),
    [
        (LowerToGpu, product, 0),
        (LowerToGpu, attention, 0),
        (with_instruction(SCATTERED), product, 0),
        (OwnBuilders, product, 1),
        (OwnBuilders, attention, 1),
        # No size reaches the vendor's tiles.
        (OwnBuilders, functools.partial(product, rows=1), 0),
        (OwnBuilders, functools.partial(attention, queries=1), 0),
    ],
)
def test_a_kernel_is_reused_only_if_the_kit_built_all_of_it(lowering, program, overridden):
    with emulated(lowering) as target:
        assert count_overridden(program(), target) == overridden


def test_the_tensor_cores_of_cuda_are_its_own():
    assert count_overridden(product(BF16), "cuda:sm_80") == 1
    assert count_overridden(product(F32), "cuda:sm_80") == 0


def count_overridden(program, target):
    text = pipeline.emit(program, target, "gpu")
    return text.count("oar.launches") - text.count("oar.reused")
