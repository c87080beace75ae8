"""The programs that several cases share."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from gpu_bundle import attention, quantization
from gpu_bundle.declarations import Input, Pick, Program, Transformer

BF16, F16, F32, I64 = torch.bfloat16, torch.float16, torch.float32, torch.int64
TYPES = {"f32": F32, "tf32": F32, "bf16": BF16, "f16": F16}
# Long enough to split, and with a tail in every tier's last step.
DEPTH = 1096
FP8_FLASH = "e4m3_wgmma_128x128"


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


def quantized_layer(pick: Pick, recipe: str) -> Program:
    """Its sum is long enough to split and ends in a partial block, but suits a tensor map."""
    return quantization.linear(recipe, "rows", 2128, pick(504, 248))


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
