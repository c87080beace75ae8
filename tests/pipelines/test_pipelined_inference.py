"""Pipelined calls on real ranks, against PyTorch, and what `compile` and `inspect` say of them."""

import dataclasses
import re

import numpy as np
import pytest
import safetensors.torch
import torch
from mpi_jobs import shared_job, use_model
from staged_models import Normalized, save
from tiny_models import DECODER, SEQ2SEQ, Tiny, save_tiny
from torch import nn

import oarlock
from oarlock.cli.main import main
from oarlock.optim import SGD
from oarlock_compiler.artifact.writer import write_artifact

slow = pytest.mark.slow
X = torch.randn(7, 64, generator=torch.Generator().manual_seed(0))
LAYER_BYTES = 4 * 64 * 65


class Tower(nn.Module):
    """Its first output comes from its first stage."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(6))

    def forward(self, x):
        results = [x := layer(x).tanh() for layer in self.layers]
        return results[0], x, x.mean(0)


@pytest.fixture(scope="module")
def exported():
    return torch.export.export(Tower(), (X,), dynamic_shapes=({0: torch.export.Dim("n", max=99)},))


@pytest.fixture(scope="module")
def artifact(exported):
    return oarlock.compile(exported, mesh={"pp": 2}, micro_batches=3)


@pytest.fixture(scope="module")
def tower(artifact, tmp_path_factory):
    path = tmp_path_factory.mktemp("tower") / "tower.oar"
    artifact.save(path)
    return path


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=0, atol=1e-4)


def test_every_rank_returns_pytorchs_outputs(tower):
    for rows in (7, 6, 2):
        assert_close(shared_job(2).run(tower, X[:rows].numpy()), Tower()(X[:rows]))


def test_each_stage_binds_its_own_weights(tower, tmp_path):
    other, file = Tower(seed=1), tmp_path / "other.safetensors"
    safetensors.torch.save_file(other.state_dict(), file)
    for outputs in shared_job(2).call(use_model, tower, "__call__", [X.numpy()], {}, weights=file):
        assert_close(outputs, other(X))


@pytest.mark.parametrize("layer", [0, 5])
def test_a_rank_reads_only_its_own_weights(tower, tmp_path, layer):
    data, bias = bytearray(tower.read_bytes()), Tower().layers[layer].bias.detach().numpy()
    data[data.index(bias.tobytes())] ^= 1
    (tmp_path / "damaged.oar").write_bytes(data)
    for error in shared_job(2).attempt(use_model, tmp_path / "damaged.oar", "__call__", [], {}):
        assert f"rank {layer // 3}: the artifact is damaged: the weight layers.{layer}" in str(
            error
        )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([2, 0, 2, 0, 1], "a newer kind of pipeline"),
        ([1, 1, 2, 0, 1], "its pipeline names no mesh axis"),
        ([1, 0, 2, 0, 0], "does not give each position an entry point"),
        ([1, 0, 2, 0, 1, 0], "bytes follow its pipeline"),
    ],
)
def test_a_bad_section_is_refused(artifact, tmp_path, capsys, words, message):
    contents, path = artifact._contents, tmp_path / "bad.oar"
    sections = {**contents.sections, "pipeline": np.array(words, "<i8").tobytes()}
    write_artifact(dataclasses.replace(contents, sections=sections), path)
    assert main(["inspect", str(path)]) == 1
    assert message in capsys.readouterr().err


def test_the_stages_are_balanced_and_their_messages_listed(exported):
    summary = oarlock.compile(exported, mesh={"pp": 3}, micro_batches=2).summary()
    assert summary["pipeline"]["stage_starts"] == ["layers.2", "layers.4"]
    assert summary["weight_bytes"] == 2 * LAYER_BYTES
    assert summary["ops"]["oar.matmul"] == 6
    assert list(summary["dimensions"]) == ["n"]
    listed = [(c["position"], c["kind"], c["axes"], c["bytes"]) for c in summary["collectives"]]
    ends = [(0, "send"), (1, "recv"), (1, "send"), (2, "recv")]
    assert sorted(listed) == [(*end, ["pp"], 4 * 64 * 4) for end in ends for _ in range(2)]


def test_inspect_draws_the_schedule(tower, capsys):
    assert main(["inspect", str(tower)]) == 0
    text = capsys.readouterr().out
    assert re.search(r"1f1b on pp, 3 micro-batches, \d+% idle", text)
    assert re.search(r"pp=0 +#?0+1+2+[.#]+ +peak \d.*\n +pp=1 +[.#]+0+1+2+[.#]* +peak \d", text)
    assert "cut before layers.3" in text
    assert main(["inspect", str(tower), "--layer", "layers.5"]) == 0
    assert "computes aten.linear" in capsys.readouterr().out


@slow
def test_the_command_line_profiles_a_pipeline(exported, tmp_path, capfd):
    torch.export.save(exported, model := tmp_path / "tower.pt2")
    flags = ["--mesh=pp=2", "--chunks=2", "--stage-starts=layers.1,layers.2,layers.5"]
    assert main(["compile", str(model), "-o", str(tmp_path / "tower.oar"), *flags]) == 0
    assert "cut before layers.1, layers.2, layers.5" in capfd.readouterr().out
    assert main(["bench", str(tmp_path / "tower.oar"), "--profile", "--runs=2"]) == 0
    printed = capfd.readouterr()
    assert "recv" in printed.out and "could not be measured" not in printed.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": "gpipe"}, "needs a mesh axis of its own"),
        ({"mesh": {"tp": 2}, "micro_batches": 2}, "needs a mesh axis of its own"),
        ({"mesh": {"a": 2, "b": 2}, "sharding": "pipeline,pipeline"}, "is for one mesh axis"),
        ({"mesh": {"pp": 2}, "sharding": "pipeline+data"}, "which can have no other"),
        ({"mesh": {"a": 2}, "sharding": {"a": "pipeline", "x": ("a", None)}}, "can split no"),
        ({"mesh": {"pp": 13}}, "has 13 stages, but only 12 of the model's"),
        ({"mesh": {"pp": 2}, "schedule": "2f2b"}, "unknown schedule '2f2b'; choose from gpipe"),
        ({"mesh": {"pp": 2}, "micro_batches": 0}, "micro_batches must be an integer from 1"),
        ({"mesh": {"pp": 2}, "schedule": "gpipe", "chunks": 2}, "has 1 chunk on each rank"),
        ({"mesh": {"pp": 2}, "stage_starts": "layers.1"}, "must be a list of module names"),
        ({"mesh": {"pp": 3}, "stage_starts": ["layers.1"]}, "must name 2 modules, not 1"),
        ({"mesh": {"pp": 2}, "stage_starts": ["layer.1"]}, "the nearest names are layers.1"),
        ({"mesh": {"pp": 3}, "stage_starts": ["layers.4", "layers.2"]}, "stage 1 would be empty"),
    ],
)
def test_bad_settings_are_refused(exported, options, message):
    with pytest.raises(oarlock.Error, match=message):
        oarlock.compile(exported, **options)


@pytest.mark.parametrize(
    ("count", "message"),
    [
        (2, r"batch_norm.* in 1 .* combines all of the examples.* micro_batches=1"),
        (8, "a batch of 7 cannot be cut into 8"),
    ],
)
def test_a_batch_that_cannot_be_cut_is_refused(count, message):
    with pytest.raises(oarlock.Error, match=message):
        oarlock.compile(Normalized(), (X,), mesh={"pp": 2}, optimizer=SGD(), micro_batches=count)


@slow
@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ({"pp": 2}, {"micro_batches": 2}),
        ({"pp": 2}, {"schedule": "interleaved"}),
        # The last stage has no cache.
        ({"pp": 2}, {"stage_starts": ["lm_head"]}),
        ({"dp": 2, "tp": 2, "pp": 2}, {"sharding": "data,tensor+vocabulary", "micro_batches": 2}),
    ],
)
def test_a_language_model_runs_and_generates(tmp_path, mesh, options):
    model = save_tiny(Tiny("LlamaForCausalLM", DECODER | {"tie_word_embeddings": True}), tmp_path)
    save(path := tmp_path / "model.oar", tmp_path, mesh=mesh, **options)
    job = shared_job(int(np.prod(list(mesh.values()))))
    ids = torch.randint(3, 101, (5, 9), generator=torch.Generator().manual_seed(0))
    assert_close([job.run(path, input_ids=ids.numpy())["logits"]], [model(ids).logits])
    expected = model.generate(ids, max_new_tokens=8, do_sample=False)
    np.testing.assert_array_equal(job.generate(path, ids.numpy(), max_new_tokens=8), expected)


@slow
def test_an_encoders_result_reaches_every_stage_of_its_decoder(tmp_path):
    config = SEQ2SEQ | {"decoder_layers": 2, "max_position_embeddings": 72}
    model = save_tiny(Tiny("BartForConditionalGeneration", config), tmp_path)
    save(path := tmp_path / "model.oar", tmp_path, mesh={"pp": 4}, micro_batches=2)
    ids = torch.randint(3, 101, (3, 9), generator=torch.Generator().manual_seed(0))
    outputs = shared_job(4).run(path, input_ids=ids.numpy(), decoder_input_ids=ids[:, :4].numpy())
    assert_close([outputs["logits"]], [model(ids, decoder_input_ids=ids[:, :4]).logits])
