"""`oarlock.compile` on each kind of model, and the artifact that it returns."""

import contextlib
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from compiled import loaded

import oarlock
from oarlock.files.safetensors_file import read_safetensors
from oarlock_dialects.errors import CompileError


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(10, 8)
        self.linear = torch.nn.Linear(8, 3)

    def forward(self, ids):
        return self.linear(self.table(ids))


class Trap:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


IDS = torch.tensor([3, 9, 0])
DYNAMIC = [{0: torch.export.Dim("n", max=8)}]


@pytest.fixture
def module():
    return Lookup().eval()


@pytest.fixture
def archive(module, tmp_path):
    path = tmp_path / "model.pt2"
    torch.export.save(torch.export.export(module, (IDS,), dynamic_shapes=DYNAMIC), path)
    return path


def assert_computes(model, module):
    for ids in (IDS, IDS[:1]):
        np.testing.assert_allclose(model(ids), module(ids).detach(), atol=1e-6)


def rewrite_archive(path, change):
    with zipfile.ZipFile(path) as source:
        members = {name: change(name, source.read(name)) for name in source.namelist()}
    with zipfile.ZipFile(path, "w") as destination:
        for name, data in members.items():
            destination.writestr(name, data)


def test_a_module(module):
    artifact = oarlock.compile(module, (IDS,), dynamic_shapes=DYNAMIC)
    assert_computes(loaded(artifact), module)
    (described,) = artifact.summary()["inputs"]
    assert (described["name"], described["dtype"], described["shape"]) == ("ids", "int64", ["n"])


def test_an_exported_program(module):
    exported = torch.export.export(module, (IDS,), dynamic_shapes=DYNAMIC)
    assert_computes(loaded(oarlock.compile(exported)), module)
    with pytest.raises(oarlock.Error, match="already fixed"):
        oarlock.compile(exported, (IDS,))


def test_a_pt2_file(module, archive):
    assert_computes(loaded(oarlock.compile(archive)), module)


def test_a_function_needs_no_torch(tmp_path):
    script = """
        import sys
        sys.modules["torch"] = None
        import numpy as np, oarlock

        x = np.arange(6, dtype=np.float32)
        oarlock.compile(lambda x: x * 2 + 1, (x,)).save("model.oar")
        assert (oarlock.load("model.oar")(x) == x * 2 + 1).all()
        try:
            oarlock.compile("some/model")
        except oarlock.Error as error:
            print(error)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    message = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "not installed: torch" in message
    assert "[torch]" in message


def test_loading_imports_no_compiler():
    script = "import oarlock, sys; oarlock.load; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"mlir", "torch", "oarlock_compiler"} & set(modules)


def test_every_public_name_resolves():
    assert all(getattr(oarlock, name) is not None for name in oarlock.__all__)
    assert not hasattr(oarlock, "no_such_name")


def test_an_artifact_keeps_the_weights_that_it_was_compiled_with(module):
    expected = module(IDS).detach().numpy()
    artifact = oarlock.compile(module, (IDS,))
    for parameter in module.parameters():
        parameter.data.zero_()
    np.testing.assert_allclose(loaded(artifact)(IDS), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (42, {}, "cannot compile 42: a model is a torch.nn.Module"),
        (Lookup, {}, "cannot compile <class"),
        ("", {}, "names no model"),
        ("./absent", {}, "no model at ./absent"),
        (Path("absent"), {}, "no model at absent"),
        ("absent.pt2", {}, "cannot read absent.pt2: No such file"),
        ("absent.mlir", {}, "cannot read absent.mlir: No such file"),
        (__file__, {}, "cannot compile the file"),
        (Lookup(), {"args": IDS}, r"write \(x,\)"),
        (Lookup(), {"kwargs": [IDS]}, "kwargs must be a dict"),
        (Lookup(), {"args": (IDS,), "target": "abacus"}, "abacus"),
        (Lookup(), {"args": (IDS,), "target": None}, "target must be a string"),
        (Lookup(), {}, "ids"),
    ],
    ids=lambda value: "" if value == __file__ else None,
)
def test_bad_arguments_are_refused(model, options, message):
    with pytest.raises(oarlock.Error, match=message):
        oarlock.compile(model, **options)


def test_saving_to_a_bad_path_is_refused(module, tmp_path):
    artifact = oarlock.compile(module, (IDS,))
    for path in (tmp_path, tmp_path / "absent" / "model.oar", None, "a\0b"):
        with pytest.raises(oarlock.Error, match=r"cannot write|saved to a path"):
            artifact.save(path)
    assert not list(tmp_path.iterdir())


def test_a_damaged_pt2_file_is_refused(archive):
    archive.write_bytes(archive.read_bytes()[:1000])
    with pytest.raises(oarlock.Error, match=r"model\.pt2 is not an archive"):
        oarlock.compile(archive)


@pytest.mark.parametrize("place", ["sample_inputs/model.pt", "weights/weight_0"])
def test_a_pickle_in_a_pt2_file_runs_only_when_allowed(archive, place, tmp_path):
    sprung = tmp_path / "sprung"
    torch.save((Trap(sprung),), tmp_path / "trap.pt")

    def plant(name, data):
        if name.endswith("weights_config.json") and place.startswith("weights"):
            return data.replace(b'"use_pickle": false', b'"use_pickle": true', 1)
        return (tmp_path / "trap.pt").read_bytes() if name.endswith(place) else data

    rewrite_archive(archive, plant)
    with pytest.raises(oarlock.Error, match=r"(?s)holds pickled objects.*allow_pickle=True"):
        oarlock.compile(archive)
    assert not sprung.exists()
    # PyTorch does without sample inputs that it cannot use, but not without a weight.
    with contextlib.suppress(oarlock.Error):
        oarlock.compile(archive, allow_pickle=True)
    assert sprung.exists()


@pytest.mark.parametrize("name", ["bool", "uint8", "int64", "bfloat16", "float8_e4m3fn", "float64"])
def test_safetensors_of_every_kind_are_read(name, tmp_path):
    values = np.arange(6).reshape(2, 3)
    tensor = torch.from_numpy(values).to(getattr(torch, name))
    path = tmp_path / "weights.safetensors"
    safetensors.torch.save_file({"w": tensor, "one": tensor[0, 1].clone()}, path, {"a": "b"})
    expected = values.astype(getattr(ml_dtypes, name, name))
    weights = read_safetensors(path)
    np.testing.assert_array_equal(weights["w"], expected, strict=True)
    assert weights["one"].shape == ()

    for length in (0, 20, -1):
        (tmp_path / "cut").write_bytes(path.read_bytes()[:length])
        with pytest.raises(CompileError, match="not a valid safetensors file"):
            read_safetensors(tmp_path / "cut")
