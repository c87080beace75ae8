"""Whole training steps in narrow precisions: their state, and what they leave wide."""

import json

import ml_dtypes
import numpy as np
import pytest
import reference
from quantized_layers import normal
from training_reference import E5M2, assert_is_product, by_tensor, rounded

import oarlock
from oarlock.op_builders.indexing import take
from oarlock_compiler.artifact.writer import write_artifact
from oarlock_compiler.driver import pipeline
from oarlock_compiler.features.recipes import Recipe
from oarlock_compiler.features.training import Training
from oarlock_dialects import operations, ops, tensors
from oarlock_dialects.dtypes import BF16, F32, I64
from oarlock_dialects.formulas import Term
from oarlock_dialects.program import ProgramBuilder

TOKENS, INPUTS, OUTPUTS = 24, 32, 48
# Its momentum is the last gradient, and the weights stay as they are.
RECORDER = oarlock.optim.SGD(lr=0, momentum=1e-30)


def linear(builder, x, name, weight):
    return ops.matmul(x, ops.transpose(builder.weight(f"{name}.weight", weight), [1, 0]))


def finish_step(builder, y, optimizer=RECORDER):
    """The last input is the gradient of `y`."""
    dy = builder.input("dy", tensors.shape(y), F32)
    program = builder.finish({"loss": (Term(y) * Term(dy)).sum(range(tensors.rank(y))).value})
    Training(optimizer).record(program)
    return program


def one_layer(weight, optimizer=RECORDER):
    with ProgramBuilder() as builder:
        x = builder.input("x", [TOKENS, INPUTS], F32)
        return finish_step(builder, linear(builder, x, "layer", weight), optimizer)


class Step:
    def __init__(self, program, precision, folder):
        contents = pipeline.compile_program(program, "cpu", precision=precision)
        write_artifact(contents, folder / "step.oar")
        self.model = oarlock.load(folder / "step.oar")
        self.state = self.model._state
        self.summary = json.loads(contents.sections["summary"])

    def run(self, *inputs):
        loss, _norm = self.model(*inputs)
        return loss

    def gradient(self, layer="layer"):
        return self.state[f"{layer}.weight#momentum_buffer"]

    def snapshot(self):
        return {name: self.state[name] for name in self.state.shapes}


def batch(scale=1):
    """`x` and `dy`, whose largest magnitudes are in proportion to the scale."""
    drawn = normal(TOKENS, INPUTS), normal(TOKENS, OUTPUTS)
    return [values * np.float32(3.7 * scale / abs(values).max()) for values in drawn]


def test_delayed_scales_come_from_the_steps_before(tmp_path):
    weight = normal(OUTPUTS, INPUTS)
    step = Step(one_layer(weight), "fp8-delayed", tmp_path)
    histories = {"input": [], "weight": [], "gradient": []}
    # The third step saturates, and its peak then sets the scale.
    for scale in (1, 0.5, 16, 1, 0, 1):
        x, dy = batch(scale)
        values, codes = {"input": x, "weight": weight, "gradient": dy}, {}
        for role, history in histories.items():
            table = E5M2 if role == "gradient" else reference.E4M3
            codes[role] = by_tensor(values[role], table, max(history, default=0))
            history.insert(0, abs(values[role]).max())
        loss, products = step.run(x, dy), codes["input"] @ codes["weight"].T * dy
        assert abs(loss - products.sum()) <= 1e-5 * abs(products).sum()
        assert_is_product(step.gradient(), codes["gradient"].T, codes["input"].T, floor=1e-20)
        for role, history in histories.items():
            expected = np.pad(history, (0, 1024 - len(history)))
            np.testing.assert_array_equal(step.state[f"layer#{role}_history"], expected)

    # A peak is forgotten after 1024 steps, and a history of zeros keeps the last scale.
    peak, small = max(histories["input"]), batch(2**-6)
    for _ in range(1020):
        step.run(*small)
    assert step.state["layer#input_amax"] == peak
    for _ in range(4):
        step.run(*small)
    assert step.state["layer#input_amax"] == abs(small[0]).max()
    for _ in range(1030):
        step.run(*batch(0))
    assert not step.state["layer#input_history"].any()
    assert step.state["layer#input_amax"] == abs(small[0]).max()

    before = step.snapshot()
    for position in range(2):
        given = batch()
        given[position][2, 3] = np.inf
        with pytest.warns(RuntimeWarning, match="was skipped"):
            step.run(*given)
    np.testing.assert_equal(step.snapshot(), before)


@pytest.mark.parametrize(
    "precision", ["f16", pytest.param(Recipe("int8-weights", wide="f16"), marks=pytest.mark.slow)]
)
def test_the_loss_scale_keeps_small_gradients_from_vanishing_in_f16(precision, tmp_path):
    step, (x, dy) = Step(one_layer(normal(OUTPUTS, INPUTS)), precision, tmp_path), batch()
    dy *= np.float32(2**-28)
    assert not dy.astype(np.float16).any()
    step.run(x, dy)
    scale = step.state["#loss_scale"]
    # The optimizer divides by the scale.
    assert_is_product(step.gradient() * scale, (dy * scale).astype("f2").T, x.astype("f2").T)
    assert np.linalg.norm(step.gradient() / 2**-28) == pytest.approx(
        np.linalg.norm((dy / 2**-28).T @ x), rel=0.01
    )


def test_bf16_narrows_each_weight_once_and_no_gradient_of_one(tmp_path):
    """The layer is used twice, so its gradient is the sum of two products."""
    weight = normal(OUTPUTS, INPUTS)

    def program():
        with ProgramBuilder() as builder:
            inputs = [builder.input(name, [TOKENS, INPUTS], F32) for name in "ab"]
            matrix = ops.transpose(builder.weight("layer.weight", weight), [1, 0])
            return finish_step(builder, ops.concat([ops.matmul(x, matrix) for x in inputs], 0))

    step, graph = Step(program(), "bf16", tmp_path), program()
    x, dy = normal(2 * TOKENS, INPUTS), normal(2 * TOKENS, OUTPUTS)
    step.run(x[:TOKENS], x[TOKENS:], dy)
    assert_is_product(step.gradient(), *(v.astype(ml_dtypes.bfloat16).T for v in (dy, x)))
    pipeline.emit(graph, "cpu", "graph", precision="bf16")
    casts = [op.result for op in operations.nested_ops(graph.main()) if op.name == "oar.cast"]
    assert [tensors.describe_type(v.type) for v in casts].count((weight.shape, BF16)) == 1


def test_bf16_saves_narrow_activations():
    with ProgramBuilder() as builder:
        x = builder.input("x", [TOKENS, INPUTS], F32)
        hidden = ops.elementwise("sin", linear(builder, x, "first", normal(100, INPUTS)))
        program = finish_step(builder, linear(builder, hidden, "second", normal(OUTPUTS, 100)))
    pipeline.emit(program, "cpu", "kernels", precision="bf16")
    launches = [op for op in operations.nested_ops(program.main()) if op.name == "oar.launch"]
    stored = [tensors.describe_type(value.type) for op in launches for value in op.results]
    assert {kind for shape, kind in stored if shape == (TOKENS, 100)} == {BF16}


def test_a_slope_that_f16_cannot_hold_stays_wide(tmp_path):
    """That of `1 / (1 + exp(-h))` has `exp(-h)` as a factor, and `h` is -12 here."""
    first, second = np.full((8, INPUTS), -12 / INPUTS, F32), np.ones((OUTPUTS, 8), F32)
    with ProgramBuilder() as builder:
        hidden = Term(linear(builder, builder.input("x", [TOKENS, INPUTS], F32), "first", first))
        logistic = 1 / ((-hidden).apply("exp") + 1)
        program = finish_step(builder, linear(builder, logistic.value, "second", second))
    step = Step(program, "f16", tmp_path)
    step.run(np.ones((TOKENS, INPUTS), F32), np.full((TOKENS, OUTPUTS), 0.25, F32))
    # The slope is also the layer's output, which f16 has rounded.
    expected = TOKENS * OUTPUTS * 0.25 * float(np.float16(1 / (1 + np.exp(12))))
    np.testing.assert_allclose(step.gradient("first"), expected, rtol=2**-10)


def language_model(table, middle, builder):
    ids = builder.input("ids", [TOKENS], I64)
    tied = builder.weight("table.weight", table)
    hidden = linear(builder, take(tied, ids, 0), "middle", middle)
    return ops.matmul(hidden, ops.transpose(tied, [1, 0]))


def test_quantization_aware_training_sees_what_inference_will(tmp_path):
    table, middle = normal(OUTPUTS, INPUTS), normal(INPUTS, INPUTS)
    with ProgramBuilder() as builder:
        program = finish_step(builder, language_model(table, middle, builder))
    step = Step(program, "nvfp4-weights", tmp_path)
    assert step.summary["layers"] == [
        {"name": "table", "kind": "head", "recipe": "int8-weights"},
        {"name": "middle", "kind": "linear", "recipe": "nvfp4-weights"},
    ]
    ids, dy = np.arange(TOKENS) * 7 % 20, normal(TOKENS, OUTPUTS)
    loss = step.run(ids, dy)

    table, middle = rounded(table, "int8-weights"), rounded(middle, "nvfp4-weights")
    hidden = table[ids] @ middle.T
    products = hidden @ table.T * dy
    assert abs(loss - products.sum()) < 1e-5 * abs(products).sum()
    expected = {"table": dy.T @ hidden, "middle": (dy @ table).T @ table[ids]}
    np.add.at(expected["table"], ids, dy @ table @ middle)
    for name, gradient in expected.items():
        np.testing.assert_allclose(step.gradient(name), gradient, atol=1e-5 * abs(gradient).max())


def test_weights_trained_in_int8_give_the_same_loss_once_compiled_in_int8(tmp_path):
    step = Step(one_layer(normal(OUTPUTS, INPUTS), oarlock.optim.AdamW(lr=0.1)), "int8", tmp_path)
    x, dy = batch()
    losses = [step.run(x, dy) for _ in range(10)]
    trained = step.model.state_dict()["layer.weight"]
    oarlock.compile(lambda x: x @ trained.T, (x,), precision="int8").save(tmp_path / "model.oar")
    products, loss = oarlock.load(tmp_path / "model.oar")(x) * dy, step.run(x, dy)
    assert abs(loss - products.sum()) < 1e-6 * abs(products).sum()
    assert loss < losses[-1] < losses[0]


def test_overrides_and_frozen_layers_decide_which_states_there_are():
    with ProgramBuilder() as builder:
        x = builder.input("x", [TOKENS, INPUTS], F32)
        for name in ("first", "frozen", "kept", "blocks"):
            x = linear(builder, x, name, normal(INPUTS, INPUTS))
        program = finish_step(builder, x, oarlock.optim.SGD(frozen=["frozen"]))
    recipe = Recipe("fp8-delayed", {"kept": "wide", "blocks": "mxfp8"})
    pipeline.emit(program, "cpu", "graph", precision=recipe)
    body = list(operations.nested_ops(program.main()))
    states = {operations.attribute(op, "name") for op in body if op.name == "oar.state"}
    assert {name.removesuffix("_history") for name in states if name.endswith("_history")} == {
        *("first#input", "first#weight", "first#gradient", "frozen#input", "frozen#gradient")
    }
    # The first layer has no gradient for its input, and the frozen one none for its weight.
    names = [op.name for op in body]
    assert (names.count("oar.scaled_matmul"), names.count("oar.matmul")) == (2 + 2 + 3, 3)


def test_delayed_scaling_outside_a_training_step_says_what_it_does():
    weight = normal(OUTPUTS, INPUTS)
    artifact = oarlock.compile(lambda x: x @ weight.T, batch()[:1], precision="fp8-delayed")
    messages = [entry["message"] for entry in artifact.summary()["explanations"]]
    assert any("only a training step has a history" in message for message in messages)


def test_calibration_refuses_a_derivative():
    weight, x = normal(OUTPUTS, INPUTS), batch()[0]
    slope = oarlock.grad(lambda x: oarlock.tanh(x @ weight.T).sum())
    with pytest.raises(oarlock.Error, match="not in a derivative"):
        oarlock.compile(slope, (x,), precision="fp8", calibrate={"x": x})
