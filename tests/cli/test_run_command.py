"""`oarlock run` and `bench`."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tiny_models import DECODER, SEQ2SEQ, SMALLEST_BERT, VISION, Tiny, save_tiny, save_vocabulary

import oarlock
from oarlock.api import Artifact
from oarlock_compiler.artifact import FORMAT_VERSION

TEXT = "An oar needs a lock"
IDS = torch.tensor([[2, 5, 6, 7, 8, 9, 3]])
LABELS = {"id2label": {0: "port", 1: "starboard", 2: "astern"}}
PROCESSOR = {"image_processor_type": "ViTImageProcessor", "size": 32}


def compile_alone(cli, tiny, **settings):
    """Leaves only model.oar, and returns the PyTorch model."""
    folder = Path("model")
    model = save_tiny(tiny, folder).requires_grad_(False)
    save_vocabulary(folder)
    for name, content in settings.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    cli.output("compile", folder, "-o", "model.oar")
    shutil.rmtree(folder)
    return model


def best(logits):
    share, index = logits.softmax(-1).max(-1)
    return f"{share:.1%}", int(index)


def word(index):
    Path("words").mkdir(exist_ok=True)
    save_vocabulary(Path("words"))
    return Path("words/vocab.txt").read_text().split()[index]


def save_image():
    pixels = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
    Image.fromarray(pixels).save("image.png")
    processor = transformers.ViTImageProcessorPil(size=32)
    return processor(Image.open("image.png"), return_tensors="pt")["pixel_values"]


def save_with(artifact, **changes):
    Artifact(dataclasses.replace(artifact._contents, **changes)).save("model.oar")


def test_inputs_and_outputs_are_npz_files(cli, bert):
    np.savez("in.npz", input_ids=IDS)
    shown = cli.output("run", bert, "--inputs", "in.npz", "--outputs", "out.npz", "--threads", 1)
    assert re.match(r"last_hidden_state +float32 +\[1, 7, 32\]", shown)
    np.testing.assert_equal(dict(np.load("out.npz")), oarlock.load(bert)(IDS))


def test_unnamed_and_narrow_arrays(cli):
    x = np.arange(4).astype(ml_dtypes.bfloat16)
    oarlock.compile(lambda x: (x + x, x * x), (x,)).save("model.oar")
    np.savez("in.npz", x=x)
    cli.output("run", "model.oar", "--inputs", "in.npz", "--outputs", "out.npz")
    outputs = {name: raw.view(x.dtype).tolist() for name, raw in np.load("out.npz").items()}
    assert outputs == {"output0": [0, 2, 4, 6], "output1": [0, 1, 4, 9]}
    assert "median" in cli.output("bench", "model.oar", "--runs", 1)


def test_texts_give_embeddings_that_padding_does_not_change(cli, bert):
    hidden = oarlock.load(bert)(IDS)["last_hidden_state"][0]
    alone = cli.output("run", bert, "--text", TEXT).splitlines()
    assert alone[0] == "Embedding of 32 values (mean of 7 tokens):"
    assert float(alone[1].split()[0]) == pytest.approx(hidden.mean(0)[0], rel=1e-3)
    batch = cli.output("run", bert, "--text", TEXT, "--text", f"{TEXT} {TEXT}", "--text", TEXT)
    assert batch.count(alone[1]) == 2
    assert batch.endswith("Cosine similarity to the first: 1.000\n")


def test_sentence_transformers_settings_choose_the_pooling(cli):
    settings = {
        "1_Pooling/config.json": {"pooling_mode_cls_token": True},
        "modules.json": [{"type": "sentence_transformers.models.Normalize"}],
    }
    model = compile_alone(cli, Tiny("BertModel", SMALLEST_BERT), **settings)
    first = model(IDS).last_hidden_state[0, 0]
    heading, values = cli.output("run", "model.oar", "--text", TEXT).splitlines()
    assert "first token, normalized" in heading
    assert float(values.split()[0]) == pytest.approx(float(first[0] / first.norm()), rel=1e-3)


def test_a_mask_is_filled(cli):
    model = compile_alone(cli, Tiny("BertForMaskedLM", SMALLEST_BERT))
    share, token = best(model(torch.tensor([[2, 5, 4, 3]])).logits[0, 2])
    lines = cli.output("run", "model.oar", "--text", "an [MASK]").splitlines()
    assert lines[1].split() == [share, word(token)]
    assert "put [MASK] in the text" in cli.output("run", "model.oar", "--text", TEXT)


def test_next_tokens_follow_the_last_token_before_the_padding(cli):
    model = compile_alone(cli, Tiny("LlamaForCausalLM", {**DECODER, "num_hidden_layers": 1}))
    share, token = best(model(IDS).logits[0, -1])
    lines = cli.output("run", "model.oar", "--text", TEXT, "--text", f"{TEXT} a").splitlines()
    assert lines[2].split() == [share, repr(word(token))]


@pytest.mark.slow
def test_a_decoder_starts_from_its_start_token(cli):
    model = compile_alone(cli, Tiny("BartForConditionalGeneration", SEQ2SEQ))
    share, token = best(model(IDS, decoder_input_ids=torch.tensor([[2]])).logits[0, 0])
    lines = cli.output("run", "model.oar", "--text", TEXT).splitlines()
    assert lines[1].split() == [share, repr(word(token))]


def test_each_token_gets_a_label(cli):
    model = compile_alone(cli, Tiny("BertForTokenClassification", SMALLEST_BERT | LABELS))
    share, label = best(model(IDS).logits[0, 2])
    lines = cli.output("run", "model.oar", "--text", TEXT).splitlines()
    assert lines[3].split() == ["oar", LABELS["id2label"][label], share]


def test_an_image_gets_labels(cli):
    tiny = Tiny("ViTForImageClassification", VISION | LABELS)
    model = compile_alone(cli, tiny, **{"preprocessor_config.json": PROCESSOR})
    share, label = best(model(save_image()).logits[0])
    lines = cli.output("run", "model.oar", "--image", "image.png").splitlines()
    assert lines[1].split() == [share, LABELS["id2label"][label]]

    Path("text.png").write_text(TEXT)
    for path in ("absent.png", "text.png"):
        assert f"cannot read the image {path}" in cli.refusal("run", "model.oar", "--image", path)
    assert "takes no --text" in cli.refusal("run", "model.oar", "--text", TEXT)


@pytest.mark.slow
def test_an_image_is_matched_with_texts(cli):
    tiny = Tiny("CLIPModel", {"text_config": SMALLEST_BERT, "vision_config": VISION})
    compile_alone(cli, tiny, **{"preprocessor_config.json": PROCESSOR})
    save_image()
    shown = cli.output("run", "model.oar", "--image", "image.png", "--text", "a", "--text", "a")
    assert shown.split() == ["Best", "matching", "texts:", "50.0%", "a", "50.0%", "a"]


def test_an_assets_name_cannot_leave_its_folder(cli, tmp_path):
    artifact = oarlock.compile(lambda pixel_values: -pixel_values, (np.zeros(1, np.float32),))
    assets = ["config.json", "preprocessor_config.json", f"{tmp_path}/escaped"]
    save_with(artifact, sections={f"assets/{name}": b"{}" for name in assets})
    save_image()
    assert "no file name" in cli.refusal("run", "model.oar", "--image", "image.png")
    assert not Path("escaped").exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"input_ids": IDS.float()}, "input_ids.*int64"),
        ({"input_ids": IDS[0]}, "input_ids.*rank"),
        ({"input_ids": IDS, "attention_mask": IDS[:, :3]}, "attention_mask.*3"),
        ({"attention_mask": IDS}, "input_ids.*missing"),
        ({"ids": IDS}, "no input 'ids'"),
        ({"input_ids": IDS * 100}, "out of range.*word_embeddings"),
        ({"input_ids": -IDS}, "out of range.*word_embeddings"),
        ({"input_ids": np.array([None])}, "not a .npz file of plain arrays"),
    ],
)
def test_a_wrong_input_is_named(cli, bert, arrays, message):
    np.savez("in.npz", **arrays)
    refusal = cli.refusal("run", bert, "--inputs", "in.npz", "--outputs", "out.npz")
    assert re.search(message, refusal)
    assert not Path("out.npz").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], r"needs input_ids \(int64 \[batch, sequence\]\)"),
        (["--text", "oar " * 80], "82.*72"),
        (["--text", "\udcff"], "not valid UTF-8"),
        (["--image", "image.png"], "takes no --image"),
        (["--inputs", "absent.npz"], "cannot read absent.npz"),
        (["--text", TEXT, "--outputs", "absent/out.npz"], "there is no folder"),
    ],
    ids=["nothing", "long", "undecodable", "image", "no-inputs", "no-folder"],
)
def test_a_call_that_cannot_be_made_is_refused(cli, bert, options, message):
    assert re.search(message, cli.refusal("run", bert, *options))


def from_the_future(data):
    version = data.index(b"OARLOCK\0") + 8
    return data[:version] + bytes([FORMAT_VERSION + 1]) + data[version + 1 :]


@pytest.mark.parametrize("command", ["run", "bench", "inspect"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1000], "truncated"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "damaged"),
        (from_the_future, "format.*[Uu]pgrade"),
        (lambda data: b"a letter, not a model\n" * 9, "not an Oarlock artifact"),
    ],
    ids=["truncated", "flipped", "newer", "foreign"],
)
def test_a_bad_artifact_is_refused(cli, bert, command, damage, message):
    Path("bad.oar").write_bytes(damage(bert.read_bytes()))
    assert re.search(message, cli.refusal(command, "bad.oar"))


def test_an_artifact_for_another_processor_is_inspected_but_not_run(cli):
    artifact = oarlock.compile(lambda x: -x, (np.zeros(1, np.float32),))
    plan = artifact._contents.plan
    other = "aarch64" if plan.architecture == "x86_64" else "x86_64"
    save_with(artifact, plan=dataclasses.replace(plan, architecture=other))
    assert other in cli.refusal("run", "model.oar")
    assert json.loads(cli.output("inspect", "model.oar", "--json")) == artifact.summary()


def test_bench_times_the_example_sizes(cli, bert):
    shown = cli.output("bench", bert, "--runs", 3)
    assert re.search(r"inputs +input_ids \[1, 72\]\nruns +3\nmedian +[\d.]+ [mu]?s\n", shown)
    assert "input_ids [1, 7]" in cli.output("bench", bert, "--runs", 1, "--text", TEXT)
