"""Mixtures of experts, by each way in which a model can arrive."""

import numpy as np
import pytest
import torch
from comparison import SIZES, TOLERANCE, check_model
from compiled import loaded
from tiny_models import DECODER, Tiny, save_tiny

import oarlock

ONE_LAYER = {**DECODER, "num_hidden_layers": 1}
MIXTRAL = Tiny("MixtralForCausalLM", {**ONE_LAYER, "num_local_experts": 4})
EXPERTS = {**ONE_LAYER, "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
# Mixtral's folder is among the tiny models.
FAMILIES = [
    # It adds an expert that every token takes.
    Tiny("Qwen2MoeForCausalLM", {**EXPERTS, "shared_expert_intermediate_size": 40}),
    Tiny("Qwen3MoeForCausalLM", EXPERTS),
    Tiny("OlmoeForCausalLM", EXPERTS),
]
TOKENS = torch.from_numpy(np.random.default_rng(0).integers(0, 101, (2, 9)))


def assert_same_logits(actual, expected):
    expected = expected.detach().numpy()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE * np.abs(expected).max())


@pytest.mark.all_models
@pytest.mark.parametrize("tiny", FAMILIES, ids=lambda tiny: tiny.architecture)
def test_a_folder_runs_and_generates(tiny, tmp_path):
    save_tiny(tiny, tmp_path)
    check_model(tmp_path, SIZES, None, tmp_path)


def test_a_recipe_says_that_experts_stay_wide():
    stack, examples = np.ones((3, 8, 8), np.float32), (np.ones((2, 1, 8), np.float32), np.arange(2))
    summary = oarlock.compile(
        lambda x, chosen: x @ oarlock.asarray(stack)[chosen], examples, precision="int8-weights"
    ).summary()
    assert summary["ops"]["oar.routed_matmul"] == 1
    remarks = [remark["message"] for remark in summary["remarks"]]
    assert remarks == ["stays wide: no recipe covers a stack of experts"]


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


@pytest.mark.parametrize(
    ("implementation", "is_exported"),
    [
        (None, False),
        pytest.param(None, True, marks=pytest.mark.all_models),
        pytest.param("eager", False, marks=pytest.mark.all_models),
    ],
    ids=["default", "exported by the user", "eager"],
)
def test_a_users_module(implementation, is_exported, tmp_path):
    module = Logits(save_tiny(MIXTRAL, tmp_path))
    if implementation:
        module.model.set_experts_implementation(implementation)
    before = module.model.config._experts_implementation
    assert before != "batched_mm"
    shapes = [{1: torch.export.Dim("length", max=64)}]
    if is_exported:
        exported = torch.export.export(module, (TOKENS,), dynamic_shapes=shapes)
        assert "grouped_mm" in str(exported.graph)
        artifact = oarlock.compile(exported)
    else:
        artifact = oarlock.compile(module, (TOKENS,), dynamic_shapes=shapes)
    assert artifact.summary()["ops"]["oar.routed_matmul"] == 2
    assert module.model.config._experts_implementation == before
    model = loaded(artifact)
    for tokens in (TOKENS, TOKENS[:, :2].contiguous()):
        assert_same_logits(model(tokens.numpy()), module(tokens))


def test_a_function_that_gathers_matrices_keeps_its_rules_for_indices():
    random = np.random.default_rng(0)
    stack, x = (random.standard_normal(s, np.float32) for s in ((5, 8, 12), (3, 1, 1, 8)))
    chosen = np.array([[0, 4], [-1, 2], [2, -5]])
    artifact = oarlock.compile(lambda x, chosen: x @ oarlock.asarray(stack)[chosen], (x, chosen))
    assert artifact.summary()["ops"]["oar.routed_matmul"] == 1
    model = loaded(artifact)
    np.testing.assert_allclose(model(x, chosen), x @ stack[chosen], atol=1e-5)
    with pytest.raises(oarlock.Error, match="index 5 is out of range"):
        model(x, chosen + 1)
