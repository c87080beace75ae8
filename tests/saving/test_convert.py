"""`oarlock checkpoint convert`, on weights and on training checkpoints."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from oarlock.cli.main import main
from oarlock_runtime._checkpoint import Box, Checkpoint
from oarlock_runtime._checkpoint_series import add_checkpoint
from oarlock_runtime._safetensors import Entry

HEADS, KV_HEADS, SIZE, WIDTH = 6, 2, 4, 5
GENERATOR = np.random.default_rng(0)
WEIGHTS = {
    f"h.{layer}.{part}": GENERATOR.normal(size=(heads * SIZE, WIDTH)).astype(np.float32)
    for layer in range(2)
    for part, heads in zip("qkv", (HEADS, KV_HEADS, KV_HEADS), strict=True)
} | {"count": np.array(7)}
MOMENTS = {f"{name}#exp_avg": -data for name, data in WEIGHTS.items() if data.ndim}
STATE = WEIGHTS | MOMENTS | {"#step": np.array(9)}


@pytest.fixture
def convert(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    Path("model/config.json").write_text('{"dtype": "float32", "layers": 2}')
    safetensors.numpy.save_file(WEIGHTS, "model/model.safetensors")
    entries = [Entry(name, data.dtype, data.shape) for name, data in STATE.items()]
    boxes = [(entry, Box.whole(entry.shape)) for entry in entries]
    add_checkpoint(Path("run"), entries, [boxes], lambda name, _: STATE[name], 9)

    def run(*words, status=0):
        try:
            assert main(["checkpoint", "convert", *words]) == status
        except SystemExit as exit:
            assert exit.code == status
        return capfd.readouterr().err

    return run


def state_in(folder):
    (path,) = Path(folder).iterdir()
    with Checkpoint(path) as checkpoint:
        assert checkpoint.position == 9
        return {name: checkpoint.read(name) for name in checkpoint.tensors}


def test_both_layouts_of_fused_attention(convert):
    q, k, v = (WEIGHTS[f"h.1.{part}"] for part in "qkv")
    convert("model", "plain.safetensors", "--transpose=h.*", "--fuse=*.q,*.k,*.v=*.qkv:axis=-1")
    plain = safetensors.numpy.load_file("plain.safetensors")
    np.testing.assert_array_equal(plain["h.1.qkv"], np.hstack([q.T, k.T, v.T]))

    words = ["--split=*.qkv=*.q,*.k,*.v:axis=1:sizes=3,1,1", "--transpose=h.*"]
    convert("plain.safetensors", "grouped", *words, "--fuse=*.q,*.k,*.v=*.qkv:groups=2")
    grouped = safetensors.numpy.load_file("grouped/model.safetensors")
    expected = np.vstack([q[:12], k[:4], v[:4], q[12:], k[4:], v[4:]])
    np.testing.assert_array_equal(grouped["h.1.qkv"], expected)

    convert("grouped", "back.safetensors", "--split=*.qkv=*.q,*.k,*.v:sizes=3,1,1:groups=2")
    np.testing.assert_equal(safetensors.numpy.load_file("back.safetensors"), WEIGHTS)


def test_renaming_dropping_and_casting_a_model_folder(convert):
    convert("model", "new", "--rename=h.*.*=layers.*.attention.*", "--drop=*.v", "--cast=bf16")
    expected = {
        f"layers.{layer}.attention.{part}": torch.tensor(WEIGHTS[f"h.{layer}.{part}"]).bfloat16()
        for layer in range(2)
        for part in "qk"
    }
    written = safetensors.torch.load_file("new/model.safetensors")
    torch.testing.assert_close(written, expected | {"count": torch.tensor(7)}, rtol=0, atol=0)
    assert json.loads(Path("new/config.json").read_text()) == {"dtype": "bfloat16", "layers": 2}


def test_the_optimizers_state_follows_its_parameter(convert):
    convert("run", "new", "--fuse=*.k,*.v=*.kv", "--rename=h.*=g.*", "--drop=*.q", "--drop=#step")
    fused = {f"g.{n}.kv": np.vstack([WEIGHTS[f"h.{n}.k"], WEIGHTS[f"h.{n}.v"]]) for n in range(2)}
    moments = {f"{name}#exp_avg": -data for name, data in fused.items()}
    np.testing.assert_equal(state_in("new"), fused | moments | {"count": 7})
    convert("run", "weights.safetensors")
    np.testing.assert_equal(safetensors.numpy.load_file("weights.safetensors"), WEIGHTS)


def test_resharding(convert):
    convert("run", "three", "--shards=3", "--cut=*.k=1")
    (last,) = Path("three").glob("*/shard-00002.safetensors")
    pieces = safetensors.numpy.load_file(last)
    np.testing.assert_array_equal(pieces["h.0.q@16,0"], WEIGHTS["h.0.q"][16:])
    np.testing.assert_array_equal(pieces["h.0.k#exp_avg@0,4"], -WEIGHTS["h.0.k"][:, 4:])
    convert("three", "two", "--shards=2", "--transpose=*.q", "--transpose=*.q")
    convert("two", "one")
    for folder in ("three", "two", "one"):
        np.testing.assert_equal(state_in(folder), STATE)


def test_refusals_write_nothing(convert):
    safetensors.numpy.save_file({"large": np.float32([1, 1e6])}, "large.safetensors")
    before = sorted(Path().rglob("*"))
    for words, status, message in [
        ("model new --drop=h.0.qq", 1, "matches no tensor; the nearest names are h.0.q"),
        ("model new --drop=*", 1, "no tensor is left"),
        ("model new --rename=*.q=*.k", 1, "'h.0.k' is taken"),
        ("model new --rename=*.q=q", 1, "as many *s"),
        ("model new --transpose=count", 1, "cannot be transposed"),
        ("model new --split=*.k=*.a,*.b,*.c", 1, "does not divide"),
        ("model new --split=*.k=*.a,*.b:axis=2", 1, "no axis 2"),
        ("model new --fuse=*.q,*.k=*.qk:axis=1", 1, "cannot follow h.0.q"),
        ("model new --fuse=*.q,*.x=*.qx", 1, "no h.0.x to fuse"),
        ("model new --fuse=*.q,*.k=*.qk:groups=3", 1, "does not divide into 3 groups"),
        ("model new --fuse=*.q,*.k=*.qk:groups=0", 2, "is not like axis=1"),
        ("model new --cast=int8", 2, "is none of"),
        ("model new --shards=2", 1, "holds no training checkpoint"),
        ("model run", 1, "it exists"),
        ("./none new", 1, "no model folder"),
        ("run new --shards=2 --cut=*.q=2", 1, "no axis 2"),
        ("large.safetensors new --cast=f16", 1, "too large for float16"),
    ]:
        assert message in convert(*words.split(), status=status)
    assert sorted(Path().rglob("*")) == before


@pytest.mark.slow
@pytest.mark.parametrize("source", ["large", "large.safetensors"])
def test_memory_holds_only_a_few_tensors(convert, source):
    tensor = np.ones((2048, 1024), np.float32)
    entries = [
        Entry(f"h.{n}.{part}", tensor.dtype, tensor.shape) for n in range(20) for part in "qk"
    ]
    boxes = [(entry, Box.whole(entry.shape)) for entry in entries]
    add_checkpoint(Path("large"), entries, [boxes], lambda *_: tensor, 9)
    convert("large", "large.safetensors")

    def peak(source, destination):
        words = [source, destination, "--fuse=*.q,*.k=*.qk", "--transpose=h.*", "--cast=bf16"]
        script = f"from oarlock.cli.main import main; main(['checkpoint', 'convert', *{words}])"
        script += "; print(open('/proc/self/status').read())"
        printed = subprocess.check_output([sys.executable, "-c", script], text=True)
        assert "Wrote" in printed
        return 1024 * int(printed.partition("VmHWM:")[2].split()[0])

    growth = peak(source, "new") - peak("model", "small")
    print(f"{growth / tensor.nbytes:.1f} tensors")
    assert growth < 8 * tensor.nbytes
