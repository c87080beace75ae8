"""Small models. Each also runs with other weights, bound from a checkpoint."""

from __future__ import annotations

from mlir import ir

from oarlock.conformance.cases.drafting import Draft, add
from oarlock.conformance.cases.values import between
from oarlock.conformance.comparison import Match
from oarlock_dialects import ops
from oarlock_dialects.dtypes import I64
from oarlock_dialects.tensors import rank, shape

_WIDTH, _HEADS, _VOCABULARY = 32, 2, 50


def _by_channel(name: str, x: ir.Value, t: Draft) -> ir.Value:
    (channels,) = x.type.shape[-1:]
    weight = t.weight([channels], fill=between(0.5, 1.5) if name == "mul" else between(-0.5, 0.5))
    return ops.elementwise(name, x, ops.broadcast(weight, shape(x), [rank(x) - 1]))


def _linear(x: ir.Value, features: int, t: Draft) -> ir.Value:
    weight = t.weight([features, x.type.shape[-1]], fill=between(-0.3, 0.3))
    return _by_channel("add", ops.matmul(x, ops.transpose(weight, [1, 0])), t)


def _relu(x: ir.Value) -> ir.Value:
    return ops.elementwise("max", x, ops.full_like(x, 0))


def _gelu(x: ir.Value) -> ir.Value:
    gate = ops.elementwise("erf", ops.elementwise("mul", x, ops.full_like(x, 0.5**0.5)))
    half = ops.elementwise("mul", x, ops.full_like(x, 0.5))
    return ops.elementwise("mul", half, ops.elementwise("add", gate, ops.full_like(x, 1)))


def _attend(x: ir.Value, t: Draft) -> ir.Value:
    heads = [*shape(x)[:2], _HEADS, _WIDTH // _HEADS]
    query, key, value = (
        ops.transpose(ops.reshape(_linear(x, _WIDTH, t), heads), [0, 2, 1, 3]) for _ in "qkv"
    )
    mixed = ops.attention(query, key, value, 0.25, causal=True)
    return _linear(ops.reshape(ops.transpose(mixed, [0, 2, 1, 3]), shape(x)), _WIDTH, t)


def _transformer(t: Draft) -> ir.Value:
    tokens = t.input([2, t.m], I64, between(0, _VOCABULARY))
    t.trap(tokens, _VOCABULARY, f"index {_VOCABULARY} is out of range")
    rows = ops.broadcast(tokens, [2, t.m, _WIDTH], [0, 1])
    x = ops.gather(t.weight([_VOCABULARY, _WIDTH]), [rows, 2])
    for _ in range(2):
        x = ops.elementwise("add", x, _attend(_norm(x, t), t))
        x = ops.elementwise("add", x, _linear(_gelu(_linear(_norm(x, t), 80, t)), _WIDTH, t))
    return _linear(_norm(x, t), _VOCABULARY, t)


def _norm(x: ir.Value, t: Draft) -> ir.Value:
    return _by_channel("mul", ops.layer_norm(x, [2], 1e-5), t)


def _conv_block(x: ir.Value, stride: int, t: Draft) -> ir.Value:
    kernel = t.weight([3, 3, x.type.shape[-1], 16], fill=between(-0.2, 0.2))
    x = ops.conv(x, kernel, [stride] * 2, [1, 1], [1, 1], [1, 1])
    return _relu(_by_channel("add", _by_channel("mul", x, t), t))


def _cnn(t: Draft) -> ir.Value:
    x = _conv_block(ops.transpose(t.input([t.n, 3, 11, 11]), [0, 2, 3, 1]), 2, t)
    x = ops.reduce("max", ops.windows(x, [1, 2], [2, 2], [2, 2], [1, 1]), [4, 5])
    x = ops.elementwise("add", x, _conv_block(x, 1, t))
    return _linear(ops.reduce("sum", x, [1, 2]), 10, t)


def _recurrent(t: Draft) -> list[ir.Value]:
    """Its state lasts from call to call, and it returns the old one too."""
    hidden = t.state([3, 24])
    new = ops.elementwise("tanh", ops.elementwise("add", _linear(hidden, 24, t), t.input([3, 24])))
    ops.update(hidden, new)
    return [hidden, new]


def _written_input(t: Draft) -> ir.Value:
    total, step = t.input([t.n, 5]), t.input([t.n, 5])
    ops.update(total, ops.elementwise("add", total, step))
    return ops.elementwise("mul", total, step)


def _prepared_weights(t: Draft) -> ir.Value:
    """Work on weights alone, which a device does when it binds a checkpoint."""
    prepared = ops.elementwise("mul", t.weight([9, 31]), t.weight([9, 31]))
    return ops.elementwise("add", t.input([9, 31]), prepared)


add("models/transformer", _transformer, Match.SUMMED)
add("models/cnn", _cnn, Match.SUMMED)
add("models/state", _recurrent, Match.SUMMED)
add("models/written_input", _written_input)
add("models/prepared_weights", _prepared_weights, Match.SUMMED)
