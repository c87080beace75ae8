"""Launches of the kernels in primitive_kernels.cu, and what NumPy says that each must give.

Any device can run these: the module imports nothing of Oarlock's. All results are exact, since
the tensor cores are given small integers. The layouts are those of the PTX ISA.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

import ml_dtypes
import numpy as np

# In the order of `enum class Factor` and `enum class Major`.
FACTORS = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "tf32": np.float32}
FACTORS |= {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2, "s8": np.int8}
FP8 = ("e4m3", "e5m2")
MAJORS = ("k", "mn")
# For the factors that have scales: their type, and the type and count of a slice's scales.
SCALED = {
    "e4m3": (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu, 1),
    "e2m1": (ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn, 4),
}
# The kernels that use no barrier or collective.
PLAIN = ("indices", "widening", "narrowing", "math_f32", "math_f64", "vectors", "compare_and_swap")
# What a kernel may lose in aligning its shared memory.
ALIGNMENT = 1024
SLICES = 4


@dataclass(frozen=True)
class TensorMap:
    """As in a kernel's table. Extents and the box are innermost first, and strides in bytes."""

    buffer: int
    element_bytes: int
    swizzle_bytes: int
    box: tuple[int, int, int, int]
    extents: tuple[int, int, int, int]
    strides: tuple[int, int, int]
    offset: int = 0


@dataclass(frozen=True)
class Launch:
    """The kernel takes the buffers, `scratch`, `error`, the tensor maps and the scalars."""

    symbol: str
    threads: int
    buffers: list[np.ndarray]
    scalars: tuple[int, ...] = ()
    maps: tuple[TensorMap, ...] = ()
    shared_bytes: int = 0
    blocks: int = 1


@dataclass(frozen=True)
class Check:
    launch: Launch
    # What the buffers at these positions hold afterwards.
    expected: dict[int, np.ndarray] = field(repr=False)

    def verify(self, buffers: list[np.ndarray]) -> None:
        for position, expected in self.expected.items():
            found = buffers[position]
            np.testing.assert_array_equal(found, expected, strict=True)
            if found.dtype.kind == "f":
                zeros = expected == 0
                np.testing.assert_array_equal(np.signbit(found[zeros]), np.signbit(expected[zeros]))


def with_primitives(device_folder: Path, kernels: str) -> str:
    """One text that NVRTC, nvcc and the host's compiler all accept."""
    types, *ptx = (
        (device_folder / name).read_text()
        for name in ("types.cuh", "primitives.cuh", "primitives_sm90.cuh")
    )
    return "\n".join([types, "#ifndef OAR_ON_HOST", *ptx, "#endif", kernels])


def kernel_source(device_folder: Path) -> str:
    kernels = Path(__file__).with_name("primitive_kernels.cu").read_text()
    return with_primitives(device_folder, kernels)


def random_bits(shape, dtype=np.uint32):
    return np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype)


def indices():
    block, thread = np.indices((3, 96), np.uint32)
    expected = np.stack([thread, block, np.full_like(block, 3)], axis=-1)
    return Check(Launch("check_indices", 96, [np.zeros_like(expected)], blocks=3), {0: expected})


def barriers():
    values = random_bits((3, 4, 32))
    buffers = [values, np.zeros_like(values)]
    launch = Launch("check_barriers", 128, buffers, shared_bytes=1024, blocks=3)
    return Check(launch, {1: values[:, ::-1]})


def shuffle(bits):
    values = random_bits(128, np.uint64)
    masks = np.array([2**width - 1 for width in (1, 8, 16, 32, 64, 32, 64)], np.uint64)
    expected = values[np.arange(128) ^ bits, None] & masks
    launch = Launch("check_shuffle", 128, [values, np.zeros_like(expected)], (bits,))
    return Check(launch, {1: expected})


def ballot():
    values = random_bits(128) >> np.arange(128, dtype=np.uint32) % 29 | np.uint32(2)
    bits = np.packbits(values & 1, bitorder="little").view(np.uint32).repeat(32)
    highest = np.array([int(value).bit_length() - 1 for value in values], np.uint32)
    expected = np.stack([bits, highest], axis=-1)
    return Check(Launch("check_ballot", 128, [values, np.zeros_like(expected)]), {1: expected})


def softmax_steps():
    values = (20 * np.random.default_rng(0).standard_normal((256, 2))).astype(np.float32)
    values[:6, 0] = [0, -126, -127, -np.inf, np.nan, 200]
    values[6, 1] = np.nan

    def narrow(numbers, factor):
        bits = numbers.astype(FACTORS[factor]).view(np.uint16)
        return np.where(np.isnan(numbers), np.uint16(0x7FFF), bits)

    with np.errstate(all="ignore"):
        exact = np.exp2(values[:, 0].astype(np.float64)) * (values[:, 0] >= -126)
        low, high = (narrow(exact * (1 + error), "bf16") for error in (-1e-6, 1e-6))
        pairs = [narrow(values, factor).view(np.uint32)[:, 0] for factor in ("bf16", "f16")]
    np.testing.assert_array_equal(low, high)
    expected = np.stack([*pairs, np.fmax(*values.T).view(np.uint32), low], axis=-1)
    launch = Launch("check_softmax_steps", 256, [values, np.zeros_like(expected)])
    return Check(launch, {1: expected})


def widening():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    launch = Launch("check_widening", 256, [halves, np.zeros(1 << 16, np.float32)], blocks=256)
    return Check(launch, {1: halves.astype(np.float32)})


def narrowing():
    # Every exponent, on and around the ties of both types.
    ends = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001], np.uint32)
    values = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | ends).ravel().view(np.float32)
    with np.errstate(all="ignore"):
        narrow = [values.astype(FACTORS[name]).view(np.uint16) for name in ("f16", "bf16")]
    f16, bf16 = (np.where(np.isnan(values), np.uint16(0x7FFF), bits) for bits in narrow)
    buffers = [values, np.zeros_like(f16), np.zeros_like(bf16)]
    launch = Launch("check_narrowing", 256, buffers, blocks=values.size // 256)
    return Check(launch, {1: f16, 2: bf16})


def pairs():
    values = random_bits((256, 2))
    products = []
    with np.errstate(all="ignore"):
        for dtype in (FACTORS["bf16"], FACTORS["f16"]):
            exact = values.view(dtype).astype(np.float64).reshape(256, 2, 2).prod(axis=1)
            bits = np.where(np.isnan(exact), np.uint16(0x7FFF), exact.astype(dtype).view(np.uint16))
            products.append(bits.view(np.uint32))
    picked = values.view(np.uint8)[:, [0, 5, 7, 2]].copy().view(np.uint32)
    expected = np.hstack([*products, picked])
    return Check(Launch("check_pairs", 256, [values, np.zeros_like(expected)]), {1: expected})


def e4m3():
    # Every exponent, on and around the ties.
    ends = np.array([0, 1, 0x7FFFF], np.uint32)
    values = (np.arange(1 << 13, dtype=np.uint32)[:, None] << 19 | ends).ravel().view(np.float32)
    with np.errstate(invalid="ignore"):
        narrow = np.clip(values, -448, 448).astype(FACTORS["e4m3"])
    codes = np.where(np.isnan(values), np.uint8(0x7F), narrow.view(np.uint8))
    halves = narrow.astype(np.float16)
    buffers = [values, np.zeros_like(codes), np.zeros_like(halves)]
    launch = Launch("check_e4m3", 256, buffers, blocks=values.size // 512)
    return Check(launch, {1: codes, 2: halves})


def math(name):
    dtype = {"f32": np.float32, "f64": np.float64}[name]
    x, y = (10 * np.random.default_rng(0).standard_normal((2, 64))).astype(dtype)
    x[:6] = [0.5, 1.5, 2.5, -0.5, -2.5, -0.25]
    # Then a fused multiply-add gives the product's rounding error exactly, and any other zero.
    z = -(x * y)
    exact = ([Fraction(float(value)) for value in values] for values in (x, y, z))
    fused = np.array([float(a * b + c) for a, b, c in zip(*exact, strict=True)], dtype)
    with np.errstate(invalid="ignore"):
        results = [fused, x * y + z, x / y, np.sqrt(x), np.floor(x), np.rint(x)]
    expected = np.stack([*results, np.abs(x), np.copysign(x, y)], axis=-1)
    buffers = [np.stack([x, y, z], axis=-1), np.zeros_like(expected)]
    return Check(Launch(f"check_math_{name}", 64, buffers), {1: expected})


def vectors():
    values, expected = random_bits(1024, np.uint8), np.zeros((5, 1024), np.uint8)
    for row, (size, lanes) in enumerate([(1, 2), (1, 16), (2, 4), (4, 4), (8, 4)]):
        count = 32 * lanes * size
        expected[row, :count] = values[:count].reshape(32, lanes, size)[:, ::-1].ravel()
    launch = Launch("check_vectors", 32, [values, np.zeros_like(expected)], shared_bytes=1024)
    return Check(launch, {1: expected})


def compare_and_swap():
    launch = Launch("check_compare_and_swap", 64, [np.zeros(1, np.uint64)], blocks=16)
    return Check(launch, {0: np.array([sum(range(16 * 64 + 1))], np.uint64)})


def copy_async():
    values = random_bits((3, 64, 4))
    expected = values.copy()
    expected[:, ::3] = 0
    launch = Launch("check_copy_async", 64, [values, np.ones_like(values)], shared_bytes=3072)
    return Check(launch, {1: expected})


def ldmatrix_launch(image, rows):
    buffers = [image, rows.astype(np.uint32), *np.zeros((2, 32, 8), np.uint16)]
    return Launch("check_ldmatrix", 32, buffers, shared_bytes=512)


def ldmatrix():
    image, rows = random_bits((32, 8), np.uint16), np.random.default_rng(1).permutation(32)
    matrices = image[rows].reshape(4, 8, 8)
    # Lane 4*r + p holds pair p of row r of each matrix.
    straight, transposed = (
        each.reshape(4, 32, 2).transpose(1, 0, 2).reshape(32, 8)
        for each in (matrices, matrices.transpose(0, 2, 1))
    )
    return Check(ldmatrix_launch(image, rows), {2: straight, 3: transposed})


def factors_and_product(factor, rows, columns, term_bytes):
    """A[row, term], B[column, term], and the exact product."""
    dtype = np.dtype(FACTORS[factor])
    generator = np.random.default_rng(2)
    a, b = (
        generator.integers(-8, 9, (count, term_bytes // dtype.itemsize)).astype(dtype)
        for count in (rows, columns)
    )
    product = a.astype(np.float32) @ b.astype(np.float32).T
    if factor == "tf32":
        # The tensor cores must ignore these bits, and not round.
        for matrix in (a, b):
            matrix.view(np.uint32)[...] |= generator.integers(
                1 << 13, size=matrix.shape, dtype="u4"
            )
    return a, b, product.astype(np.int32) if factor == "s8" else product


def sums_by_thread(sums):
    """From [row, column] to [thread, register], for one warp or four."""
    rows, columns = sums.shape
    # The axes are: warp, half, lane / 4; tile, lane % 4, pair.
    split = sums.reshape(rows // 16, 2, 8, columns // 8, 4, 2)
    return split.transpose(0, 2, 4, 3, 1, 5).reshape(2 * rows, columns // 2)


def first_sums(shape, factor="bf16"):
    counts = np.arange(1, 1 + np.prod(shape), dtype=np.int32).reshape(shape)
    if factor == "s8":
        # No float holds these.
        return counts + (1 << 30)
    # FP8's sums keep about 14 bits.
    return (counts % 1021 if factor in FP8 else counts).astype(np.float32) + np.float32(0.5)


def mma_launch(factor, a_registers, b_registers, sums):
    buffers = [a_registers, b_registers, sums]
    return Launch("check_mma", 32, buffers, (list(FACTORS).index(factor),))


def a_by_thread(a):
    """Lane 4*r + w holds word w of each half of row r, and of row r + 8."""
    words = np.ascontiguousarray(a).view(np.uint32)
    return words.reshape(-1, 2, 8, 2, 4).transpose(0, 2, 4, 3, 1).reshape(-1, 4)


def b_by_thread(b):
    return b.view(np.uint32).reshape(8, 2, 4).transpose(0, 2, 1).reshape(32, 2)


def mma(factor):
    a, b, product = factors_and_product(factor, 16, 8, 32)
    sums = first_sums((32, 4), factor)
    launch = mma_launch(factor, a_by_thread(a), b_by_thread(b), sums)
    return Check(launch, {2: sums + sums_by_thread(product)})


def scaled_factors_and_product(factor):
    """A and B, the scales of each by [row or column, block], and the exact product."""
    dtype, scale_dtype, blocks = SCALED[factor]
    generator = np.random.default_rng(3)
    terms = 64 if factor == "e2m1" else 32
    codes = [generator.uniform(-6, 6, (count, terms)).round().astype(dtype) for count in (16, 8)]
    scales = [generator.uniform(0.5, 8, (count, blocks)).astype(scale_dtype) for count in (16, 8)]
    a, b = (
        each.astype(np.float32) * scale.astype(np.float32).repeat(terms // blocks, axis=1)
        for each, scale in zip(codes, scales, strict=True)
    )
    return codes, scales, a @ b.T


def as_bytes(codes):
    bits = np.ascontiguousarray(codes).view(np.uint8)
    return bits[:, ::2] | bits[:, 1::2] << 4 if codes.dtype == SCALED["e2m1"][0] else bits


def mma_with_scales_launch(factor, registers, scales, sums):
    """Each side's scales are [lane, block]. The bytes that they leave over are NaN."""
    spare = ((0, 0), (0, 4 - SCALED[factor][2]))
    words = [np.pad(as_bytes(each), spare, constant_values=0xFF) for each in scales]
    return Launch("check_mma_with_scales", 32, [*registers, sums, *words], (int(factor == "e2m1"),))


def mma_with_scales(factor):
    (a, b), (of_a, of_b), product = scaled_factors_and_product(factor)
    scales = np.full((2, 32, of_a.shape[1]), np.nan).astype(of_a.dtype)
    scales[0, 0::4], scales[0, 1::4], scales[1, 0::4] = of_a[:8], of_a[8:], of_b
    registers, sums = (a_by_thread(as_bytes(a)), b_by_thread(as_bytes(b))), first_sums((32, 4))
    launch = mma_with_scales_launch(factor, registers, scales, sums)
    return Check(launch, {2: sums + sums_by_thread(product)})


def mbarrier():
    values = random_bits((8, 32))
    launch = Launch("check_mbarrier", 64, [values, np.zeros_like(values)], shared_bytes=288)
    return Check(launch, {1: values[:, ::-1]})


def swizzle(data, span):
    """The bytes as TMA and wgmma keep them. A span of 0 or 16 is no swizzle."""
    lines = np.ascontiguousarray(data).view(np.uint8).reshape(-1, 8, 16)
    line, chunk = np.indices(lines.shape[:2])
    return lines[line, chunk ^ line % max(span // 16, 1)].ravel()


def tma_launch(tensor, span, box, corner):
    """`tensor` has its axes in NumPy's order, and the box and its corner the other way round."""
    size = int(np.prod(box)) * tensor.itemsize
    tensor_map = TensorMap(
        0, tensor.itemsize, span, box, tensor.shape[::-1], tensor.strides[-2::-1]
    )
    buffers = [tensor, np.zeros(size, np.uint8)]
    return Launch("check_tma", 32, buffers, (size, *corner), (tensor_map,), ALIGNMENT + size + 8)


def tma(span, element_bytes, place):
    chunk = 16 // element_bytes
    tensor = random_bits((3, 4, 20, 10 * chunk), np.dtype(f"u{element_bytes}"))
    box = ((span or 48) // element_bytes, 8, 2, 2)
    corner = {"inside": (chunk, 3, 1, 0), "before": (-chunk, -2, -1, -1)}.get(
        place, (9 * chunk, 15, 3, 2)
    )
    margin = 128 // element_bytes
    padded = np.pad(tensor, [(8, 8), (8, 8), (8, 8), (margin, margin)])
    starts = np.add(corner, (margin, 8, 8, 8))
    window = [slice(start, start + side) for start, side in zip(starts, box, strict=True)]
    expected = swizzle(padded[tuple(window[::-1])], span)
    return Check(tma_launch(tensor, span, box, corner), {1: expected})


def register_counts():
    values = random_bits((192, 256))
    launch = Launch("check_register_counts", 384, [values, np.zeros_like(values)])
    return Check(launch, {1: values[::-1]})


def shared_tile(matrix, major, span):
    """The image of matrix[row, term], which has 128 bytes of terms, and each slice's descriptor."""
    rows, terms = matrix.shape
    width = span // matrix.itemsize
    # Panels that are one span wide, one after another.
    lines = matrix if major == "k" else matrix.T
    image = swizzle(lines.reshape(len(lines), -1, width).transpose(1, 0, 2), span)
    panel, eight_lines = len(lines) * span, 8 * span
    if major == "k":
        starts = [32 * part // span * panel + 32 * part % span for part in range(SLICES)]
        leading, stride = panel if span == 16 else 16, eight_lines
    else:
        starts = [part * terms // SLICES * span for part in range(SLICES)]
        leading, stride = (eight_lines, panel) if span == 16 else (panel, eight_lines)
    mode = {16: 0, 128: 1, 64: 2, 32: 3}[span]
    assert image.size == rows * 128
    return image, [s >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | mode << 62 for s in starts]


def wgmma_launch(factor, majors, a_tile, b_tile, sums, accumulates=True):
    """Each tile is an image, and its slices' descriptors as if it were at address 0."""
    (a_image, a_descriptors), (b_image, b_descriptors) = a_tile, b_tile
    image = np.concatenate([a_image, b_image])
    moved = [descriptor + (a_image.size >> 4) for descriptor in b_descriptors]
    descriptors = np.array([a_descriptors, moved], np.uint64).T.copy()
    form = 4 * list(FACTORS).index(factor) + 2 * MAJORS.index(majors[0]) + MAJORS.index(majors[1])
    scalars = (image.size, 2 * sums.shape[1], form, int(accumulates))
    buffers = [image, descriptors, sums]
    return Launch("check_wgmma", 128, buffers, scalars, shared_bytes=ALIGNMENT + image.size)


def wgmma(factor, a_major, b_major, columns, span, mode="add"):
    a, b, product = factors_and_product(factor, 64, columns, 32 * SLICES)
    tiles = shared_tile(a, a_major, span), shared_tile(b, b_major, span)
    sums = first_sums((128, columns // 2), factor)
    launch = wgmma_launch(factor, (a_major, b_major), *tiles, sums, mode == "add")
    return Check(launch, {2: (sums if mode == "add" else 0) + sums_by_thread(product)})


def wgmma_from_registers_launch(factor, major, a_registers, b_tile, sums):
    """`a_registers` is [slice, thread, register]."""
    image, descriptors = b_tile
    buffers = [image, np.array(descriptors, np.uint64), sums, a_registers]
    scalars = (2 * sums.shape[1], 2 * list(FACTORS).index(factor) + MAJORS.index(major))
    shared_bytes = ALIGNMENT + image.size
    return Launch("check_wgmma_from_registers", 128, buffers, scalars, shared_bytes=shared_bytes)


def wgmma_from_registers(factor, major, columns):
    a, b, product = factors_and_product(factor, 64, columns, 32 * SLICES)
    registers = np.stack([a_by_thread(part) for part in np.hsplit(a, SLICES)])
    sums = first_sums((128, columns // 2), factor)
    tile = shared_tile(b, major, 128)
    launch = wgmma_from_registers_launch(factor, major, registers, tile, sums)
    return Check(launch, {2: sums + sums_by_thread(product)})


REGISTER_FORMS = [*itertools.product(("bf16", "f16"), MAJORS, (64, 128, 256))]
REGISTER_FORMS += itertools.product((*FP8, "s8"), ["k"], (64, 128, 256))
WGMMA_FORMS = [*itertools.product(("bf16", "f16"), MAJORS, MAJORS)]
WGMMA_FORMS += [(factor, "k", "k") for factor in ("tf32", *FP8, "s8")]


def checks(architecture: str = "sm_90a") -> dict[str, Callable[[], Check]]:
    """By name, a function that makes each check whose primitives the architecture has.

    The architecture "host" has them all.
    """
    simple = (
        indices,
        barriers,
        ballot,
        softmax_steps,
        widening,
        narrowing,
        pairs,
        vectors,
        compare_and_swap,
        copy_async,
        ldmatrix,
    )
    calls = [(function,) for function in simple]
    calls += [(shuffle, bits) for bits in (1, 6, 16, 31)]
    calls += [(math, "f32"), (math, "f64"), *((mma, f) for f in FACTORS if f not in FP8)]
    if architecture != "sm_80":
        calls += [(mbarrier,), (register_counts,), (e4m3,), *((mma, factor) for factor in FP8)]
        places = ("inside", "before", "after")
        calls += itertools.product([tma], (0, 32, 64, 128), (2, 4), places)
        calls += [(tma, 128, 1, "after"), (tma, 128, 8, "after")]
    if architecture in ("sm_120a", "host"):
        calls += [(mma_with_scales, factor) for factor in SCALED]
    if architecture in ("sm_90a", "host"):
        calls += [(wgmma, *form, n, 128) for form in WGMMA_FORMS for n in (64, 128, 256)]
        calls += [(wgmma, *form, 128, span) for form in WGMMA_FORMS for span in (16, 32, 64)]
        calls += [(wgmma, "bf16", "k", "k", 64, 128, "replace")]
        calls += [(wgmma_from_registers, *form) for form in REGISTER_FORMS]
    return {
        "-".join([function.__name__, *map(str, arguments)]): functools.partial(function, *arguments)
        for function, *arguments in calls
    }
