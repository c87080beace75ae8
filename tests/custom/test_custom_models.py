import numpy as np
import pytest
import torch
import transformers
from compiled import assert_close
from custom_declarations import SGEMM
from mpi_jobs import shared_job, use_model
from tiny_models import DECODER, Tiny, save_tiny

import oarlock

PROMPT = np.array([[1, 17, 40, 5, 99], [1, 3, 3, 64, 8]])


@pytest.mark.slow
@pytest.mark.parametrize("sharding", [None, "tensor", "auto"])
def test_a_language_model_binds_a_checkpoint_and_generates_with_openblas(sharding, tmp_path):
    folder, path = tmp_path / "llama", tmp_path / "llama.oar"
    save_tiny(Tiny("LlamaForCausalLM", DECODER), folder)
    mesh = sharding and {"tp": 2}
    artifact = oarlock.compile(folder, weights=False, mesh=mesh, sharding=sharding, kernels=[SGEMM])
    artifact.save(path)
    summary = artifact.summary()
    assert summary["ops"]["oar.custom"] >= 2 * 7 + 1
    if sharding == "tensor":
        assert [entry["kind"] for entry in summary["collectives"]].count("all_reduce") >= 2 * 2

    def use(method, **kwargs):
        arguments = (path, method, (), {"input_ids": PROMPT, **kwargs})
        if mesh:
            return shared_job(2).call(use_model, *arguments, weights=folder)[0]
        return use_model(*arguments, weights=folder)

    reference, prompt = transformers.LlamaForCausalLM.from_pretrained(folder), torch.tensor(PROMPT)
    assert_close(use("__call__")["logits"], reference(prompt).logits.detach().numpy())
    expected = reference.generate(prompt, max_new_tokens=6, do_sample=False)
    assert use("generate", max_new_tokens=6).tolist() == expected.tolist()
