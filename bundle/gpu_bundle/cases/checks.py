"""What is checked against PyTorch, in groups."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from torch.nn import functional

from gpu_bundle import attention, procedures, quantization
from gpu_bundle.cases.programs import (
    BF16,
    F32,
    FP8_FLASH,
    TYPES,
    attending,
    convolution,
    in_fp8,
    in_tier,
    indexing,
    linear,
    model,
    quantized_layer,
    row_kernels,
)
from gpu_bundle.declarations import Case, Input, Pick, Program
from gpu_bundle.executables import OarRun, c_example
from gpu_bundle.procedures import Refused, from_the_host, on_the_device


def matmuls(pick: Pick) -> Iterator[Case]:
    tiers = [("simt", "f32"), *((t, k) for t in ("mma", "wgmma") for k in ("bf16", "f16", "tf32"))]
    for tier, kind in tiers:
        program = linear(pick, tier, kind)
        widths = [256 if tier == "wgmma" else 128, *([128, 64] if "skip" in program.inputs else [])]
        for variant, counts, launches in (
            ("vector", [1, 2], ["vector"]),
            ("split-k", [3, 37], [f"{tier}_64x64", "add_parts"]),
            ("small-tiles", [pick(601, 101)], [f"{tier}_64x64"]),
            # Each width then has a tile for each multiprocessor, and the widest has several.
            ("large-tiles", [pick(17001, 901)], [f"{tier}_128x{width}" for width in widths]),
        ):
            calls = [{"rows": rows} for rows in counts]
            yield Case(f"matmul/{tier}/{kind}-{variant}", program, calls, from_the_host, launches)

    def in_either_order(a: Any, b: Any, a_t: Any, b_t: Any) -> Any:
        return {"k_n": a @ b, "k_k": a @ b_t.mT, "m_n": a_t.mT @ b, "m_k": a_t.mT @ b_t.mT}

    height = pick(136, 72)
    shapes = {"a": (height, 200), "b": (200, 232), "a_t": (200, height), "b_t": (232, 200)}
    for tier, kind, width in (("simt", "f32", 128), ("mma", "bf16", 128), ("wgmma", "bf16", 256)):
        inputs = {name: Input(["batch", *shape], TYPES[kind]) for name, shape in shapes.items()}
        program = in_tier(tier, kind, Program("majors", in_either_order, inputs, {"batch": 256}))
        calls = [{"batch": batch} for batch in pick([1, 20, 150], [1, 2, 8])]
        launches = [f"{tier}_64x64", f"{tier}_128x{width}"]
        yield Case(f"matmul/{tier}/{kind}-majors", program, calls, from_the_host, launches)

    # No tensor map can describe rows of any length, so sm_90 takes mma.sync for them too.
    ragged = [(1, 1, 1), (17, 33, 65), (9, 1101, 7), pick((1501, 259, 1411), (259, 67, 261))]
    for tier, kind in (("simt", "f32"), ("mma", "bf16")):
        inputs = {"a": Input(["m", "k"], TYPES[kind]), "b": Input(["k", "n"], TYPES[kind])}
        program = Program(f"ragged-{kind}", lambda a, b: a @ b, inputs, dict.fromkeys("mkn", 4096))
        calls = [dict(zip("mkn", sizes, strict=True)) for sizes in ragged]
        launches = ["vector", "add_parts", f"{tier}_64x64", f"{tier}_128x128"]
        yield Case(f"matmul/{tier}/{kind}-ragged", program, calls, from_the_host, launches)


def convolutions(pick: Pick) -> Iterator[Case]:
    for tier, kind in (("simt", "f32"), ("mma", "bf16")):
        calls = [{"batch": 1}, {"batch": pick(141, 8)}]
        launches = [f"{tier}_64x64", f"{tier}_128x128"]
        yield Case(f"convolution/{tier}/{kind}", convolution(kind), calls, from_the_host, launches)


def attentions(pick: Pick) -> Iterator[Case]:
    forms = [("simt", "f32", pick(80, 16)), ("mma", "bf16", 128), ("wgmma", "bf16", 128)]
    forms += pick([(t, "f16", head) for t in ("mma", "wgmma") for head in (64, 256)], [])
    # The longest has more blocks of queries than there are multiprocessors.
    calls = [{"length": length} for length in (3, 77, pick(2001, 301))]
    for tier, kind, head in forms:
        queries = 64 if tier == "simt" or (tier, head) == ("mma", 256) else 128
        keys = 128 if tier == "wgmma" and head < 256 else 64
        program, launches = attending(tier, kind, head), ["few", f"{tier}_{queries}x{keys}"]
        yield Case(f"attention/{tier}/{kind}-{head}", program, calls, from_the_host, launches)

    for head in pick([64, 128], [128]):
        program, launches = in_fp8(attending("wgmma", "bf16", head)), ["few", FP8_FLASH]
        yield Case(f"attention/fp8/{head}", program, calls, from_the_host, launches)

    forms = [("simt", "f32", pick(80, 16)), ("mma", "bf16", 128)]
    for tier, kind, head in forms + pick([("mma", "f16", 64), ("mma", "bf16", 256)], []):
        heads = {"q": 6, "k": 2, "v": 2, "cotangent": 6}
        inputs = {name: Input([2, n, "length", head], TYPES[kind]) for name, n in heads.items()}
        name, source = f"gradients-{kind}-{head}", attention.gradients("band")
        limits = {"length": 8192}
        program = Program(f"attention-{name}", source, inputs, limits, is_traced=True, passes=2)
        calls = [{"length": length} for length in (131, pick(2001, 301))]
        launches = [f"{by}_{tier}_64x64" for by in ("query", "value")]
        yield Case(f"attention/{tier}/{name}", program, calls, from_the_host, launches)

    inputs = {"q": Input([1, 2, "queries", 64], BF16)}
    inputs |= dict.fromkeys("kv", Input([1, 1, "keys", 64], BF16))
    program = Program("decoding", attention.grouped, inputs, {"queries": 16, "keys": 1 << 15})
    calls = [{"queries": count, "keys": keys} for count in (1, 9) for keys in (5, pick(9001, 901))]
    yield Case("attention/split-keys", program, calls, from_the_host, ["few", "wgmma_64x128"])


def quantized(pick: Pick) -> Iterator[Case]:
    """The other recipes' quantizers and layers differ too little for a small bundle."""
    for recipe in ("fp8", *pick(["fp8-weights", "fp8-tensor", "mxfp8", "nvfp4", "int8"], [])):
        check = functools.partial(quantization.bit_for_bit, recipe)
        program = quantization.quantizer(recipe)
        yield Case(f"quantizer/{recipe}", program, [{"rows": 1}, {"rows": 134}], check)

    calls = [{"rows": rows} for rows in (1, 2, 37, *pick((601, 17001), (101, 901)))]
    others = pick(["fp8-tensor", "mxfp8", "nvfp4", "fp8-weights", "int8-weights"], [])
    for recipe in ("fp8", "int8", "nvfp4-weights", *others):
        # The H100 has tensor cores for these, and widens the others.
        is_native = recipe in ("fp8", "fp8-tensor", "int8")
        tiles = ["wgmma_64x64", "wgmma_128x256"] if is_native else ["mma_64x64", "mma_128x128"]
        program, launches = quantized_layer(pick, recipe), ["vector", "add_parts", *tiles]
        yield Case(f"quantized/{recipe}", program, calls, from_the_host, launches)


def memory_bound(pick: Pick) -> Iterator[Case]:
    shapes = [(1, 1), (3, 8999), pick((3001, 1030), (37, 130))]
    calls = [{"rows": rows, "length": length} for rows, length in shapes]
    for kind in ("f32", "bf16"):
        yield Case(f"memory/rows-{kind}", row_kernels(kind), calls, from_the_host)
    yield Case("memory/indexing", indexing(), [{"count": 1}, {"count": 1001}], from_the_host)

    def functions(x: Any) -> Any:
        return {name: getattr(x, name)() for name in ("exp", "log", "tanh", "erf", "sqrt")}

    program = Program("functions", functions, {"x": Input([pick(1 << 20, 1 << 10)], F32)})
    yield Case("memory/functions", program, [{}], procedures.to_the_last_places)


def runtime(pick: Pick) -> Iterator[Case]:
    counts = [{"count": 1}, {"count": 1001}]
    yield Case("errors/index", indexing(), counts, Refused("indices", 100, "out of range"))
    yield Case("errors/divisor", indexing(), counts, Refused("divisors", 0, "zero"))

    # It has tensor maps, and a value in the arena whose place moves with the size.
    def layer(x: Any, weight: Any) -> Any:
        return functional.layer_norm(functional.linear(x, weight), [64])

    inputs = {"x": Input(["rows", 64], BF16), "weight": Input([64, 64], BF16)}
    program = Program("layer", layer, inputs, {"rows": 1 << 20})
    few = [{"rows": rows} for rows in (5, 70, 5, 1)]
    yield Case("dlpack/in-place", program, few, on_the_device)
    yield Case("dlpack/views", program, few[:2], procedures.through_views)
    yield Case("dlpack/chained", program, few[:2], procedures.chained)
    yield Case("dlpack/streams", program, few[1:2], procedures.behind_pending_work)

    # More shapes than the device keeps graphs for, and then the same ones backwards.
    many = [{"rows": rows} for rows in (*range(1, 81), *range(80, 0, -1))]
    yield Case("replay/host", program, many, from_the_host)
    yield Case("replay/device", program, many, on_the_device)
    yield Case("replay/threads", program, many, procedures.in_threads)

    yield Case("runtime/staging", program, [{"rows": pick(500_001, 1001)}], from_the_host)
    yield Case("runtime/oar-run", convolution("bf16"), [{"batch": 1}], OarRun())
    yield Case("runtime/c-library", row_kernels("f32"), [], c_example)


def sanitized(pick: Pick) -> Iterator[Case]:
    for tool in ("memcheck", "racecheck", "synccheck"):
        # The other tools are too slow for the large tiles.
        counts = [1, 37, pick(9001, 65)] if tool == "memcheck" else [37]
        sample = [
            (linear(pick, tier, kind), [{"rows": rows} for rows in counts])
            for tier, kind in (("simt", "f32"), ("mma", "bf16"), ("wgmma", "bf16"))
        ]
        sample.append((row_kernels("bf16"), [{"rows": 5, "length": 1030}]))
        sample += [(convolution("bf16"), [{"batch": 1}])] * (tool == "memcheck")
        sample += [
            (attending(tier, "bf16", 128), [{"length": 3}, {"length": pick(301, 9)}])
            for tier in ("mma", "wgmma")
        ]
        sample += [
            (quantized_layer(pick, "fp8"), [{"rows": rows} for rows in counts]),
            (in_fp8(attending("wgmma", "bf16", 128)), [{"length": 3}, {"length": pick(601, 9)}]),
        ]
        for program, calls in sample:
            yield Case(f"sanitizer/{tool}/{program.name}", program, calls, OarRun(tool), seconds=90)


def models(pick: Pick) -> Iterator[Case]:
    shapes = [(1, 1), (1, 19), pick((9, 131), (3, 35))]
    calls = [{"batch": batch, "sequence": sequence} for batch, sequence in shapes]
    for name, precision in (
        ("bert", "bf16"),
        ("bert", "f32"),
        ("gpt2", "tf32"),
        ("llama", "f16"),
        ("resnet", "bf16"),
    ):
        program = model(pick, name, precision)
        yield Case(f"model/{program.name}", program, calls, from_the_host, seconds=120)
