"""The errors that calibration reports, against NumPy's, and the layers that it keeps wide."""

import numpy as np
import pytest
import reference
import torch

import oarlock
from oarlock.calibration.patterns import patterns_for
from oarlock.calibration.search import fewest_wide

WIDTH = 40
X = np.random.default_rng(0).standard_normal((24, WIDTH), np.float32)
# Its outliers take up the range of the codes, and meet inputs that are zero.
SENSITIVE = "blocks.1"
NAMES = ["blocks.0", "blocks.1", "blocks.2"]


class Stack(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in NAMES)
        with torch.no_grad():
            self.blocks[0].weight[0] = 0
            self.blocks[1].weight[:, 0] = 8

    def forward(self, x):
        for block in self.blocks:
            x = torch.tanh(block(x))
        return x


MODEL = Stack().eval()
WEIGHTS = {name: MODEL.get_submodule(name).weight.detach().numpy() for name in NAMES}


def product(x, name, recipe):
    def rounded(values):
        return reference.dequantize(*reference.quantize(values, recipe), recipe=recipe)

    if recipe is None:
        return x @ WEIGHTS[name].T
    return (x if recipe.endswith("-weights") else rounded(x)) @ rounded(WEIGHTS[name]).T


def relative_rms(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def model_error(recipes):
    ours = wide = X
    for name in NAMES:
        ours, wide = (
            np.tanh(product(x, name, r)) for x, r in [(ours, recipes.get(name)), (wide, None)]
        )
    return relative_rms(ours, wide)


def calibrated(precision, data=None, **options):
    """The example has 8 rows, so that the data makes three calls."""
    data = {"x": X} if data is None else data
    example = (torch.from_numpy(X[:8]),)
    return oarlock.compile(MODEL, example, precision=precision, calibrate=data, **options)


def test_the_errors_are_those_of_the_reference():
    recipes = dict(zip(NAMES, ["int8", "int8", "nvfp4-weights"], strict=True))
    report = calibrated(oarlock.Recipe("int8", {"*.2": "nvfp4-weights"})).summary()["calibration"]
    assert (report["calls"], report["kept_wide"]) == (3, [])
    assert report["error"] == pytest.approx(model_error(recipes), rel=2e-3)
    x = X
    for layer, (name, recipe) in zip(report["layers"], recipes.items(), strict=True):
        expected = relative_rms(product(x, name, recipe), product(x, name, None))
        assert (layer["name"], layer["recipe"]) == (name, recipe)
        assert layer["error"] == pytest.approx(expected, rel=2e-3)
        x = np.tanh(product(x, name, None))


def test_a_maximum_error_keeps_the_sensitive_layer_wide(tmp_path):
    every = dict.fromkeys(NAMES, "int8-weights")
    rest = model_error(every | {SENSITIVE: None})
    assert model_error(every) > 4 * rest
    artifact = calibrated("int8-weights", max_error=2 * rest)
    summary = artifact.summary()
    report = summary["calibration"]
    assert (report["kept_wide"], report["overrides"]) == ([SENSITIVE], {SENSITIVE: "wide"})
    assert {x["name"]: x["recipe"] for x in summary["layers"]} == every | {SENSITIVE: "wide"}
    for layer in report["layers"]:
        alone = model_error({layer["name"]: "int8-weights"})
        assert layer["effect"] == pytest.approx(alone, rel=2e-3)

    artifact.save(tmp_path / "model.oar")
    model = oarlock.load(tmp_path / "model.oar")
    outputs = np.concatenate([model(rows) for rows in np.split(X, 3)])
    measured = relative_rms(outputs, MODEL(torch.from_numpy(X)).detach().numpy())
    assert measured == pytest.approx(rest, rel=2e-3)
    assert report["error"] == pytest.approx(measured, rel=2e-3)


def test_a_wide_precision_has_an_error_too_on_any_target():
    report = calibrated("bf16", target="cpu:x86-64-v3").summary()["calibration"]
    assert report["layers"] == [] and 2**-10 < report["error"] < 2**-6


def test_a_maximum_that_the_wide_precision_misses_is_refused():
    with pytest.raises(oarlock.Error, match=r"even with every layer wide the error is 0\.00"):
        calibrated(oarlock.Recipe("int8-weights", wide="bf16"), max_error=1e-4)


@pytest.mark.parametrize("correlation", [2, 1, 0.3], ids=str)
def test_the_search_finds_the_fewest_layers_in_few_trials(correlation):
    """Only in the first case do the squares add, as the search predicts."""
    effects, trials = 0.1 / np.arange(1, 201), []

    def error_with(count):
        trials.append(count)
        return np.sum(effects[count:] ** correlation) ** (1 / correlation)

    for fewest in (1, 7, 150, 200):
        limit, first = error_with(fewest) * (1 + 1e-9) + 1e-12, error_with(0)
        trials.clear()
        assert fewest_wide(effects, error_with, first, limit) == fewest
        assert len(trials) <= (2 if correlation == 2 else 16)


@pytest.mark.parametrize(
    ("chosen", "patterns"),
    [
        (["h.0.up", "h.1.down", "h.1.up"], ["h.*.up", "h.1.down"]),
        (["h"], ["h.weight"]),
        (["w[0]"], ["w[[]0]"]),
    ],
    ids=["every block", "a layer around others", "special characters"],
)
def test_few_patterns_match_just_the_chosen_layers(chosen, patterns):
    layers = ["h", "h.0.up", "h.0.down", "h.1.up", "h.1.down", "w[0]", "w0"]
    aliases = {name: {name, f"{name}.weight", name.partition(".")[0]} for name in layers}
    assert patterns_for(chosen, aliases) == patterns


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": {"y": X}}, "holds 'y', which the model does not take; its inputs are: x"),
        ({"data": {"x": X[:, :5]}}, r"'x' is \[8, 5\], but the model takes \[8, 40\]"),
        ({"data": {"x": X[:9]}}, r"'x' is \[9, 40\], but the model takes \[8, 40\]"),
        ({"data": {"x": X[0]}}, r"'x' is \[40\], but"),
        ({"data": {"x": X.astype(str)}}, "'x' is <U32, but the model takes float32"),
        ({"data": {"x": X * np.nan}}, "'x' holds NaN"),
        ({"data": {"x": X[:0]}}, r"is empty: 'x' is \[0, 40\]"),
        ({"data": {}}, "holds no arrays"),
        ({"data": [X]}, "calibrate must be a text file, a .npz file or a dict"),
        ({"data": "nowhere.txt"}, "cannot read nowhere.txt: No such file"),
        ({"data": __file__}, "no tokenizer .* .npz file of its inputs: x"),
        ({"max_error": 0}, "must be a positive number, not 0"),
        ({"max_error": float("nan")}, "must be a positive number, not nan"),
        ({"max_error": "1%"}, "must be a positive number, not '1%'"),
        ({"max_error": 0.1, "precision": "bf16"}, "needs one of these as the precision: fp8"),
        ({"weights": False}, "weights cannot be left out"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value[:30],
)
def test_bad_requests_are_refused(options, message):
    options = {"precision": "fp8", "data": {"x": X}} | options
    with pytest.raises(oarlock.Error, match=message):
        oarlock.compile(
            lambda x: x @ WEIGHTS[SENSITIVE], (X[:8],), calibrate=options.pop("data"), **options
        )
