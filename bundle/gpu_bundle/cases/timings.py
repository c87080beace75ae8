"""What is timed, against which peers, and with what goal."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from gpu_bundle import attention, quantization, timing, training
from gpu_bundle.cases.programs import (
    BF16,
    F32,
    FP8_FLASH,
    TYPES,
    in_fp8,
    in_tier,
    model,
)
from gpu_bundle.declarations import Case, Input, Pick, Program
from gpu_bundle.timing import Timing


def _quantized(pick: Pick) -> Iterator[Case]:
    """Each product is timed by itself, and then with the kernels that quantize its input."""
    shapes = pick([("fp8", 4096), ("fp8", 8192)], [("fp8", 512)])
    shapes += pick([("fp8-tensor", 4096), ("int8", 4096)], [("fp8-tensor", 512)])
    for recipe, side in shapes:
        shape = (pick(side, 16), side, side)
        program, operations = quantization.linear(recipe, *shape), 2 * shape[0] * side**2
        own = {"Oarlock in bf16": quantization.linear(None, *shape)}
        theirs = {} if recipe == "int8" else {"torch._scaled_mm": quantization.scaled_mm}
        launches = [pick("wgmma_128x256", "wgmma_64x64")]
        rate_goal, goal = (1250, 1.4) if recipe == "fp8" else (None, None)
        alone = Timing(
            {**theirs, **own}, operations=operations, rate_goal=rate_goal, counted="scaled_matmul"
        )
        yield Case(f"timing/quantized/{recipe}-{side}-alone", program, [{}], alone, launches)
        whole = Timing({**own, **theirs}, goal, operations=operations)
        yield Case(f"timing/quantized/{recipe}-{side}", program, [{}], whole, launches)


def _decoding(pick: Pick) -> Iterator[Case]:
    shape = (1, *pick((4096, 14336), (256, 64)))
    peers = {"Oarlock in bf16": quantization.linear(None, *shape)}
    # For each weight, with its share of the scales.
    sizes = {"fp8-weights": 1, **pick({"int8-weights": 1, "nvfp4-weights": 9 / 16}, {})}
    for recipe, size in sizes.items():
        measure = Timing(peers, weight_bytes=int(size * shape[1] * shape[2]))
        program = quantization.linear(recipe, *shape)
        yield Case(f"timing/decoding/{recipe}", program, [{}], measure, ["vector"])


def in_order_of_priority(pick: Pick) -> Iterator[Case]:
    """Those with a goal come first, in case the time runs out."""

    def product(tier: str, kind: str, side: int, goal: float | None = None) -> Case:
        size = pick(side, side // 32)
        inputs = dict.fromkeys("ab", Input([size, size], TYPES[kind]))
        program = in_tier(tier, kind, Program(f"matmul-{side}", lambda a, b: a @ b.T, inputs))
        measure = Timing({"cuBLAS": timing.eager}, goal, operations=2 * size**3)
        return Case(f"timing/matmul/{tier}-{kind}-{side}", program, [{}], measure)

    yield product("wgmma", "bf16", 4096, goal=0.9)
    yield product("wgmma", "bf16", 8192, goal=0.9)
    yield from _quantized(pick)
    yield from training.timings(pick)

    graphs = {"torch.compile with CUDA graphs": timing.compiled_with_graphs}
    measure = Timing({**graphs, "PyTorch": timing.eager}, goal=1, clock="call")
    sizes = {"batch": 1, "sequence": pick(128, 8)}
    yield Case("timing/bert-1x128", model(pick, "bert", "bf16"), [sizes], measure, seconds=200)

    batch, heads, length = pick((4, 16, 4096), (1, 1, 128))
    attending_in_fp8 = []
    for name in ("unmasked", "causal", "window", "documents"):
        mask = attention.Masked(name, length)
        inputs = dict.fromkeys("qkv", Input([batch, heads, length, 128], BF16))
        program = Program(f"attention-{name}", mask.source(), inputs, has_uneven_rows=True)
        measure = Timing(
            {"FlexAttention": mask.flex, "SDPA": mask.sdpa},
            goal=None if name == "unmasked" else 1.3,
            operations=4 * batch * heads * 128 * mask.visible_scores(),
        )
        yield Case(f"timing/attention/{name}", program, [{}], measure, ["wgmma_128x128"], 90)
        if name in pick(["unmasked", "causal"], ["causal"]):
            measure = replace(measure, peers={"Oarlock in bf16": program, "SDPA": mask.sdpa})
            name, program = f"timing/attention/{name}-fp8", in_fp8(program, is_uneven=False)
            attending_in_fp8.append(
                Case(name, program, [{}], replace(measure, goal=None), [FP8_FLASH])
            )

    rows, width = pick(32768, 8), 4096
    streaming: list[tuple[str, Callable[..., Any], torch.dtype, dict[str, list[int]]]] = [
        ("add-f32", lambda x, y: x + y, F32, {"y": [rows, width]}),
        ("gelu-bf16", lambda x: functional.gelu(x), BF16, {}),
        ("softmax-bf16", lambda x: x.softmax(1), BF16, {}),
        (
            "layer-norm-bf16",
            lambda x, y: functional.layer_norm(x, [width], y),
            BF16,
            {"y": [width]},
        ),
        ("row-sum-f32", lambda x: x.sum(1), F32, {}),
    ]
    measure = Timing({"copy": timing.copy, "torch.compile": timing.compiled}, goal=0.85)
    for name, function, dtype, others in streaming:
        shapes = {"x": [rows, width], **others}
        program = Program(name, function, {key: Input(s, dtype) for key, s in shapes.items()})
        yield Case(f"timing/memory/{name}", program, [{}], measure, seconds=75)

    yield from attending_in_fp8
    inputs = dict.fromkeys(["q", "k", "v", "cotangent"], Input([batch, heads, length, 128], BF16))
    source = attention.gradients("causal")
    program = Program("attention-causal-gradients", source, inputs, is_traced=True)
    # Two products forward, and five backward.
    operations = 14 * batch * heads * 128 * attention.Masked("causal", length).visible_scores()
    measure = Timing({"SDPA": timing.eager}, operations=operations, check=attention.by_the_largest)
    yield Case("timing/attention/causal-gradients", program, [{}], measure, ["query_mma_64x64"], 90)
    yield from _decoding(pick)
    yield product("wgmma", "tf32", 4096)
    yield product("mma", "bf16", 4096)
    yield product("simt", "f32", 4096)
    measure = Timing({"PyTorch": timing.eager}, clock="call")
    yield Case("timing/resnet-32", model(pick, "resnet", "bf16"), [{"batch": pick(32, 1)}], measure)
