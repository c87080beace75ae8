"""Which files are read, and what is said of those that are damaged or do not fit."""

import json
import os
import struct

import pytest
import torch
from checkpoints import X, assert_matches, compiled, perceptron, save_raw, save_state

import oarlock

ENTRY = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    path = tmp_path_factory.mktemp("perceptron") / "model.oar"
    return compiled(path, perceptron(0), (X,), weights=False)


def refusal(artifact, weights):
    with pytest.raises(oarlock.Error) as caught:
        oarlock.load(artifact, weights=weights)
    return str(caught.value)


def save_shards(module, folder):
    shards = {name: f"part{name[0]}.safetensors" for name in module.state_dict()}
    for shard in set(shards.values()):
        state = {name: t for name, t in module.state_dict().items() if shards[name] == shard}
        save_state(state, folder / shard)
    return shards


def test_a_folder_gives_its_model_or_else_its_index_or_else_all_of_its_files(artifact, tmp_path):
    assert "has no .safetensors file" in refusal(artifact, tmp_path)
    shards = save_shards(perceptron(1), tmp_path)
    assert_matches(oarlock.load(artifact, weights=tmp_path), perceptron(1))
    save_state(perceptron(2), tmp_path / "consolidated.safetensors")
    assert "holds two tensors named 0.bias" in refusal(artifact, tmp_path)
    index = {"metadata": {"size": 1.5e3, "notes": [None, True]}, "weight_map": shards}
    (tmp_path / INDEX).write_text(json.dumps(index, indent=2), "utf-8-sig", newline="\r\n")
    assert_matches(oarlock.load(artifact, weights=tmp_path), perceptron(1))
    save_state(perceptron(3), tmp_path / "model.safetensors")
    assert_matches(oarlock.load(artifact, weights=tmp_path), perceptron(3))


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ({"weight_map": {"w": "../outside.safetensors"}}, "not a .safetensors file of its folder"),
        ({"weight_map": {"w": "pytorch_model.bin"}}, "not a .safetensors file of its folder"),
        ({"weight_map": {"w": "gone.safetensors"}}, "gone.safetensors: No such file"),
        ({"weight_map": {"w": 1}}, "not JSON with a weight_map"),
        ({"weight_map": []}, "not JSON with a weight_map"),
        ({}, "not JSON with a weight_map"),
    ],
)
def test_a_bad_index_is_refused(artifact, tmp_path, index, message):
    save_state(perceptron(1), tmp_path / "outside.safetensors")
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / INDEX).write_text(json.dumps(index))
    assert message in refusal(artifact, tmp_path / "model")


def test_odd_offsets_escaped_names_and_unknown_extras_bind(artifact, tmp_path):
    header = {"unused": {"dtype": "F4", "shape": [6], "data_offsets": [0, 3], "more": {}}}
    data = b"odd"
    for name, tensor in perceptron(1).state_dict().items():
        span = [len(data), len(data) + tensor.nbytes]
        header[name] = {"data_offsets": span, "shape": list(tensor.shape), "dtype": "F32"}
        data += tensor.numpy().tobytes()
    text = json.dumps(header | {"__metadata__": {"note": '"\n😀'}}).replace("bias", r"bi\u0061s")
    path = save_raw(tmp_path / "w.safetensors", text.encode(), data)
    assert_matches(oarlock.load(artifact, weights=path), perceptron(1))


def test_every_mismatch_is_reported_at_once(artifact, tmp_path):
    state = {
        "0.weight": torch.ones(8, 20),
        "0.bias": torch.ones(20, dtype=torch.int32),
        "2.weight": torch.ones(5, 20, dtype=torch.float64),
    }
    lines = refusal(artifact, save_state(state, tmp_path / "w.safetensors")).splitlines()
    assert lines[0].endswith("w.safetensors do not fit the model:")
    assert lines[1:] == [
        "  1 missing: 2.bias",
        "  1 of the wrong shape: 0.weight is [8, 20], not [20, 8]",
        "  2 of the wrong dtype: 0.bias is int32, not float32; 2.weight is float64, not float32",
    ]
    lines = refusal(artifact, save_raw(tmp_path / "w.safetensors", {})).splitlines()
    assert lines[1:] == ["  4 missing: 0.bias; 2.bias; 0.weight; ..."]


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (b"", "not a JSON object"),
        (b"[]", "not a JSON object"),
        (b"{} x", "not a JSON object"),
        (b"{}\0", "not a JSON object"),
        (b'{"w', "not a JSON object"),
        (b'{"w\\u12', "not a JSON object"),
        (b'{"__metadata__":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "not a JSON object"),
        ({"w": 1}, "w lacks a valid dtype"),
        ({"w\x1b[2J": {}}, "w?[2J lacks a valid dtype"),
        ({"w": ENTRY | {"shape": [-2]}}, "w lacks a valid"),
        ({"w": ENTRY | {"shape": [2.0]}}, "w lacks a valid"),
        ({"w": ENTRY | {"shape": [2**64 + 2]}}, "w lacks a valid"),
        ({"w": ENTRY | {"shape": [1] * 17}}, "w has too many axes"),
        ({"w": ENTRY | {"shape": [2**62 + 2]}}, "does not fit its shape"),
        ({"w": ENTRY | {"shape": [3]}}, "does not fit its shape"),
        ({"w": ENTRY | {"data_offsets": [8, 0]}}, "w lacks a valid"),
        ({"w": ENTRY | {"data_offsets": [0, 8, 8]}}, "w lacks a valid"),
        ({"w": ENTRY | {"data_offsets": [9, 17]}}, "may be truncated"),
        ({"w": ENTRY | {"data_offsets": [2**63 - 9, 2**63 - 1]}}, "may be truncated"),
        ({"v": ENTRY, "w": ENTRY | {"data_offsets": [4, 12]}}, "w overlaps another"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_a_damaged_header_is_refused(artifact, tmp_path, header, message):
    assert message in refusal(artifact, save_raw(tmp_path / "w.safetensors", header, bytes(16)))


@pytest.mark.parametrize("start", [b"", b"1234", struct.pack("<Q", 2**64 - 1), b"version https://"])
def test_a_file_of_another_kind_is_refused(artifact, tmp_path, start):
    (tmp_path / "w").write_bytes(start)
    assert "w is not a valid safetensors file" in refusal(artifact, tmp_path / "w")


def test_what_is_no_file_is_refused(artifact, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refusal(artifact, tmp_path / "pipe")
    assert "No such file" in refusal(artifact, tmp_path / "gone")
    assert "weights must be a string or a path" in refusal(artifact, False)
    assert "Give a safetensors file or folder" in refusal(artifact, None)
