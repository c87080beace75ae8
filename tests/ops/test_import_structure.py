"""What the importer makes of inputs, outputs, weights, dimensions and locations."""

import dataclasses
import inspect
import io
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from backends import BACKENDS, assert_same, interpret
from harness import Function
from torch import nn
from torch.export import Dim, ExportedProgram

import oarlock
from oarlock.importing.tracing import trace
from oarlock.torch_import import import_exported, import_module
from oarlock.torch_import.lowerings import LOWERINGS
from oarlock.torch_import.lowerings.table import bind
from oarlock_dialects import operations
from oarlock_dialects.locations import Source
from oarlock_dialects.program import input_attributes, input_names, output_names
from oarlock_dialects.ranges import Dimension

X = torch.randn(3, 4)


def dimensions(program):
    return list(program.ranges().dimensions.values())


def with_axes(function, x, axes, **options):
    return import_module(Function(function), (x,), {}, ((axes,),), **options)


def saved_and_loaded(exported):
    buffer = io.BytesIO()
    torch.export.save(exported, buffer)
    return torch.export.load(io.BytesIO(buffer.getvalue()))


@dataclasses.dataclass
class Result:
    total: torch.Tensor
    parts: list


torch.export.register_dataclass(Result)


class Nested(nn.Module):
    def forward(self, X, pair, scale=2, unused=None, *, extras):
        parts = [pair[0] * scale, {"inner": extras["bias"]}]
        return Result(X + pair[1], parts), X.sum(), None


@pytest.mark.parametrize("backend", BACKENDS)
def test_nested_arguments_and_results_keep_their_names(backend):
    kwargs = {"extras": {"bias": X + 3}, "scale": 5, "pair": (X + 1, X + 2)}
    program = import_module(Nested(), (X,), kwargs, None)
    names = input_names(program.main())
    assert names == ["X", "pair.0", "pair.1", "extras.bias"]
    assert output_names(program.main()) == ["total", "parts.0", "parts.1.inner", "output3"]

    x = X.numpy()
    result = BACKENDS[backend](program)(x, (x * 2, x * 3), 5, extras={"bias": -x})
    expected = {"total": x * 4, "parts": [x * 10, {"inner": -x}]}
    assert_same(result, (expected, x.sum(), None))


def test_a_parameter_after_an_omitted_one_is_not_positional():
    class Model(nn.Module):
        def forward(self, first, second=None, third=None):
            return first + third

    program = import_module(Model(), (), {"third": X, "first": X}, None)
    parameters = json.loads(program.get("oar.signature"))["parameters"]
    assert [(p["name"], p["positional"]) for p in parameters] == [("first", True), ("third", False)]


def test_one_example_given_twice_makes_two_inputs():
    run = interpret(import_module(Function(torch.sub), (X, X), {}, None))
    assert_same(run(X.numpy() * 3, X.numpy()), X.numpy() * 2)


def test_defaults_mark_inputs_as_optional():
    program = import_module(Function(torch.mul), (X, X), {}, None, defaults={"xs_1": 1})
    assert [entry.get("oar.default") for entry in input_attributes(program.main())] == [None, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_are_views_with_one_name_and_only_if_used(dtype):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.unused = (nn.Linear(4, 4, bias=False) for _ in range(3))
            self.second.weight = self.first.weight
            self.register_buffer("offset", torch.randn(4), persistent=False)

        def forward(self, x):
            return self.second(self.first(x)) + self.offset

    model = Model().to(dtype)
    weights = import_module(model, (X.to(dtype),), {}, None).weights
    assert list(weights) == ["first.weight", "offset"]
    assert weights["first.weight"].ctypes.data == model.first.weight.data_ptr()
    assert weights["first.weight"].dtype.name == str(dtype).removeprefix("torch.")


@pytest.mark.parametrize(
    ("declared", "size", "expected"),
    [
        (Dim("rows", min=1, max=9), 1, Dimension("rows", 1, 9, 1)),
        (Dim("rows", min=2), 3, Dimension("rows", 1, 2**31 - 1, 3)),
        (Dim("rows", min=3, max=9), 3, Dimension("rows", 3, 9, 3)),
        (2 * Dim("half", min=1, max=9) + 1, 3, Dimension("half", 1, 9, 1)),
        (oarlock.Dim("half", max=9) * 2, 6, Dimension("half", 1, 9, 3)),
        (Dim.DYNAMIC, 1, Dimension("xs_0_axis0", 1, 2**31 - 1, 1)),
        (Dim.AUTO, 1, Dimension("xs_0_axis0", 1, 2**31 - 1, 1)),
    ],
)
def test_dimensions_keep_their_names_ranges_and_examples(declared, size, expected):
    assert dimensions(with_axes(torch.sin, torch.randn(size, 4), {0: declared})) == [expected]


def test_an_automatic_axis_stays_one_where_the_model_needs_that():
    program = import_module(nn.Conv1d(1, 2, 1), (torch.randn(1, 1, 5),), {}, ([Dim.AUTO] * 3,))
    assert [(d.name, d.example) for d in dimensions(program)] == [
        ("input_axis0", 1),
        ("input_axis2", 5),
    ]


def test_examples_override_by_name():
    program = with_axes(torch.sin, X, {0: Dim("rows", min=1, max=9)}, examples={"rows": 8})
    assert dimensions(program) == [Dimension("rows", 1, 9, 8)]


@pytest.mark.parametrize(
    ("function", "minimum"), [(lambda x: x[-1], 1), (lambda x: x[1], 2), (lambda x: x[:2] + 1, 2)]
)
def test_a_range_leaves_out_small_sizes_at_which_the_graph_fails(function, minimum):
    assert dimensions(with_axes(function, X, {0: Dim("rows")}))[0].minimum == minimum


@pytest.mark.parametrize("decomposed", [False, True])
def test_a_saved_program_imports(decomposed):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            layers = nn.Conv1d(4, 4, 2), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.LayerNorm(5)
            self.layers = nn.Sequential(*layers)

        def forward(self, x):
            y = self.layers(x)[:, None]
            return F.scaled_dot_product_attention(y, y, y).mean(0) * x.shape[0]

    model, shapes = Model().eval(), ({0: Dim("batch", min=1, max=9)},)
    exported = torch.export.export(model, (torch.randn(3, 4, 6),), dynamic_shapes=shapes)
    program = import_exported(
        saved_and_loaded(exported.run_decompositions() if decomposed else exported)
    )
    assert dimensions(program) == [Dimension("x_axis0", 1, 9, 3)]
    x = torch.randn(1, 4, 6)
    assert_same(interpret(program)(x.numpy()), model(x).detach().numpy())


def test_ops_carry_their_layer_and_the_innermost_user_line():
    def helper(x):
        return F.softsign(x)

    line = helper.__code__.co_firstlineno + 1
    model = nn.Sequential(nn.Identity(), nn.Sequential(Function(helper)))
    program = import_module(model, (X,), {}, None)
    *body, _ = operations.nested_ops(program.main())
    names = ("aten.abs", "aten.add", "aten.div")
    assert {Source.of(op.location) for op in body} == {
        Source("1.0", n, __file__, line) for n in names
    }


def test_writes_to_fresh_values_need_no_second_trace(monkeypatch):
    def model(x):
        values, positions = (x * 2).relu_().topk(2)
        values /= values.sum(-1, keepdim=True)
        with torch.no_grad():
            return torch.logaddexp(values, values), positions

    monkeypatch.delattr(ExportedProgram, "run_decompositions")
    program = import_module(Function(model), (X.abs(),), {}, None)
    expected = tuple(result.numpy() for result in model(X.abs()))
    assert_same(interpret(program)(np.abs(X.numpy())), expected)


def test_every_lowering_takes_the_arguments_of_its_schema():
    # These register ops that have lowerings.
    import transformers.integrations.moe  # noqa: F401

    import oarlock.torch_import.torch_ops  # noqa: F401

    for name, lowering in LOWERINGS.items():
        namespace, packet, overload = name.split(".")
        positional, keywords = bind(
            getattr(getattr(getattr(torch.ops, namespace), packet), overload), (), {}
        )
        inspect.signature(lowering).bind(*positional, **keywords)


def test_the_tracer_takes_the_dimensions_of_pytorch():
    shapes = [[2 * Dim("half", min=1, max=9) + 1, Dim.DYNAMIC], [Dim.STATIC, None]]
    program = trace(lambda x, y: (x, y), [X.numpy(), X.numpy()], {}, shapes)
    assert dimensions(program) == [
        Dimension("half", 1, 9, 1),
        Dimension("x_axis1", 1, 2**31 - 1, 4),
    ]
