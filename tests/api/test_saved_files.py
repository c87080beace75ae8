"""Text gives the same result however it was saved."""

import json

import pytest
from tiny_models import WORDS, save_vocabulary

from oarlock.calibration.data import read_data
from oarlock.cli.arguments import parse_arguments
from oarlock.hub.checkpoint import open_checkpoint
from oarlock.hub.companions import collect_assets
from oarlock.importing.request import Trust
from oarlock_dialects.errors import CompileError

CONFIG = {"model_type": "bert", "id2label": {"0": "café"}}
WAYS = [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "mon modèle (copie 2)").mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=1, ensure_ascii=False), "utf-8")
    save_vocabulary(folder)
    return folder


def assets_of(folder):
    with open_checkpoint(str(folder), Trust(), with_weights=False) as checkpoint:
        return collect_assets(checkpoint)


@pytest.mark.parametrize(("encoding", "newline"), WAYS)
@pytest.mark.parametrize("form", ["vocab.txt", "tokenizer.json"])
def test_a_model_folder(folder, form, encoding, newline):
    if form == "tokenizer.json":
        (folder / form).write_bytes(assets_of(folder)[form])
        (folder / "vocab.txt").unlink()
    for path in folder.iterdir():
        path.write_text(path.read_text("utf-8"), encoding, newline=newline)
    assets = assets_of(folder)
    assert json.loads(assets["config.json"]) == CONFIG
    assert list(json.loads(assets["tokenizer.json"])["model"]["vocab"])[: len(WORDS)] == WORDS


@pytest.mark.parametrize("name", ["config.json", "vocab.txt"])
def test_a_legacy_encoding_is_named_with_its_line(folder, name):
    (folder / name).write_text('{\n"é": 1}', "cp1252")
    with pytest.raises(CompileError, match=f"{name}:2: this is not UTF-8 text; save the file as"):
        assets_of(folder)


@pytest.mark.parametrize(("encoding", "newline"), WAYS)
def test_a_long_text_is_cut_at_the_same_place(tmp_path, encoding, newline):
    text = "Åre 🛶\n" * 100_000
    (tmp_path / "a.txt").write_text(text, encoding, newline=newline)
    assert read_data(tmp_path / "a.txt") == text[: 64 * 2048]


def test_a_prompt_from_a_file_of_windows():
    saved = "\ufeffan oar\r\nneeds a lock\r"
    options = parse_arguments(["generate", "model.oar", "--prompt", saved, "--system", saved])
    (text,) = parse_arguments(["run", "model.oar", "--text", saved]).text
    assert options.prompt == options.system == text == "an oar\nneeds a lock"
