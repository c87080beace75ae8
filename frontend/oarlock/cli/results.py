"""Says what a model's outputs mean: labels, tokens or an embedding, or else shows the numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.cli.call import Call
from oarlock.cli.formatting import format_shape, format_table, indented
from oarlock.files.assets import CONFIG, POOLING
from oarlock.files.npz import Arrays

_TOP = 5
_VALUES_SHOWN = 6
_NEXT_TOKEN_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MTModel")

Vector = NDArray[Any]
# The lines about one item of the batch, or none if the outputs are not of the reader's kind.
Reader = Callable[[Call, Arrays, int], list[str]]


def describe_results(call: Call, outputs: Arrays) -> list[str]:
    items = call.images or call.texts
    readers: Sequence[Reader] = (_matches, _masked_tokens, _next_tokens, _labels, _embedding)
    for reader in readers:
        blocks = [reader(call, outputs, index) for index in range(len(items))]
        if not any(blocks):
            continue
        if len(blocks) == 1:
            return blocks[0]
        return [
            line
            for item, block in zip(items, blocks, strict=True)
            for line in (item, *indented(block))
        ]
    return format_table(
        [(name, a.dtype.name, format_shape(a.shape), _preview(a)) for name, a in outputs.items()]
    )


def _matches(call: Call, outputs: Arrays, item: int) -> list[str]:
    if not (call.images and call.texts and "logits_per_image" in outputs):
        return []
    shares = _softmax(outputs["logits_per_image"][item])
    return ["Best matching texts:", *_ranking(shares, call.texts.__getitem__)]


def _masked_tokens(call: Call, outputs: Arrays, item: int) -> list[str]:
    tokenizer = call.tokenizer
    if not (tokenizer and "logits" in outputs and _has_head(call, "ForMaskedLM")):
        return []
    positions = np.flatnonzero(call.inputs["input_ids"][item] == tokenizer.mask_id)
    if not positions.size:
        return [f"This model fills in blanks: put {tokenizer.mask_token} in the text."]
    lines = []
    for number, position in enumerate(positions, start=1):
        which = f" {number}" if len(positions) > 1 else ""
        shares = _softmax(outputs["logits"][item, position])
        lines += [f"Most likely for {tokenizer.mask_token}{which}:"]
        lines += _ranking(shares, lambda token: tokenizer.decode([token]).strip())
    return lines


def _next_tokens(call: Call, outputs: Arrays, item: int) -> list[str]:
    tokenizer = call.tokenizer
    if not (tokenizer and "logits" in outputs and _has_head(call, *_NEXT_TOKEN_HEADS)):
        return []
    position = -1 if "decoder_input_ids" in call.inputs else _length(call, item) - 1
    shares = _softmax(outputs["logits"][item, position])
    ranking = _ranking(shares, lambda token: repr(tokenizer.decode([token])))
    return ["Most likely next tokens:", *ranking]


def _labels(call: Call, outputs: Arrays, item: int) -> list[str]:
    if "logits" not in outputs:
        return []
    config = call.assets.settings(CONFIG)
    logits = outputs["logits"][item]

    def label(index: int | np.integer[Any]) -> str:
        return str((config.get("id2label") or {}).get(str(index), f"LABEL_{index}"))

    if call.tokenizer and _has_head(call, "ForTokenClassification"):
        tokens = call.inputs["input_ids"][item, : _length(call, item)].tolist()
        rows = [
            (call.tokenizer.decode([token]).strip(), label(row.argmax()), f"{row.max():.1%}")
            for token, row in zip(tokens, map(_softmax, logits), strict=False)
        ]
        return ["Label of each token:", *indented(format_table(rows, right=[2]))]
    if logits.ndim != 1:
        return []
    problem = config.get("problem_type")
    if problem == "regression" or logits.size == 1:
        return [f"Score: {_preview(logits)}"]
    independent = problem == "multi_label_classification"
    shares = (1 + np.tanh(logits / 2)) / 2 if independent else _softmax(logits)
    return ["Top labels:", *_ranking(shares, label)]


def _embedding(call: Call, outputs: Arrays, item: int) -> list[str]:
    pooled = _pool(call, outputs, item)
    if pooled is None:
        return []
    vector, method = pooled
    lines = [f"Embedding of {vector.size} values ({method}):", f"  {_preview(vector)}"]
    if item > 0 and (first := _pool(call, outputs, 0)):
        lines.append(f"Cosine similarity to the first: {_unit(vector) @ _unit(first[0]):.3f}")
    return lines


def _pool(call: Call, outputs: Arrays, item: int) -> tuple[Vector, str] | None:
    """One vector for the item, and how it was made."""
    hidden = outputs.get("last_hidden_state")
    if not call.texts or hidden is None or "decoder_input_ids" in call.inputs:
        name = next((n for n in outputs if n.endswith("_embeds") or n == "pooler_output"), None)
        return (outputs[name][item].ravel(), name) if name else None

    tokens = hidden[item, : _length(call, item)]
    settings = call.assets.settings(POOLING)
    mode = settings.get("pooling_mode")
    if mode == "cls" or settings.get("pooling_mode_cls_token"):
        vector, method = tokens[0], "first token"
    elif mode == "lasttoken" or settings.get("pooling_mode_lasttoken"):
        vector, method = tokens[-1], "last token"
    elif mode == "max" or settings.get("pooling_mode_max_tokens"):
        vector, method = tokens.max(axis=0), f"maximum of {len(tokens)} tokens"
    else:
        vector, method = tokens.mean(axis=0), f"mean of {len(tokens)} tokens"
    if "Normalize" in settings.get("steps", ()):
        return _unit(vector), f"{method}, normalized"
    return vector, method


def _has_head(call: Call, *suffixes: str) -> bool:
    architectures = call.assets.settings(CONFIG).get("architectures") or ()
    return any(name.endswith(suffixes) for name in architectures)


def _length(call: Call, item: int) -> int:
    """The item's tokens, without the padding."""
    mask = call.inputs.get("attention_mask")
    return len(call.inputs["input_ids"][item]) if mask is None else int(mask[item].sum())


def _ranking(shares: Vector, name: Callable[[int], str]) -> list[str]:
    best = np.argsort(-shares, kind="stable")[:_TOP].tolist()
    return [f"  {shares[index]:6.1%}  {name(index)}" for index in best]


def _softmax(logits: Vector) -> Vector:
    powers: Vector = np.exp(logits - logits.max())
    return powers / float(powers.sum())


def _unit(vector: Vector) -> Vector:
    return vector / (float(np.linalg.norm(vector)) or 1.0)


def _preview(array: Vector) -> str:
    values = array.ravel()[:_VALUES_SHOWN].tolist()
    shown = " ".join(f"{v:.4g}" if isinstance(v, float) else str(v) for v in values)
    return shown + (" ..." if array.size > _VALUES_SHOWN else "")
