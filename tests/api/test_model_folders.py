"""Loading transformers models: what is read, what is refused, and which inputs they get."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from comparison import TOLERANCE, largest_error, load_reference
from tiny_models import ENCODER, SMALLEST_BERT, VISION, Tiny, save_tiny

import oarlock
from oarlock.importing.request import Examples, Trust
from oarlock.importing.sources import import_model
from oarlock_dialects import operations, tensors
from oarlock_dialects.program import input_names, output_names

BERT = Tiny("BertModel", SMALLEST_BERT)
OWN_CODE = """
import pathlib
import transformers

pathlib.Path({marker!r}).touch()


class OwnModel(transformers.BertModel):
    pass
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    save_tiny(BERT, folder)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "bert")


def imported(folder, trust=None, **kwargs):
    """Stops before the compiler, which these tests are not about."""
    return import_model(folder, Examples(kwargs=kwargs), trust or Trust()).program


def input_shapes(program):
    main = program.main()
    names = input_names(main)
    shapes = (tensors.shape(argument) for argument in operations.body(main).arguments)
    return {name: list(map(str, shape)) for name, shape in zip(names, shapes, strict=True)}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def drop_weights(folder, prefix):
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    kept = {name: data for name, data in weights.items() if not name.startswith(prefix)}
    safetensors.torch.save_file(kept, folder / "model.safetensors")


def test_a_sharded_bf16_checkpoint_computes_in_f32(tmp_path):
    save_tiny(BERT, tmp_path / "f32").bfloat16().save_pretrained(tmp_path, max_shard_size="8KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    oarlock.compile(str(tmp_path)).save(tmp_path / "model.oar")
    model = oarlock.load(tmp_path / "model.oar")
    assert largest_error(model, load_reference(tmp_path)) <= TOLERANCE

    ids = np.ones((1024, 72), np.int64)
    assert model(ids)["last_hidden_state"].shape == (1024, 72, 32)
    with pytest.raises(oarlock.Error, match=r"input_ids.*73"):
        model(np.ones((1, 73), np.int64))


def test_weights_keep_their_names(folder):
    names = {name for name in imported(folder).weights if "pooler" in name}
    assert names == {"pooler.dense.weight", "pooler.dense.bias"}


def test_a_byte_order_mark_is_accepted(folder):
    path = folder / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig")
    assert output_names(imported(folder).main()) == ["last_hidden_state", "pooler_output"]


def test_a_config_that_names_no_class_gives_the_base_model(folder):
    edit_config(folder, architectures=None, return_dict=False)
    assert output_names(imported(folder).main()) == ["last_hidden_state", "pooler_output"]


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "not valid JSON"), ("[]", "must hold a JSON object"), ("{}", "has no model None")],
)
def test_an_unreadable_config_is_refused(folder, text, message):
    (folder / "config.json").write_text(text)
    with pytest.raises(oarlock.Error, match=message):
        oarlock.compile(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["Rowboat"]}, "has no model 'Rowboat'"),
        ({"architectures": ["pipeline"]}, "has no model 'pipeline'"),
        ({"architectures": "BertModel"}, "must be a list"),
        ({"hidden_size": "wide"}, "cannot load .*hidden_size"),
        ({"vocab_size": 50}, r"word_embeddings.weight has the shape \[101, 32\], not \[50, 32\]"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized"),
        ({"num_hidden_layers": 2}, "lacks weights that the model uses: encoder.layer.1"),
        ({"architectures": ["BertForSequenceClassification"]}, "lacks .*classifier.bias"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(oarlock.Error, match=message) as refusal:
        oarlock.compile(folder)
    assert len(str(refusal.value).splitlines()) <= 2


@pytest.mark.parametrize(
    ("file", "message"),
    [("config.json", "has no config.json"), ("model.safetensors", "no weights")],
)
def test_a_missing_file_is_named(folder, file, message):
    (folder / file).unlink()
    with pytest.raises(oarlock.Error, match=message):
        oarlock.compile(folder)


def test_truncated_weights_are_refused(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(oarlock.Error, match=f"cannot load {folder}"):
        oarlock.compile(folder)


def test_a_pooler_that_was_never_saved_is_no_output(folder):
    drop_weights(folder, "pooler.")
    assert output_names(imported(folder).main()) == ["last_hidden_state"]


def test_a_weight_that_only_training_uses_may_be_missing(tmp_path):
    save_tiny(Tiny("Dinov2Model", VISION), tmp_path)
    drop_weights(tmp_path, "embeddings.mask_token")
    assert "last_hidden_state" in output_names(imported(tmp_path).main())


def test_pickled_weights_are_read_only_when_allowed(folder):
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    torch.save(weights, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(oarlock.Error, match=r"(?s)only pickled weights.*--allow-pickle"):
        oarlock.compile(folder)
    read = imported(folder, Trust(pickles=True)).weights["pooler.dense.bias"]
    np.testing.assert_array_equal(read, weights["pooler.dense.bias"])


@pytest.mark.parametrize("shard", ["pytorch_model.bin", "../other.safetensors", "gone.safetensors"])
def test_an_index_may_name_only_the_folders_safetensors(folder, shard):
    (folder / "model.safetensors").rename(folder.parent / "other.safetensors")
    torch.save({}, folder / "pytorch_model.bin")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": shard}}))
    with pytest.raises(oarlock.Error, match=f"names '{shard}'"):
        oarlock.compile(folder)


def test_a_models_own_code_runs_only_when_trusted(folder, tmp_path, monkeypatch):
    modules = tmp_path / "modules"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(modules))
    monkeypatch.syspath_prepend(modules)
    marker = tmp_path / "ran"
    (folder / "own.py").write_text(OWN_CODE.format(marker=str(marker)))
    edit_config(folder, architectures=["OwnModel"], auto_map={"AutoModel": "own.OwnModel"})
    with pytest.raises(oarlock.Error, match=r"(?s)code of its own.*--trust-remote-code"):
        oarlock.compile(folder)
    assert not marker.exists()
    imported(folder, Trust(remote_code=True))
    assert marker.exists()


def test_a_config_cannot_choose_a_kernel_repository(folder, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    edit_config(folder, attn_implementation="someone/kernels")
    assert "oar.attention" in imported(folder).text()


def test_a_broken_tokenizer_is_left_out_with_a_warning(folder):
    (folder / "tokenizer.json").write_text("{")
    with pytest.warns(UserWarning, match="no tokenizer"):
        source = import_model(folder, Examples(), Trust())
    assert list(source.assets) == ["config.json"]


@pytest.mark.slow
def test_token_types_are_an_input_only_where_the_model_has_a_table_of_them(folder, tmp_path):
    assert list(input_shapes(imported(folder))) == ["input_ids", "attention_mask", "token_type_ids"]
    config = {"vocab_size": 101, "n_embd": 32, "n_layer": 1, "n_head": 4}
    save_tiny(Tiny("GPT2LMHeadModel", config), tmp_path)
    assert "token_type_ids" not in input_shapes(imported(tmp_path))


@pytest.mark.parametrize(("architecture", "longest"), [("BertModel", 72), ("RobertaModel", 70)])
def test_the_sequence_reaches_the_models_last_position(architecture, longest, tmp_path):
    save_tiny(Tiny(architecture, {**ENCODER, "num_hidden_layers": 1}), tmp_path)
    dimensions = imported(tmp_path).ranges().dimensions
    sequence, batch = dimensions["sequence"], dimensions["batch"]
    assert (sequence.minimum, sequence.maximum, sequence.example) == (1, longest, longest)
    assert (batch.minimum, batch.example) == (1, 1)


@pytest.mark.slow
def test_the_image_size_is_the_examples_or_else_the_processors(tmp_path):
    save_tiny(Tiny("ResNetModel", {"hidden_sizes": [8], "depths": [1]}), tmp_path)
    processor = {"size": {"shortest_edge": 64}, "do_center_crop": True, "crop_size": 48}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    assert input_shapes(imported(tmp_path)) == {"pixel_values": ["batch", "3", "48", "48"]}
    program = imported(tmp_path, pixel_values=np.zeros((1, 3, 20, 30), np.float32))
    assert input_shapes(program) == {"pixel_values": ["batch", "3", "20", "30"]}


def test_unusual_inputs_need_dynamic_shapes(folder):
    kwargs = {"inputs_embeds": torch.zeros(1, 5, 32)}
    with pytest.raises(oarlock.Error, match="inputs_embeds is none of the model's usual inputs"):
        oarlock.compile(folder, kwargs=kwargs)
    program = import_model(folder, Examples((), kwargs, {}), Trust()).program
    assert input_shapes(program) == {"inputs_embeds": ["1", "5", "32"]}
