"""Reading and writing the Hub's layout for blockwise FP8."""

import contextlib
import io
import json
import re
import shutil

import numpy as np
import pytest
import reference
import safetensors.torch
import torch
import transformers
from comparison import TOLERANCE, largest_error
from compiled import loaded
from tiny_models import DECODER, VISION, Tiny, save_tiny, save_vocabulary

import oarlock
from oarlock.cli.main import main
from oarlock.importing.request import Examples, Trust
from oarlock.importing.sources import import_model

SIZES = [(1, 1, 1), (2, 11, 5)]
IDS = np.arange(3, 25).reshape(2, 11)
WHOLE_BLOCKS = {**DECODER, "num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 256}
LLAMA = Tiny("LlamaForCausalLM", WHOLE_BLOCKS)
PARTIAL_LLAMA = Tiny("LlamaForCausalLM", {**WHOLE_BLOCKS, "intermediate_size": 200})
MIXTRAL = Tiny("MixtralForCausalLM", {**WHOLE_BLOCKS, "num_local_experts": 3})
GPT2 = Tiny("GPT2LMHeadModel", {"vocab_size": 101, "n_embd": 128, "n_layer": 1, "n_head": 4})
# Its checkpoints have one tensor for the two halves of each feed-forward layer.
DINO = Tiny(
    "Dinov2Model",
    {**VISION, "num_hidden_layers": 1, "hidden_size": 96, "use_swiglu_ffn": True},
)
UP, WIDE = "model.layers.0.mlp.up_proj", "model.layers.0.self_attn.o_proj"
CODES, SCALES = f"{UP}.weight", f"{UP}.weight_scale_inv"
SETTINGS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def read(folder):
    files = map(safetensors.torch.load_file, folder.glob("*.safetensors"))
    return {name: tensor for tensors in files for name, tensor in tensors.items()}


def write(folder, config, tensors=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if tensors is not None:
        present = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        safetensors.torch.save_file(present, folder / "model.safetensors", {"format": "pt"})
    return folder


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def as_bytes(tensor):
    return tensor.view(torch.uint8).numpy()


def foreign_checkpoint(tiny, root, wide, is_narrow):
    """As other tools write one: no scale is a power of two, so new codes would differ.

    Returns its folder, and the model with the values that it stands for.
    """
    model_class = type(save_tiny(tiny, root / "wide"))
    stored, values = read(root / "wide"), read(root / "wide")
    for number, name in enumerate(filter(is_narrow, sorted(values))):
        codes, scales = reference.quantize(values[name].numpy(), "fp8-weights")
        scales = scales * np.linspace(0.6, 0.9, scales.size, dtype="f4").reshape(scales.shape)
        scales = torch.from_numpy(scales).to(torch.bfloat16 if number % 2 else torch.float32)
        stored[name] = torch.from_numpy(codes).view(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales
        widened = reference.dequantize(codes, scales.float().numpy(), recipe="fp8-weights")
        values[name] = torch.from_numpy(widened)
    config = config_of(root / "wide")
    model = model_class.from_pretrained(write(root / "wide", config, values)).eval()
    config["quantization_config"] = {**SETTINGS, "modules_to_not_convert": wide}
    return write(root / "fp8", config, stored), model


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    def is_narrow(name):
        return name.endswith("_proj.weight") and WIDE not in name

    root = tmp_path_factory.mktemp("foreign")
    return foreign_checkpoint(PARTIAL_LLAMA, root, ["lm_head", "o_proj"], is_narrow)


@pytest.fixture(scope="module")
def weightless(foreign, tmp_path_factory):
    """Only its weights are narrow, so that it can be compared closely."""
    folder = write(tmp_path_factory.mktemp("weightless"), config_of(foreign[0]))
    recipe = oarlock.Recipe("fp8-weights", {"lm_head": "wide", "*embed_tokens": "wide"})
    oarlock.compile(folder, weights=False, precision=recipe).save(folder / "model.oar")
    return folder / "model.oar"


def test_a_checkpoint_compiles_to_fp8_and_generates(foreign):
    folder, wide_model = foreign
    artifact = oarlock.compile(folder)
    recipes = {layer["name"]: layer["recipe"] for layer in artifact.summary()["layers"]}
    wide = {name for name, recipe in recipes.items() if recipe != "fp8"}
    assert (wide, len(recipes)) == ({"model.embed_tokens", WIDE, "lm_head"}, 9)

    def round_input(_, inputs):
        x = inputs[0].flatten(0, -2).numpy()
        x = reference.dequantize(*reference.quantize(x, "fp8"), recipe="fp8")
        return torch.from_numpy(x).view_as(inputs[0])

    model = loaded(artifact)
    with contextlib.ExitStack() as hooks:
        for name in recipes.keys() - wide:
            layer = wide_model.get_submodule(name)
            hooks.enter_context(layer.register_forward_pre_hook(round_input))
        error = largest_error(model, wide_model, SIZES)
    # A sum in another order may move an activation to the next code.
    assert error < 3e-3 < largest_error(model, wide_model, SIZES) / 4

    tokens = model.generate(IDS[:1], max_new_tokens=4)
    likeliest = model(tokens)["logits"].argmax(-1)
    np.testing.assert_array_equal(tokens[0, 11:], likeliest[0, 10:-1])


@pytest.mark.slow
def test_an_artifact_without_weights_binds_the_codes_as_they_are(foreign, weightless):
    assert (
        largest_error(oarlock.load(weightless, weights=foreign[0]), foreign[1], SIZES) < TOLERANCE
    )


def test_the_import_holds_no_wide_copy_of_the_codes(foreign, tmp_path):
    folder, config = foreign[0], config_of(foreign[0])
    # The tensors say which layers are wide, whatever the settings do.
    config["quantization_config"] = SETTINGS
    program = import_model(write(tmp_path, config), Examples(), Trust(), str(folder)).program
    stored = read(folder)
    assert {n for n in program.weights if "rotary" not in n} == stored.keys()
    for name, tensor in stored.items():
        expected = tensor if tensor.itemsize == 1 else tensor.float()
        assert program.weights[name].tobytes() == as_bytes(expected).tobytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tiny", "marker", "target"),
    [(MIXTRAL, ".experts.", "cpu"), (PARTIAL_LLAMA, "_proj.", "simt"), (DINO, ".weights_", "cpu")],
    ids=["merged experts", "simt", "split layer"],
)
def test_f32_dequantizes(tiny, marker, target, tmp_path):
    folder, wide_model = foreign_checkpoint(
        tiny, tmp_path, [], lambda name: marker in name and name.endswith("weight")
    )
    model = loaded(oarlock.compile(folder, precision="f32", target=target))
    assert largest_error(model, wide_model, SIZES) < TOLERANCE


def poisoned(tensor, value):
    wide = tensor.float().clone()
    wide[-1, -1] = value
    return wide.to(tensor.dtype)


DAMAGE = {
    "no scales": (SCALES, lambda _: None, f"1 missing: {SCALES}"),
    "misshapen scales": (SCALES, lambda x: x[:1].clone(), rf"{SCALES} is \[1, 1\], not \[2, 1\]"),
    "mistyped scales": (SCALES, lambda x: x.int(), f"{SCALES} is int32, not float32"),
    "wide codes": (CODES, lambda x: x.float(), f"{CODES} is float32, not float8_e4m3fn"),
    "nan code": (CODES, lambda x: poisoned(x, np.nan), f"NaN or inf.* {CODES}$"),
    "nan scale": (SCALES, lambda x: poisoned(x, np.nan), f"NaN or inf.* {SCALES}$"),
    "inf scale": (SCALES, lambda x: poisoned(x, np.inf), f"NaN or inf.* {SCALES}$"),
}


def damaged(source, damage, folder):
    name, change, message = DAMAGE[damage]
    stored = read(source)
    return write(folder, config_of(source), stored | {name: change(stored[name])}), message


@pytest.mark.parametrize("damage", DAMAGE)
def test_loading_names_a_damaged_tensor(foreign, weightless, damage, tmp_path):
    folder, message = damaged(foreign[0], damage, tmp_path)
    with pytest.raises(oarlock.Error, match=message):
        oarlock.load(weightless, weights=folder)


@pytest.mark.parametrize(
    "damage", [d if d == "no scales" else pytest.param(d, marks=pytest.mark.slow) for d in DAMAGE]
)
def test_compiling_names_a_damaged_tensor(foreign, damage, tmp_path):
    folder, message = damaged(foreign[0], damage, tmp_path)
    with pytest.raises(oarlock.Error, match=message) as refusal:
        oarlock.compile(folder)
    assert "oarlock-" not in str(refusal.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "awq"}, "quant_method 'awq', not 'fp8'"),
        ({"weight_block_size": [1, 32]}, r"weight_block_size \[1, 32\], not \[128, 128\]"),
        ({"weight_block_size": None}, "weight_block_size None"),
        ({"activation_scheme": "static"}, "activation_scheme 'static'"),
        ({"modules_to_not_convert": "lm_head"}, "modules_to_not_convert .* list of names"),
    ],
    ids=["method", "block", "no block", "static", "not a list"],
)
def test_other_kinds_of_quantization_are_refused(settings, message, tmp_path):
    write(tmp_path, {"model_type": "llama", "quantization_config": SETTINGS | settings})
    with pytest.raises(oarlock.Error, match=message):
        oarlock.compile(tmp_path, weights=False)


def convert(source, destination):
    """The exit status, and all that the command prints."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        status = main(["checkpoint", "convert", str(source), str(destination), "--precision=fp8"])
    return status, out.getvalue()


def save_source(tiny, folder):
    """In bf16 and in shards, with a tokenizer."""
    save_tiny(tiny, folder / "f32").bfloat16().save_pretrained(
        folder / "bf16", max_shard_size="90KB"
    )
    save_vocabulary(folder / "bf16")
    return folder / "bf16"


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    source = save_source(LLAMA, root)
    status, printed = convert(source, root / "fp8")
    assert status == 0 and printed.endswith("Left wide: model.embed_tokens, lm_head\n"), printed
    return source, root / "fp8"


def test_convert_writes_the_references_codes_and_carries_the_rest_over(converted):
    source, folder = converted
    assert {path.name for path in folder.iterdir()} == {path.name for path in source.iterdir()}
    assert (folder / "vocab.txt").read_text() == (source / "vocab.txt").read_text()
    config, stored = config_of(folder), read(folder)
    assert config.pop("quantization_config").items() >= SETTINGS.items()
    assert config == config_of(source)
    for name, tensor in read(source).items():
        expected = as_bytes(tensor)
        if name.endswith("_proj.weight"):
            expected, scales = reference.quantize(tensor.float().numpy(), "fp8-weights")
            np.testing.assert_array_equal(stored.pop(f"{name}_scale_inv"), scales, strict=True)
        np.testing.assert_array_equal(as_bytes(stored.pop(name)), expected, strict=True)
    assert not stored


def test_transformers_reads_what_convert_writes(converted):
    source, folder = converted
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for name, tensor in read(source).items():
        expected = tensor.float().numpy()
        if name.endswith("_proj.weight"):
            quantized = reference.quantize(expected, "fp8-weights")
            expected = reference.dequantize(*quantized, recipe="fp8-weights")
        np.testing.assert_array_equal(model.state_dict()[name], expected, strict=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("always")
@pytest.mark.parametrize(
    ("tiny", "printed"),
    [
        (LLAMA, "7 tensors in FP8"),
        (PARTIAL_LLAMA, "last blocks are partial"),
        (GPT2, "c_attn is no torch.nn.Linear"),
        (MIXTRAL, "mlp.experts"),
    ],
    ids=["whole blocks", "partial blocks", "transposed weights", "experts"],
)
def test_a_converted_folder_compiles_as_its_source(tiny, printed, tmp_path):
    source, folder = save_source(tiny, tmp_path), tmp_path / "fp8"
    status, text = convert(source, folder)
    assert status == 0 and printed in text
    direct = loaded(oarlock.compile(source, precision="fp8"))
    bound = loaded(oarlock.compile(folder, weights=False), weights=folder)
    for model in (bound, loaded(oarlock.compile(folder))):
        np.testing.assert_array_equal(model(IDS)["logits"], direct(IDS)["logits"])


def test_convert_leaves_nothing_behind_when_it_fails(converted, tmp_path):
    stored = read(converted[0])
    stored[CODES] = poisoned(stored[CODES], np.inf)
    source = write(tmp_path / "source", config_of(converted[0]), stored)
    message = f"error: the weight {CODES} holds NaN or infinity\n"
    assert convert(source, tmp_path / "fp8") == (1, message)
    assert list(tmp_path.iterdir()) == [source]


def test_convert_refuses_what_it_cannot_read_or_would_overwrite(converted, tmp_path):
    source, folder = converted
    bare = write(tmp_path / "bare", config_of(source))
    cut = shutil.copytree(source, tmp_path / "cut")
    next(cut.glob("*.safetensors")).write_bytes(b"\0" * 4)
    for origin, destination, message in [
        (source, source, "it exists"),
        (source, tmp_path / "no" / "fp8", "cannot write .*No such file"),
        (tmp_path / "none", tmp_path / "fp8", "no model folder at"),
        (folder, tmp_path / "fp8", "in FP8 already"),
        (bare, tmp_path / "fp8", "has no weights: .* is there.\n$"),
        (cut, tmp_path / "fp8", f"in {cut}: .*header"),
    ]:
        status, printed = convert(origin, destination)
        assert status == 1 and re.search(message, printed), printed
    assert set(tmp_path.iterdir()) == {bare, cut}
