"""Gradients that take a shorter way: what they store, and their values against NumPy's."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from compiled import assert_close, assert_matches_interpreter, load, program_of

import oarlock
from oarlock_dialects import ops
from oarlock_dialects.tensors import shape

RANDOM = np.random.default_rng(0)


def normal(*dims):
    return RANDOM.standard_normal(dims, np.float32)


def compiled(function, *examples):
    artifact = oarlock.compile(function, examples)
    with tempfile.TemporaryDirectory() as folder:
        artifact.save(Path(folder, "model.oar"))
        return oarlock.load(Path(folder, "model.oar")), artifact.summary()


def test_a_tied_head_and_its_loss():
    def loss(table, tokens, labels):
        logits = oarlock.take(table, tokens, axis=0) @ table.T
        return -oarlock.log_softmax(logits)[oarlock.arange(50), labels].sum()

    table, tokens = normal(1001, 8), RANDOM.integers(0, 9, 50)
    labels = RANDOM.integers(-1001, 1001, 50)
    model, summary = compiled(oarlock.value_and_grad(loss), table, tokens, labels)
    logits = table[tokens].astype(np.float64) @ table.T
    slopes = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    total = -np.log(slopes[np.arange(50), labels]).sum()
    slopes[np.arange(50), labels] -= 1
    expected = slopes.T @ table[tokens]
    np.add.at(expected, tokens, slopes @ table)
    value, gradient = model(table, tokens, labels)
    assert_close(value, np.asarray(total, np.float32))
    assert_close(gradient, expected.astype(np.float32))
    # The logits' cotangent takes their place, and nothing else is as large.
    assert summary["arena_bytes"] < 1.5 * 4 * logits.size
    assert summary["ops"]["oar.scatter"] == 1


def test_a_gradient_alone_reports_a_bad_label():
    gradient = oarlock.grad(lambda x, labels: x[oarlock.arange(2), labels].sum())
    model, _ = compiled(gradient, x := normal(2, 3), np.array([0, 0]))
    np.testing.assert_array_equal(model(x, np.array([1, -1])), [[0, 1, 0], [0, 0, 1]])
    with pytest.raises(oarlock.Error, match="index 7"):
        model(x, np.array([0, 7]))


def test_the_parts_of_a_split_are_joined():
    def loss(x):
        return (x[:, 5:] * x[:, :2]).sum() + (x[:, 2:5] ** 2).sum()

    model, summary = compiled(oarlock.grad(loss), x := normal(4, 7))
    assert_close(model(x), np.concatenate([x[:, 5:], 2 * x[:, 2:5], x[:, :2]], 1))
    assert "oar.pad" not in summary["ops"]


def test_an_outer_derivative_sweeps_once_through_what_inner_ones_share():
    def slope(weight, x):
        return oarlock.grad(lambda points: oarlock.tanh(points @ weight).sum())(x)

    def once(weight, x):
        found = slope(weight, x)
        return (found * found).sum()

    def twice(weight, x):
        return (slope(weight, x) * slope(weight, x)).sum()

    examples = normal(3, 4), normal(5, 3)
    (first, fewest), (second, summary) = (
        compiled(oarlock.grad(f), *examples) for f in (once, twice)
    )
    assert summary["ops"]["oar.matmul"] == fewest["ops"]["oar.matmul"]
    assert_close(second(*examples), first(*examples))


def test_split_sums_do_not_depend_on_the_threads():
    def sums(x, y):
        product = ops.matmul(ops.transpose(x, [1, 0]), y)
        return [product, ops.reduce("sum", y, [0]), ops.reduce("sum", y, [0, 1])]

    x, y = normal(6000, 5), normal(6000, 33)
    alone, shared = (load(program_of(sums, x, y), threads=n)(x, y) for n in (1, 3))
    wide = y.astype(np.float64)
    for first, second, expected in zip(
        alone, shared, (x.T @ wide, wide.sum(0), wide.sum()), strict=True
    ):
        np.testing.assert_array_equal(first, second)
        assert_close(first, np.asarray(expected, np.float32))


def test_scatters_of_whole_rows():
    def scatters(base, updates, rows):
        positions = [ops.broadcast(rows, shape(updates), [0]), 1]
        return [ops.scatter(kind, base, updates, positions) for kind in ("sum", "replace", "max")]

    inputs = [normal(7, 531), normal(40, 531), RANDOM.integers(0, 6, 40)]
    assert_matches_interpreter(program_of(scatters, *inputs), [inputs])
