"""The host primitives and tiles.cuh agree with CuTe and with Triton, and a mistake would show.

The tests are few and loop over their cases, so that few workers have to build the oracles.
"""

import itertools
import shutil

import numpy as np
import pytest
from emulated import DEVICE, Violation, library_of, primitive_kernels
from oracles import (
    TRITON_FORMS,
    cute,
    cute_ldmatrix,
    cute_mma,
    cute_mma_with_scales,
    cute_tile,
    cute_tma,
    cute_wgmma,
    cute_wgmma_from_registers,
    tile_by_tma,
    triton_check,
    triton_gemms,
    triton_library,
)
from primitive_checks import (
    FACTORS,
    MAJORS,
    REGISTER_FORMS,
    SCALED,
    WGMMA_FORMS,
    Launch,
    factors_and_product,
    sums_by_thread,
    wgmma_launch,
)

from oarlock_compiler.targets.cuda.host_compiler import EMULATOR

pytestmark = pytest.mark.slow

TILES = """
OAR_KERNEL(256, 1) describe(u32 *offsets, u64 *descriptors, u8 *scratch, u64 *error, u64 address) {
  const u32 line = thread_index();
  for (u32 chunk = 0; chunk < 8; ++chunk)
    store(offsets + 8 * line + chunk, chunk_offset(line, chunk));
  if (line < SLICES_IN_A_STEP) {
    store(descriptors + line, tile_descriptor<Major::k>(address, line));
    store(descriptors + SLICES_IN_A_STEP + line, tile_descriptor<Major::mn>(address, line));
  }
}
"""


def test_fragments_are_cutes(subtests):
    for factor in FACTORS:
        with subtests.test(factor):
            primitive_kernels().check(cute_mma(factor))
    for factor in SCALED:
        with subtests.test(f"{factor} with scales"):
            primitive_kernels().check(cute_mma_with_scales(factor))
    primitive_kernels().check(cute_ldmatrix())


def test_wgmma_reads_cutes_tiles_through_cutes_descriptors(subtests):
    cases = [(*form, columns, 128) for form in WGMMA_FORMS for columns in (64, 128, 256)]
    cases += itertools.product(["f16"], MAJORS, MAJORS, [64], (16, 32, 64))
    for case in cases:
        with subtests.test(case=case):
            primitive_kernels().check(cute_wgmma(*case))


def test_wgmma_takes_cutes_fragments_from_registers(subtests):
    for form in REGISTER_FORMS:
        with subtests.test(form=form):
            primitive_kernels().check(cute_wgmma_from_registers(*form))


def test_tma_writes_cutes_tiles(subtests):
    for case in itertools.product(MAJORS, (16, 32, 64, 128)):
        with subtests.test(case=case):
            primitive_kernels().check(cute_tma(*case))


def test_the_kernels_tiles_are_cutes(subtests):
    library = library_of((DEVICE / "tiles.cuh").read_text() + TILES)
    buffers = [np.zeros((256, 8), np.uint32), np.zeros((2, 4), np.uint64)]
    offsets, descriptors = library.run(
        Launch("describe", 256, buffers, (int(cute()["tile address"]),))
    )
    for (size, major), rows in itertools.product(
        [(1, "k"), (2, "k"), (4, "k"), (2, "mn")], (64, 128, 256)
    ):
        row, term = np.indices((rows, 128 // size))
        line, byte = (
            (row, term * size) if major == "k" else (row // 64 * 64 + term, row % 64 * size)
        )
        name = f"tile {size} {major} 128 {rows}"
        ours, theirs = descriptors[MAJORS.index(major)], cute()[f"{name} descriptors"][0]
        if major == "mn" and rows == 64:
            # With one panel there is no stride between panels, and CuTe writes zero.
            ours = ours & ~np.uint64(0x3FFF << 16)
        with subtests.test(name):
            np.testing.assert_array_equal(
                offsets[line, byte // 16] + byte % 16, cute()[f"{name} bytes"]
            )
            np.testing.assert_array_equal(ours, theirs)


def test_tritons_gemms_multiply_on_the_host_primitives(subtests):
    library = triton_library(TRITON_FORMS)
    for form in TRITON_FORMS:
        with subtests.test(form=form):
            ptx = triton_gemms()[form]["ptx"]
            used = ["ldmatrix", "mma.sync"] if form[0] == 80 else ["wgmma.mma_async"]
            assert all(instruction in ptx for instruction in ["cp.async.cg", *used])
            # With TMA, a wrong swizzle in the emulator would cancel itself.
            assert "cp.async.bulk" not in ptx
            for seed in range(2):
                library.check(triton_check(form), seed)


def altered_emulator(folder, file, right, wrong):
    copy = shutil.copytree(EMULATOR, folder / "host")
    text = (copy / file).read_text()
    assert text.count(right) == 1
    (copy / file).write_text(text.replace(right, wrong))
    return copy


def assert_caught(library, check):
    with pytest.raises((AssertionError, Violation), match=r"Mismatched|nan location|wgmma"):
        library.check(check)


def test_only_the_oracles_catch_a_wrong_swizzle(tmp_path):
    # This one counts the lines backwards.
    emulator = altered_emulator(tmp_path, "block.h", "(address >> 3 &", "(~address >> 3 &")
    kernels = primitive_kernels(emulator=emulator)

    a, b, product = factors_and_product("bf16", 64, 64, 128)
    tiles = [
        (kernels.run(tile_by_tma(matrix, "k", 128))[1], cute_tile(matrix, "k", 128)[1])
        for matrix in (a, b)
    ]
    launch = wgmma_launch("bf16", ("k", "k"), *tiles, np.zeros((128, 32), np.float32))
    np.testing.assert_array_equal(kernels.run(launch)[2], sums_by_thread(product))

    assert_caught(kernels, cute_tma("k", 128))
    assert_caught(kernels, cute_wgmma("bf16", "k", "mn", 128, 128))
    form = (90, "f16", "mn", "mn", 64, 128, 64)
    assert_caught(triton_library([form], emulator), triton_check(form))


@pytest.mark.parametrize(
    ("file", "right", "wrong", "cute_check", "form"),
    [
        pytest.param(
            "wgmma.cpp",
            "span * leading + half * stride",
            "span * stride + half * leading",
            lambda: cute_wgmma("f16", "mn", "mn", 128, 128),
            (90, "f16", "mn", "mn", 64, 128, 64),
            id="exchanged strides",
        ),
        pytest.param(
            "mma.cpp",
            "[index % 2], word + index / 2 * 4",
            "[index / 2], word + index % 2 * 4",
            lambda: cute_mma("tf32"),
            (80, "tf32", "k", "k", 64, 64, 32),
            id="exchanged registers",
        ),
    ],
)
def test_each_oracle_catches_a_wrong_layout(tmp_path, file, right, wrong, cute_check, form):
    emulator = altered_emulator(tmp_path, file, right, wrong)
    assert_caught(primitive_kernels(emulator=emulator), cute_check())
    assert_caught(triton_library([form], emulator), triton_check(form))
