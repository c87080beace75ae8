"""Recipes and calibration in `oarlock compile` and `inspect`, and `oarlock bench --gemms`."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from simulation import simulate
from tiny_models import DECODER, Tiny, save_tiny, save_vocabulary

import oarlock
from oarlock.calibration.data import read_data

X = np.random.default_rng(0).standard_normal((6, 48), np.float32)
COMPILE = ("compile", "mlp.pt2", "-o", "model.oar")


@pytest.fixture
def cli(cli):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(48, 64), torch.nn.ReLU(), torch.nn.Linear(64, 24)]
    exported = torch.export.export(torch.nn.Sequential(*layers), (torch.from_numpy(X),))
    torch.export.save(exported, "mlp.pt2")
    return cli


def summary_of(cli):
    return json.loads(cli.output("inspect", "model.oar", "--json"))


def test_the_options_make_the_recipe_that_python_would(cli):
    overrides = ["--override=2=wide", "--override=*=fp8-weights", "--override=2=nvfp4-weights"]
    printed = cli.output(*COMPILE, "--precision=int8", "--wide=bf16", *overrides)
    assert printed.endswith("Layers: 1 in fp8-weights (0), 1 in nvfp4-weights (2)\n")
    assert re.search(
        r"precision +int8\nlayers +1 in fp8-weights \(0\)\n +1 in nvfp4-weights \(2\)\n",
        cli.output("inspect", "model.oar"),
    )
    recipe = oarlock.Recipe("int8", {"0": "fp8-weights", "2": "nvfp4-weights"}, wide="bf16")
    oarlock.compile("mlp.pt2", precision=recipe).save("python.oar")
    np.testing.assert_array_equal(oarlock.load("model.oar")(X), oarlock.load("python.oar")(X))


def test_the_printed_overrides_repeat_what_a_maximum_error_chose(cli):
    np.savez("data.npz", input=X)
    options = (*COMPILE, "--precision", "nvfp4-weights", "--override", "2=int8-weights")
    printed = cli.output(*options, "--calibrate", "data.npz", "--max-error", "0.02")
    summary, outputs = summary_of(cli), oarlock.load("model.oar")(X)
    assert "Kept 1 of 2 layers wide for the maximum error of 2.00%" in printed
    figure = f"{summary['calibration']['error']:.3%} against f32, on 1 call"
    assert figure in printed and figure in cli.output("inspect", "model.oar")

    cli.output(*options, *shlex.split(re.search("--override .*", printed)[0]))
    assert summary_of(cli)["layers"] == summary["layers"]
    np.testing.assert_array_equal(oarlock.load("model.oar")(X), outputs)


@pytest.mark.slow
def test_a_text_gives_a_language_models_perplexity(cli):
    tiny = Tiny("LlamaForCausalLM", {**DECODER, "num_hidden_layers": 1})
    wide = save_tiny(tiny, Path("llama"))
    save_vocabulary(Path("llama"))
    words = np.random.default_rng(0).integers(10, 101, 100)
    Path("prose.txt").write_text(" ".join(f"word{word}" for word in words))
    options = ("--precision=int8-weights", "--calibrate=prose.txt")
    printed = cli.output("compile", "llama", "-o", "model.oar", *options)
    report = summary_of(cli)["calibration"]

    # The model has 72 positions, and each window starts and ends with a special token.
    tokenizer = transformers.AutoTokenizer.from_pretrained("llama")
    first, last = tokenizer.cls_token_id, tokenizer.sep_token_id
    windows = [torch.tensor([[first, *part, last]]) for part in (words[:70], words[70:])]
    assert (report["calls"], report["tokens"], len(report["layers"])) == (2, 104, 9)
    logits = {}
    for key, model in {
        "f32_perplexity": wide,
        "perplexity": simulate(wide, "int8-weights"),
    }.items():
        with torch.no_grad():
            results = [model(ids, labels=ids) for ids in windows]
        loss = np.average([result.loss for result in results], weights=[71, 31])
        assert report[key] == pytest.approx(np.exp(loss), rel=1e-5)
        assert f"{report[key]:.2f}" in printed
        logits[key] = torch.cat([result.logits[0] for result in results])
    expected, actual = logits.values()
    error = float((actual - expected).norm() / expected.norm())
    assert report["error"] == pytest.approx(error, rel=1e-3)
    # A window's last position predicts nothing.
    agrees = np.delete((actual.argmax(1) == expected.argmax(1)).numpy(), [71, 103])
    assert report["top1_agreement"] == pytest.approx(agrees.mean())


@pytest.mark.parametrize(
    ("start", "newline"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r")], ids=repr
)
def test_a_text_is_the_same_however_it_was_saved(start, newline, tmp_path):
    (tmp_path / "a.txt").write_bytes(f"{start}Åre{newline}lock{newline}".encode())
    assert read_data(tmp_path / "a.txt") == "Åre\nlock\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "a.txt holds no text"),
        ("a.txt", "oar\nÅre".encode("cp1252"), "a.txt:2: this is not UTF-8 text; save the file"),
        ("a.txt", "oar".encode("utf-16-le"), "a.txt:1: this is not UTF-8 text; save the file"),
        ("a.NPZ", b"oar", "a.NPZ is not a .npz file"),
    ],
    ids=["blank", "cp1252", "utf-16 without a mark", "no archive"],
)
def test_bad_data_is_refused_before_the_model_is_looked_for(cli, name, content, message):
    Path(name).write_bytes(content)
    assert message in cli.refusal("compile", "./nowhere", "-o", "model.oar", "--calibrate", name)


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("--precision fp7", 1, "unknown precision 'fp7'; choose from f32, tf32, bf16, f16, fp8"),
        ("--precision fp8 --override 3=wide", 1, "override '3' matches no layer"),
        ("--precision fp8 --override 2=int3", 1, "unknown recipe for '2': 'int3'"),
        ("--precision fp8 --override 2", 2, "'2' is not PATTERN=RECIPE"),
        ("--precision fp8 --wide int8", 1, "unknown wide precision 'int8'"),
        ("--precision fp8 --attention int8", 1, "unknown precision of attention 'int8'"),
        ("--precision fp8 --max-error 0.1", 1, "pass --calibrate DATA"),
        ("--wide bf16", 2, "--wide changes a precision, so it needs --precision"),
        ("--calibrate a.txt --emit graph", 2, "does not go with --emit"),
    ],
)
def test_bad_options_are_refused(cli, options, status, message):
    outcome = cli(*COMPILE, *options.split())
    assert outcome.status == status and message in outcome.err
    assert not Path("model.oar").exists()


def test_gemms_times_each_shape_with_and_without_quantizing(cli):
    cli.output(*COMPILE, "--precision=int8-weights")
    precisions = ("--precision=int8", "--precision=fp8-weights")
    tables = cli.output("bench", "model.oar", "--gemms", *precisions).split("\n\n")[1:]
    titles = [table.splitlines()[0] for table in tables]
    assert titles == ["[rows, 48] x [48, 64]: 0", "[rows, 64] x [64, 24]: 2"]

    def seconds(cell):
        number, unit = cell.split()
        return float(number) * {"us": 1e-6, "ms": 1e-3, "s": 1}[unit]

    for table in tables:
        header, wide, both, weights = (re.split("  +", x.strip()) for x in table.splitlines()[1:])
        assert header == ["precision", "6 rows: matmul", "with quantizing", "speed-up"]
        assert (wide[0], wide[2:], weights[::2]) == ("f32", ["-", "1.00"], ["fp8-weights", "-"])
        assert both[0] == "int8" and seconds(both[2]) > seconds(both[1]) > 0

    assert "unknown precision 'int3'" in cli.refusal(
        "bench", "model.oar", "--gemms", "--precision=int3"
    )
    assert "--rows needs --gemms" in cli("bench", "model.oar", "--rows=2").err
