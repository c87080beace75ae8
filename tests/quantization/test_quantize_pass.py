"""What the `quantize` pass chooses, shares and fuses, and what it refuses."""

import numpy as np
import pytest
import torch
from quantized_layers import rounded
from safetensors.torch import save_file

import oarlock
from oarlock.torch_import import import_module
from oarlock_compiler.driver import pipeline
from oarlock_compiler.features.recipes import SCHEMES

WIDTH = 160


class Block(torch.nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.norm = torch.nn.LayerNorm(width)
        self.query, self.key = (torch.nn.Linear(width, width) for _ in range(2))

    def forward(self, x):
        normal = self.norm(x)
        return self.query(normal) * self.key(normal) + normal


class Model(torch.nn.Module):
    def __init__(self, is_tied=True):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = torch.nn.Embedding(50, WIDTH)
        self.blocks = torch.nn.Sequential(Block(), Block())
        self.head = torch.nn.Linear(WIDTH, 50, bias=False)
        if is_tied:
            self.head.weight = self.embedding.weight

    def forward(self, ids):
        return self.head(self.blocks(self.embedding(ids)))


IDS = torch.tensor([[3, 49, 0], [7, 7, 20]])


def recipes_of(model, precision):
    layers = oarlock.compile(model, (IDS,), precision=precision).summary()["layers"]
    return {layer["name"]: layer["recipe"] for layer in layers}


def run(artifact, folder, *inputs, **options):
    artifact.save(folder / "model.oar")
    return oarlock.load(folder / "model.oar", **options)(*inputs)


@pytest.mark.parametrize(("recipe", "tables"), [("fp8", "wide"), ("nvfp4-weights", "int8-weights")])
def test_tables_have_a_recipe_of_their_own(recipe, tables):
    chosen = recipes_of(Model(is_tied=False), recipe)
    assert (chosen.pop("embedding"), chosen.pop("head")) == (tables, tables)
    assert list(chosen.values()) == [recipe] * 4


def test_the_last_override_that_matches_wins():
    overrides = {"blocks.1": "int8", "*.key": "wide", "head": "mxfp8"}
    assert list(recipes_of(Model(), oarlock.Recipe("fp8", overrides)).values()) == [
        *("mxfp8", "fp8", "wide", "int8", "wide")
    ]


@pytest.mark.parametrize("target", ["cpu", "simt"])
@pytest.mark.parametrize("recipe", ["fp8", "mxfp8", "int8"])
def test_a_norm_quantizes_once_for_all_who_read_it(recipe, target):
    block, x = Block(256), torch.randn(2, 5, 256)
    summary = oarlock.compile(block, (x,), precision=recipe, target=target).summary()
    # One for each weight, and one for their input.
    assert summary["ops"]["oar.quantize"] == 3
    assert summary["ops"]["oar.layer_norm"] == 1
    assert summary["launches"] == 3


def test_an_activation_function_is_not_computed_twice():
    layers = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 32))
    program = import_module(layers, (torch.ones(4, 32),), {}, None)
    text = pipeline.emit(program, "cpu", "kernels", precision="int8")
    assert text.count("math.erf") == 1


@pytest.mark.parametrize("recipe", ["fp8", "int8", "nvfp4", "int8-weights"])
def test_a_fused_block_equals_its_simulation(recipe, tmp_path):
    block, x = Block(), torch.randn(2, 5, WIDTH, generator=torch.Generator().manual_seed(1))
    block.forward = lambda x: (block.norm(x), block.query(block.norm(x)))
    normal, query = run(oarlock.compile(block, (x,), precision=recipe), tmp_path, x)
    np.testing.assert_allclose(normal, block.norm(x).detach(), atol=1e-5)
    rows = normal.reshape(-1, WIDTH)
    rows = rows if recipe.endswith("-weights") else rounded(rows, recipe)
    weight, bias = (p.detach().numpy() for p in block.query.parameters())
    expected = rows @ rounded(weight, "fp8-weights" if recipe == "fp8" else recipe).T + bias
    np.testing.assert_allclose(query.reshape(-1, WIDTH), expected, atol=1e-5)


@pytest.mark.parametrize("recipe", ["fp8-weights", "nvfp4", "int8"])
def test_binding_quantizes_as_compiling_does(recipe, tmp_path):
    model = Model(is_tied=False)
    save_file(model.state_dict(), checkpoint := tmp_path / "model.safetensors")
    expected = run(oarlock.compile(model, (IDS,), precision=recipe), tmp_path, IDS)
    empty = oarlock.compile(model, (IDS,), precision=recipe, weights=False)
    np.testing.assert_array_equal(run(empty, tmp_path, IDS, weights=checkpoint), expected)

    model.blocks[1].key.weight.data[-1, -1] = torch.inf
    save_file(model.state_dict(), checkpoint)
    with pytest.raises(oarlock.Error, match=r"not finite.*blocks\.1\.key\.weight"):
        run(empty, tmp_path, IDS, weights=checkpoint)


@pytest.mark.parametrize("recipe", ["fp8-tensor", "mxfp8", "int8-weights"])
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_a_weight_that_is_not_finite_is_named(recipe, bad):
    block = Block()
    block.key.weight.data[-1, -1] = bad
    with pytest.raises(oarlock.Error, match=r"NaN or infinite in the weight key\.weight"):
        oarlock.compile(block, (torch.ones(2, WIDTH),), precision=recipe)


@pytest.mark.parametrize(
    ("precision", "message"),
    [
        ("fp7", f"unknown precision 'fp7'; choose from .*{', '.join(SCHEMES)}"),
        (oarlock.Recipe("fp8", {"*.key": "fp7"}), r"unknown recipe for '\*\.key': 'fp7'"),
        (oarlock.Recipe("fp8", {"blocks.0.keys": "wide"}), r"matches no layer.* blocks\.0\.key"),
        (oarlock.Recipe("fp8", wide="int8"), "unknown wide precision 'int8'"),
        (oarlock.Recipe("fp8", ["head"]), "overrides must be a dict"),
    ],
    ids=["recipe", "override", "pattern", "wide", "list"],
)
def test_a_wrong_recipe_is_refused(precision, message):
    with pytest.raises(oarlock.Error, match=message):
        oarlock.compile(Model(), (IDS,), precision=precision)
