"""What the importer refuses, and how it says so."""

import pytest
import torch
from harness import Function
from torch import nn
from torch.export import Dim

from oarlock.torch_import import import_exported, import_module
from oarlock_dialects.errors import CompileError

X = torch.rand(4, 4)


def refusal(model, *inputs, axes=None, **options):
    module = model if isinstance(model, nn.Module) else Function(model)
    with pytest.raises(CompileError) as caught:
        import_module(module, inputs or (X,), {}, axes and ((axes,),), **options)
    return str(caught.value)


def test_all_unsupported_ops_are_reported_at_once(capfd):
    def exotic(x):
        y = torch.special.airy_ai(x)
        rows = y.nonzero()
        return torch.linalg.inv(y) + rows.float().i0().sum()

    first = exotic.__code__.co_firstlineno + 1
    model = nn.Sequential(*(Function(exotic) for _ in range(3)))
    lines = refusal(model).splitlines()
    assert lines[0] == "4 operations of the model cannot be compiled:"
    place = "in 0 and 2 more layers (test_import_refusals.py:"
    assert lines[1] == f"  aten.special_airy_ai {place}{first}): is not supported"
    assert lines[2].startswith(f"  aten.nonzero {place}{first + 1}): gives a size that depends")
    assert lines[3] == f"  aten.linalg_inv {place}{first + 2}): is not supported"
    assert lines[4] == f"  aten.i0 {place}{first + 2}): is not supported"
    assert capfd.readouterr() == ("", "")


def test_an_unsupported_op_whose_result_is_unused_is_no_obstacle():
    program = import_module(Function(lambda x: (torch.rand(2), x + 1)[1]), (X,), {}, None)
    assert "oar.add" in program.text()


def _branch_on_data(x):
    return x if x.sum() > 0 else -x


def _assign_by_mask(x):
    return x.index_put((x > 0,), x[0])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Dropout(0.5), "call model.eval() first"),
        (lambda x: x + torch.randn_like(x), "draws random numbers"),
        (lambda x: x[x > 0.5], "a size that depends on the data"),
        (lambda x: x[: x.argmax().item()], "a size that depends on the data"),
        (_assign_by_mask, "number of elements that a mask selects"),
        (lambda x: torch.fft.rfft(x).acos(), "is not supported for complex numbers"),
        (lambda x: x.t().as_strided((2,), (1,)), "only on a contiguous tensor"),
        (lambda x: x @ x[:3], "PyTorch cannot export the model at test_import_refusals.py:"),
        (lambda x: torch.linalg.lstsq(x, x)[0], "its control flow or a size depends on the data"),
        (_branch_on_data, "its control flow or a size depends on the data"),
    ],
)
def test_refusals_are_short_and_name_the_cause(model, message, capfd):
    text = refusal(model)
    assert message in text
    assert len(text) < 400
    assert capfd.readouterr() == ("", "")


def test_a_dimension_that_the_model_fixes_is_named():
    assert "You marked rows as dynamic" in refusal(lambda x: x + X, axes={0: Dim("rows")})


def test_a_branch_on_a_size_is_not_silently_kept():
    text = refusal(lambda x: x + 1 if x.shape[0] % 3 == 1 else x, axes={0: Dim.AUTO})
    assert "traced assuming" in text
    assert "when xs_0_axis0 = 2" in text


@pytest.mark.parametrize("limit", [8, 9])
def test_a_deferred_assertion_is_refused_only_if_it_can_fail(limit):
    def model(x):
        torch._check(x.shape[0] * x.shape[1] <= 64)
        return x + 1

    shapes = (({0: Dim("rows", max=8), 1: Dim("columns", max=limit)},),)
    exported = torch.export.export(
        Function(model),
        (X,),
        dynamic_shapes=shapes,
        prefer_deferred_runtime_asserts_over_guards=True,
    )
    if limit == 8:
        assert len(import_exported(exported).ranges().dimensions) == 2
    else:
        with pytest.raises(CompileError, match="columns = 9 and rows = 8"):
            import_exported(exported)


def test_bad_options_are_named():
    rows = {0: Dim("rows", min=3, max=9)}
    assert "no input 'mask'" in refusal(torch.sin, defaults={"mask": 1})
    assert "rows = 10 is outside its range" in refusal(torch.sin, axes=rows, examples={"rows": 10})
    assert "size 2, which no rows from 3 to 9 gives" in refusal(torch.sin, X[:2], axes=rows)


def test_bad_inputs_and_weights_are_named():
    unusual = X.to(torch.float8_e4m3fnuz)
    assert "do not suit the model" in refusal(nn.Linear(4, 4), X, X)
    assert "input 'xs_0': the dtype torch.float8_e4m3fnuz" in refusal(torch.clone, unusual)
    lookup = nn.Embedding.from_pretrained(unusual)
    assert "cannot read 'weight'" in refusal(lookup, X.long())
