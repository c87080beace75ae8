"""Checks of the host primitives whose layouts all come from others: from CuTe, and from Triton."""

import functools
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from emulated import library_of
from primitive_checks import (
    ALIGNMENT,
    FACTORS,
    SLICES,
    Check,
    Launch,
    as_bytes,
    factors_and_product,
    first_sums,
    ldmatrix_launch,
    mma_launch,
    mma_with_scales_launch,
    random_bits,
    scaled_factors_and_product,
    tma_launch,
    wgmma_from_registers_launch,
    wgmma_launch,
)
from ptx_to_host import translate

from oarlock_compiler.targets.cuda.host_compiler import EMULATOR, require_host_compiler

# Where `make setup` puts them.
ORACLES = Path(sys.prefix, "oracles")
HERE = Path(__file__).parent

# Capability, factor, the majors of A and B, and the tile's rows, columns and terms. The shorter
# steps make Triton choose the narrower swizzles.
TRITON_FORMS = [
    (80, "bf16", "k", "k", 64, 64, 64),
    (80, "f16", "mn", "mn", 64, 64, 32),
    (80, "tf32", "k", "k", 64, 64, 32),
    (90, "bf16", "k", "k", 64, 128, 64),
    (90, "f16", "mn", "mn", 64, 128, 64),
    (90, "bf16", "k", "mn", 128, 64, 32),
    (90, "bf16", "mn", "k", 64, 256, 16),
    (90, "tf32", "k", "k", 64, 64, 32),
]


def _output_of(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, f"{done.stderr[-4000:]}\nHas `make setup` installed the oracles?"
    return done.stdout


@functools.cache
def cute():
    """The tables that cute_layouts.cpp prints."""
    cuda = importlib.metadata.distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include")
    folders = [ORACLES / "cutlass_library/source/include", cuda, cuda / "cccl"]
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "cute_layouts")
        flags = ["-std=c++17", "-w", *(f"-I{include}" for include in folders), "-o", program]
        _output_of([*require_host_compiler(), *flags, HERE / "cute_layouts.cpp"])
        tables = json.loads(_output_of([program]))
    return {name: np.array(table, np.uint64) for name, table in tables.items()}


def _by_thread(matrix, layout):
    return matrix.ravel(order="F")[cute()[layout]]


def cute_mma(factor):
    a, b, product = factors_and_product(factor, 16, 8, 32)
    sums = first_sums((32, 4), factor)
    registers = _by_thread(a, f"mma {factor} a"), _by_thread(b, f"mma {factor} b")
    expected = sums + _by_thread(product, f"mma {factor} sums")
    return Check(mma_launch(factor, *registers, sums), {2: expected})


def cute_mma_with_scales(factor):
    codes, scales, product = scaled_factors_and_product(factor)
    name, sums = f"scaled {factor}", first_sums((32, 4))
    registers, by_lane = [], []
    for side, matrix, of_blocks in zip("ab", codes, scales, strict=True):
        registers.append(as_bytes(_by_thread(matrix, f"{name} {side}")))
        # CuTe gives a scale to every term.
        terms = matrix.shape[1] // of_blocks.shape[1]
        of_terms = of_blocks.repeat(terms, axis=1)
        by_lane.append(_by_thread(of_terms, f"{name} {side} scales")[:, ::terms])
    launch = mma_with_scales_launch(factor, registers, by_lane, sums)
    return Check(launch, {2: sums + _by_thread(product, f"{name} sums")})


def cute_ldmatrix():
    # Each element is its own name in the layouts, which count bits.
    def elements(name):
        return (cute()[f"ldmatrix {name}"][:, ::16] // 16).astype(np.uint16)

    np.testing.assert_array_equal(elements("straight source"), elements("transposed source"))
    expected = {2: elements("straight destination"), 3: elements("transposed destination")}
    return Check(ldmatrix_launch(elements("straight source"), np.arange(32)), expected)


def cute_tile(matrix, major, span):
    """The image of matrix[row, term] in shared memory, and its descriptors at address 0."""
    name = f"tile {matrix.itemsize} {major} {span} {len(matrix)}"
    image = np.empty(matrix.size, matrix.dtype)
    image[cute()[f"{name} bytes"] // matrix.itemsize] = matrix
    descriptors = cute()[f"{name} descriptors"][0] - (cute()["tile address"] >> 4)
    return image.view(np.uint8), descriptors.tolist()


def cute_wgmma(factor, a_major, b_major, columns, span):
    a, b, product = factors_and_product(factor, 64, columns, 32 * SLICES)
    tiles = cute_tile(a, a_major, span), cute_tile(b, b_major, span)
    sums = first_sums((128, columns // 2), factor)
    expected = sums + _by_thread(product, f"wgmma {columns} sums")
    return Check(wgmma_launch(factor, (a_major, b_major), *tiles, sums), {2: expected})


def cute_wgmma_from_registers(factor, major, columns):
    a, b, product = factors_and_product(factor, 64, columns, 32 * SLICES)
    layout = f"wgmma {a.itemsize} a"
    registers = np.stack([_by_thread(part, layout) for part in np.hsplit(a, SLICES)])
    sums = first_sums((128, columns // 2), factor)
    launch = wgmma_from_registers_launch(factor, major, registers, cute_tile(b, major, 128), sums)
    return Check(launch, {2: sums + _by_thread(product, f"wgmma {columns} sums")})


def tile_by_tma(matrix, major, span):
    """A launch that fetches a whole tile as one box, whose third axis is the panels."""
    lines = np.ascontiguousarray(matrix if major == "k" else matrix.T)
    panels = lines.reshape(len(lines), -1, span // lines.itemsize).transpose(1, 0, 2)
    tensor = panels.copy()[None]
    return tma_launch(tensor, 0 if span == 16 else span, tensor.shape[::-1], (0, 0, 0, 0))


def cute_tma(major, span):
    matrix = random_bits((64, 64), np.uint16)
    return Check(tile_by_tma(matrix, major, span), {1: cute_tile(matrix, major, span)[0]})


@functools.cache
def triton_gemms():
    """For each form, its PTX and its shared bytes."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"PYTHONPATH": str(ORACLES), "TRITON_DISABLE_LINE_INFO": "1"}
        settings |= {"TRITON_HOME": folder, "TRITON_CACHE_DIR": folder}
        command = [sys.executable, HERE / "triton_gemm.py", json.dumps(TRITON_FORMS)]
        gemms = json.loads(_output_of(command, env=os.environ | settings))
    return dict(zip(TRITON_FORMS, gemms, strict=True))


def _symbol(form):
    return "_".join(map(str, ["gemm", *form]))


def triton_library(forms, emulator=EMULATOR):
    kernels = (translate(triton_gemms()[form]["ptx"], _symbol(form)) for form in forms)
    return library_of("\n".join(kernels), emulator=emulator)


def triton_check(form):
    _, factor, a_major, b_major, tile_rows, tile_columns, step = form
    # Four tiles, and enough steps to go round the pipeline twice.
    rows, columns, terms = 2 * tile_rows, 2 * tile_columns, 7 * step
    term_bytes = terms * np.dtype(FACTORS[factor]).itemsize
    a, b, product = factors_and_product(factor, rows, columns, term_bytes)
    buffers = [a if a_major == "k" else a.T, b if b_major == "k" else b.T, np.zeros_like(product)]
    shared_bytes = ALIGNMENT + triton_gemms()[form]["shared_bytes"]
    launch = Launch(_symbol(form), 128, buffers, (rows, columns, terms), (), shared_bytes, blocks=4)
    return Check(launch, {2: product})
