"""What is checked and timed. A later kernel needs one more `Case`, and perhaps a `Program`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from gpu_bundle import attention, procedures, quantization, timing, training
from gpu_bundle.declarations import Case, Input, Pick, Program, Transformer
from gpu_bundle.executables import OarRun, c_example
from gpu_bundle.procedures import Refused, from_the_host, on_the_device
from gpu_bundle.timing import Timing

BF16, F16, F32, I64 = torch.bfloat16, torch.float16, torch.float32, torch.int64
TYPES = {"f32": F32, "tf32": F32, "bf16": BF16, "f16": F16}
# A small bundle is compiled for so few, so that small problems get the large tiles.
SMALL_MULTIPROCESSORS = 8
# Long enough to split, and with a tail in every tier's last step.
DEPTH = 1096
FP8_FLASH = "e4m3_wgmma_128x128"


def all_cases(is_small: bool) -> list[Case]:
    def pick(full: Any, small: Any) -> Any:
        return small if is_small else full

    groups = [matmuls, convolutions, attentions, quantized, training.checks, memory_bound, runtime]
    groups += [sanitized, models, timings]
    return [case for group in groups for case in group(pick)]


def in_tier(tier: str, kind: str, program: Program) -> Program:
    """The program with its contractions in that tier, on factors of that kind."""
    return replace(
        program,
        name=f"{program.name}-{tier}-{kind}",
        precision="tf32" if kind == "tf32" else None,
        generation="sm_80" if tier == "mma" else "sm_90",
    )


def linear(pick: Pick, tier: str, kind: str) -> Program:
    """Each width of tile has another epilogue. f16 and TF32 differ too little to need them all."""

    def one_width(x: Any, wide: Any, bias: Any) -> Any:
        return functional.relu(functional.linear(x, wide, bias))

    def three_widths(x: Any, wide: Any, bias: Any, middle: Any, narrow: Any, skip: Any) -> Any:
        return {
            "bias_relu": one_width(x, wide, bias),
            "gelu": functional.gelu(functional.linear(x, middle) / 32),
            "residual": functional.linear(x, narrow) / 32 + skip,
        }

    columns = pick(504, 248)
    shapes: dict[str, list[int | str]]
    shapes = {"x": ["rows", DEPTH], "wide": [columns, DEPTH], "bias": [columns]}
    if kind in ("f32", "bf16"):
        shapes |= {"middle": [120, DEPTH], "narrow": [60, DEPTH], "skip": ["rows", 60]}
    inputs = {name: Input(shape, TYPES[kind]) for name, shape in shapes.items()}
    source = three_widths if "skip" in inputs else one_width
    return in_tier(tier, kind, Program("linear", source, inputs, {"rows": 1 << 16}))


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


def convolution(kind: str) -> Program:
    class Convolutions(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.stem = torch.nn.Conv2d(3, 20, 7, stride=2, padding=3)
            self.plain = torch.nn.Conv2d(40, 120, 3, padding=1)
            self.grouped = torch.nn.Conv2d(40, 24, 2, stride=2, dilation=3, padding=2, groups=2)
            self.depthwise = torch.nn.Conv2d(40, 40, 3, padding=1, groups=40, bias=False)
            self.to(TYPES[kind])

        def forward(self, x: Any) -> Any:
            return {
                "stem": self.stem(x[:, :3]),
                "plain_relu": self.plain(x).relu(),
                "grouped": self.grouped(x),
                "depthwise_residual": self.depthwise(x) + x,
            }

    inputs = {"x": Input(["batch", 40, 14, 9], TYPES[kind])}
    return Program(f"convolution-{kind}", Convolutions, inputs, {"batch": 256})


def convolutions(pick: Pick) -> Iterator[Case]:
    for tier, kind in (("simt", "f32"), ("mma", "bf16")):
        calls = [{"batch": 1}, {"batch": pick(141, 8)}]
        launches = [f"{tier}_64x64", f"{tier}_128x128"]
        yield Case(f"convolution/{tier}/{kind}", convolution(kind), calls, from_the_host, launches)


def attending(tier: str, kind: str, head: int) -> Program:
    inputs = {
        name: Input([2, heads, "length", head], TYPES[kind])
        for name, heads in (("q", 6), ("k", 2), ("v", 2))
    }
    source, limits = attention.with_and_without_a_mask, {"length": 8192}
    program = Program(f"attention-{head}", source, inputs, limits, has_uneven_rows=True)
    return in_tier(tier, kind, program)


def in_fp8(program: Program, is_uneven: bool = True) -> Program:
    inputs = {name: replace(spec, is_uneven=is_uneven) for name, spec in program.inputs.items()}
    name = f"{program.name}-fp8"
    return replace(program, name=name, inputs=inputs, precision="bf16", has_fp8_attention=True)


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


def quantized_layer(pick: Pick, recipe: str) -> Program:
    """Its sum is long enough to split and ends in a partial block, but suits a tensor map."""
    return quantization.linear(recipe, "rows", 2128, pick(504, 248))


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


def row_kernels(kind: str) -> Program:
    def kernels(x: Any, y: Any, scale: Any) -> Any:
        return {
            "elementwise": functional.silu(x),
            "transpose": x.T.contiguous(),
            "softmax": x.softmax(1),
            "column_max": x.amax(0),
            "layer_norm": functional.layer_norm(y, scale.shape, scale, scale),
            "short_rows": y.unflatten(1, (-1, 16)).sum(2),
        }

    shapes: dict[str, list[int | str]]
    shapes = {"x": ["rows", "length"], "y": ["rows", 1536], "scale": [1536]}
    inputs = {name: Input(shape, TYPES[kind]) for name, shape in shapes.items()}
    return Program(f"rows-{kind}", kernels, inputs, {"rows": 8192, "length": 16384})


def indexing() -> Program:
    def kernels(table: Any, indices: Any, divisors: Any) -> Any:
        rows = functional.embedding(indices, table)
        return {
            "embedding": rows,
            "quotient": indices // divisors,
            "argmax": rows.argmax(1),
            "cumsum": rows.cumsum(1),
            "sort": rows.sort(1).values,
            "index_add": table.index_add(0, indices, rows),
        }

    inputs = {"table": Input([100, 24], F32)}
    inputs |= {name: Input(["count"], I64) for name in ("indices", "divisors")}
    return Program("indexing", kernels, inputs, {"count": 1 << 16})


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


def model(pick: Pick, name: str, precision: str) -> Program:
    """In a full bundle: BERT-base, GPT-2, two layers of Llama-3.2-1B, and ResNet-50."""
    tiny = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "vocab_size": 101}
    ends = {"bos_token_id": 1, "eos_token_id": 2}
    llama = {"num_hidden_layers": 2, "hidden_size": 2048, "num_attention_heads": 32}
    llama |= {"num_key_value_heads": 8, "intermediate_size": 8192, "vocab_size": 32000}
    resnet = {"embedding_size": 8, "hidden_sizes": [32], "depths": [1], "image_size": 32}
    architecture, full, small = {
        "bert": ("BertModel", {}, tiny | {"intermediate_size": 56}),
        "gpt2": ("GPT2LMHeadModel", {}, tiny | ends),
        "llama": ("LlamaForCausalLM", llama, tiny | {"intermediate_size": 56}),
        "resnet": (
            "ResNetForImageClassification",
            {"num_labels": 1000},
            resnet | {"num_labels": 40},
        ),
    }[name]
    tokens = ["batch", "sequence"]
    inputs = {"input_ids": Input(tokens, I64), "attention_mask": Input(tokens, I64, is_mask=True)}
    if name == "resnet":
        inputs = {"pixel_values": Input(["batch", 3, *[pick(224, 32)] * 2], F32)}
    source = Transformer(architecture, pick(full, small))
    return Program(f"{name}-{precision}", source, inputs, precision=precision)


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


def quantized_timings(pick: Pick) -> Iterator[Case]:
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


def decoding_timings(pick: Pick) -> Iterator[Case]:
    shape = (1, *pick((4096, 14336), (256, 64)))
    peers = {"Oarlock in bf16": quantization.linear(None, *shape)}
    # For each weight, with its share of the scales.
    sizes = {"fp8-weights": 1, **pick({"int8-weights": 1, "nvfp4-weights": 9 / 16}, {})}
    for recipe, size in sizes.items():
        measure = Timing(peers, weight_bytes=int(size * shape[1] * shape[2]))
        program = quantization.linear(recipe, *shape)
        yield Case(f"timing/decoding/{recipe}", program, [{}], measure, ["vector"])


def timings(pick: Pick) -> Iterator[Case]:
    """Those with a goal come first, in case the time runs out."""

    def product(tier: str, kind: str, side: int, goal: float | None = None) -> Case:
        size = pick(side, side // 32)
        inputs = dict.fromkeys("ab", Input([size, size], TYPES[kind]))
        program = in_tier(tier, kind, Program(f"matmul-{side}", lambda a, b: a @ b.T, inputs))
        measure = Timing({"cuBLAS": timing.eager}, goal, operations=2 * size**3)
        return Case(f"timing/matmul/{tier}-{kind}-{side}", program, [{}], measure)

    yield product("wgmma", "bf16", 4096, goal=0.9)
    yield product("wgmma", "bf16", 8192, goal=0.9)
    yield from quantized_timings(pick)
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
    yield from decoding_timings(pick)
    yield product("wgmma", "tf32", 4096)
    yield product("mma", "bf16", 4096)
    yield product("simt", "f32", 4096)
    measure = Timing({"PyTorch": timing.eager}, clock="call")
    yield Case("timing/resnet-32", model(pick, "resnet", "bf16"), [{"batch": pick(32, 1)}], measure)
