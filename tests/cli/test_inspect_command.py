"""`oarlock inspect` in the terminal."""

import dataclasses
import io
import json
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from inspected_models import (
    BLOCKS,
    HOSTILE,
    Block,
    compiled_network,
    exported_network,
    save_hostile,
)
from picky_backend import picky

import oarlock
from oarlock.inspection.diff import _compare
from oarlock.inspection.ir_text import parse_ir
from oarlock.inspection.record import Place, Record
from oarlock_compiler.artifact.writer import write_artifact
from oarlock_runtime._sections import read_sections

QUESTIONS = [[], ["--remarks"], ["--stage=graph"], ["--diff=form-kernels"], ["--layer=*"]]


def sections_of(shown):
    parts = re.split(r"^== (.*?) =+$", shown, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def words(text):
    return " ".join(text.split())


def emitted(cli, model, example, *options):
    torch.export.save(torch.export.export(model.eval(), example), "model.pt2")
    cli.output("compile", "model.pt2", "--emit", *options, "-o", "model.mlir")
    return "model.mlir"


def save_changed(path, **sections):
    contents = compiled_network()._contents
    write_artifact(dataclasses.replace(contents, sections={**contents.sections, **sections}), path)
    return path


@pytest.fixture
def terminal(monkeypatch, cli):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)


def test_stages_are_those_that_the_compiler_dumps(cli):
    torch.export.save(torch.export.export(Block(), (torch.ones(4, 32),)), "block.pt2")
    cli.output("compile", "block.pt2", "-o", "block.oar", "--dump-dir", "stages")
    dumps = sorted(Path("stages").glob("[0-9]-*"))
    assert len(dumps) == 7
    for dump in dumps:
        assert cli.output("inspect", "block.oar", "--stage", dump.stem[2:]) == dump.read_text()
    assert "it has import, graph, kernels" in cli.refusal("inspect", "block.oar", "--stage=source")


def test_a_layer_is_followed_into_a_kernel_that_others_share(cli, network):
    found = sections_of(cli.output("inspect", network, "--layer", "blocks.1.up"))
    assert "hidden = self.act(self.up(x))" in found["Python"]
    kernel = re.search(r"(matmul_\d+): 1 launch", found["Kernels, at the example sizes"])[1]
    assert f"serves {BLOCKS - 1} other launches: blocks.*.up" in words("".join(found.values()))
    for stage in ("import", "graph", "kernels", "plan"):
        # Neither blocks.10 nor blocks.0, whose locations the kernel has.
        assert set(re.findall(r'"(blocks\.\d+\.\w+)', found[f"Stage {stage}"])) == {"blocks.1.up"}
    assert f"oar.launch @{kernel}(" in found["Stage plan"]
    assert "linalg.generic" in found["Stage kernels"] and "vector.fma" in found["Stage vector"]
    assert re.search("vfmadd|fmla", found["Stage assembly"])

    code = cli.output("inspect", network, "--layer=blocks.1.up", "--stage=assembly")
    assert set(re.findall(r"^(\w+):", code, re.MULTILINE)) == {kernel, f"{kernel}_row"}
    assert "launched by 'blocks.*.up'" in cli.refusal("inspect", network, "--layer", kernel)


def test_an_op_is_found_in_its_neighbours_kernel(cli, network):
    found = sections_of(cli.output("inspect", network, "--layer", "blocks.7.act"))
    told = words(found["Kernels, at the example sizes"])
    assert "computes aten.tanh which is fused into a kernel of blocks.7.up" in told
    assert told.count("launch,") == 1 and "math.tanh" in found["Stage kernels"]
    assert "form-kernels launch+1 tanh-1" in words(
        found["What the passes did to its ops in @forward"]
    )


def test_a_name_covers_what_is_inside_and_may_be_a_pattern(cli, network):
    def launches(name):
        return cli.output("inspect", network, "--layer", name, "--stage=plan").count("oar.launch")

    assert [launches(name) for name in ("blocks.1", "blocks", "*.down")] == [2, 2 * BLOCKS, BLOCKS]


@pytest.mark.parametrize(
    ("wrong", "near"), [("blocks.3.dwn", "blocks.3.down"), ("Atten", "attention")]
)
def test_a_wrong_name_gets_near_matches(cli, network, wrong, near):
    assert cli.refusal("inspect", network, "--layer", wrong).splitlines()[1] == f"  '{near}'"


def test_a_diff_has_the_change_and_not_the_renumbering(cli, network):
    shown = cli.output("inspect", network, "--diff", "fuse-attention")
    changed = re.findall(r"^([-+]) +\S+ = oar\.(\w+)", shown, re.MULTILINE)
    assert ("-", "softmax") in changed and ("+", "attention") in changed
    # Every block's values have new numbers, but only the first block reads a new value.
    assert "blocks.2." not in shown and ("-", "tanh") not in changed

    packed = cli.output("inspect", network, "--diff", "pack-weights")
    assert "more like it" in packed and packed.count("oar.materialize") < BLOCKS
    own = cli.output("inspect", network, "--diff", "pack-weights", "--layer", "blocks.5.down")
    assert own.count("oar.materialize") == 1 and "@@ @forward, blocks.5.down\n" in own


def test_a_diff_shows_an_operand_that_is_only_exchanged():
    before = ["%0 = a.x", "%1 = a.y", "%2 = a.sub %0, %1", "%3 = a.neg %2"]
    after = ["%0 = a.new", "%1 = a.x", "%2 = a.y", "%3 = a.sub %2, %1", "%4 = a.neg %3"]
    changes = _compare(*(parse_ir("\n".join(lines)) for lines in (before, after)))
    assert [sign + text for sign, text, _ in changes if sign != " "] == [
        "+%new0 = a.new",
        "-%2 = a.sub %0, %1",
        "+%2 = a.sub %1, %0",
    ]


def test_a_pass_that_did_nothing_or_did_not_run(cli, network):
    # The last of its stage, after which the pipeline itself sets attributes.
    first, second = cli.output("inspect", network, "--diff", "predict-cost").splitlines()
    assert first.endswith("changed nothing") and "fuse-attention" in second
    assert "predict-cost" not in second
    assert cli.output("inspect", network, "--diff=sink-transposes").count("in the stage") == 2
    assert "did you mean fuse-attention?" in cli.refusal(
        "inspect", network, "--diff=fuse_attention"
    )


def test_remarks_give_the_causes_of_recipes_shardings_and_collectives(cli):
    recipe = oarlock.Recipe("fp8-weights", {"blocks.2.*": "wide", "table": "wide"})
    sharding = {"blocks.3.up.weight": ("tp", None)}
    options = {"precision": recipe, "mesh": {"tp": 2}, "sharding": sharding}
    oarlock.compile(exported_network(), **options).save("model.oar")

    def remarks(layer):
        return words(cli.output("inspect", "model.oar", "--remarks", "--layer", layer))

    assert "stays wide, by the override blocks.2.*=wide aten.linear in blocks.2.up" in remarks("*")
    assert "is split [tp, -], as its annotation says" in remarks("blocks.3.up")
    down = remarks("blocks.3.down")
    assert "is split [-, tp], which is inferred: tp from blocks.3.up.weight" in down
    assert re.search("all_reduce over tp .* from the sharding of blocks.3.up.weight aten", down)
    assert remarks("blocks.4") == "The passes have nothing to remark."


def test_remarks_say_why_an_embedding_stays_wide_and_what_a_strategy_asked(cli):
    torch.export.save(exported_network(), "network.pt2")
    options = ["--precision=fp8", "--mesh=tp=2", "--sharding=tensor", "--emit=graph"]
    cli.output("compile", "network.pt2", *options, "-o", "graph.mlir")
    told = words(cli.output("inspect", "graph.mlir", "--remarks"))
    assert "stays wide, as embeddings do under fp8 unless an override names them" in told
    assert (
        f"tensor asks to split its dimension 0 over tp blocks.*.up.weight, {BLOCKS} times" in told
    )


def test_remarks_say_when_a_share_cuts_a_block_of_codes(cli):
    model = torch.nn.Sequential(torch.nn.Linear(128, 384), torch.nn.Linear(384, 128))
    options = ["--precision=fp8", "--mesh=tp=2", "--sharding=tensor"]
    ir = emitted(cli, model, (torch.ones(4, 128),), "graph", *options)
    told = words(cli.output("inspect", ir, "--remarks", "--layer=1"))
    assert "in every call, since their scales are known only at run time" in told


def test_remarks_say_why_attention_was_not_fused(cli):
    class Attempts(torch.nn.Module):
        def forward(self, a, b, c, d):
            shown = torch.softmax(a @ a.T, -1)
            powers = torch.exp(b @ b.T)
            return (
                *(shown, shown @ a),
                powers / powers.sum(-1, keepdim=True) @ b,
                torch.softmax(c @ c.T, -1).cumsum(0) @ c,
                torch.softmax((d @ d.T).cumsum(0), -1) @ d,
            )

    ir = emitted(cli, Attempts(), tuple(torch.ones(4, 8, 8).clone()), "import")
    told = words(cli.output("inspect", ir, "--remarks"))
    for cause in (
        "have another use",
        "written out with exp",
        "leads to no matmul",
        "no matmul leads",
    ):
        assert told.count(cause) == 1


def test_a_stage_is_lowered_for_a_gpu_with_no_weights(cli):
    ir = emitted(cli, Block(), (torch.ones(4, 32),), "graph")
    Path("model.pt2").unlink()
    found = sections_of(cli.output("inspect", ir, "--layer=act", "--target=cuda:sm_80"))
    assert list(found)[-2:] == ["Stage gpu", "Stage source"]
    source = cli.output("inspect", ir, "--layer=down", "--target=cuda:sm_80", "--stage=source")
    assert set(re.findall(r'^// "(.*?) \(', source, re.MULTILINE)) == {"aten.linear in down"}
    assert source.count("OAR_KERNEL(") == source.count('// "aten.linear') > 0


def test_what_falls_back_is_followed_to_the_cpus_code(cli):
    with picky(["tanh"]) as target, pytest.warns(UserWarning, match="on the CPU"):
        oarlock.compile(Block(), (torch.ones(4, 32),), target=target).save("model.oar")
    # Reading needs neither the backend nor its device.
    found = sections_of(cli.output("inspect", "model.oar", "--layer=act"))
    assert "oar.tanh runs on the CPU: it is not wanted" in found["Remarks"]
    assert re.search(r"tanh_\d+: .* on the CPU", found["Kernels, at the example sizes"])
    assert "nothing of it" in found["Stage assembly"] and "// tanh_" in found["Stage fallback"]


def test_the_summary_of_a_crowded_model_fits_one_screen(cli):
    names = [f"{'long_' * 30}{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]
    summary = compiled_network().summary() | {
        "inputs": [{"name": name, "dtype": "int64", "shape": [1]} for name in names],
        "ops": dict.fromkeys(names, 1),
        "remarks": [{"pass": "p", "where": name, "message": name} for name in names],
        "mesh": {"tp": 2},
        "shardings": [{"name": name, "axes": [["tp"]], "origin": name} for name in names],
    }
    shown = cli.output("inspect", save_changed("a.oar", summary=json.dumps(summary).encode()))
    assert len(shown.splitlines()) <= 28 and max(map(len, shown.splitlines())) <= 100
    assert {"inputs", "outputs", "arena", "remarks", "stages"} <= set(
        re.findall(r"(?m)^\w+", shown)
    )
    assert "(see --remarks)" in shown and "(see --json)" in shown


@pytest.mark.parametrize("question", QUESTIONS, ids=str)
def test_colour_is_only_for_a_terminal_that_wants_it(cli, hostile, question, request, monkeypatch):
    plain = cli.output("inspect", hostile, *question)
    request.getfixturevalue("terminal")
    coloured = cli.output("inspect", hostile, *question)
    assert coloured != plain and re.sub("\x1b\\[[\\d;]+m", "", coloured) == plain
    monkeypatch.setenv("NO_COLOR", "1")
    assert cli.output("inspect", hostile, *question) == plain


@pytest.mark.parametrize("question", [*QUESTIONS, ["--json"], ["--layer=script"]], ids=str)
def test_names_cannot_act_on_the_terminal(cli, hostile, question):
    _, out, err = cli("inspect", hostile, *question)
    assert "</script>" in out + err
    assert re.sub("[\n\t]", "", out + err).isprintable()
    assert not re.search(r"(?m)^(\\x7f|\\7F)", out + err)


def test_a_name_survives_the_way_through_text(hostile):
    record = Record(read_sections(hostile)["inspection"])
    (product,) = (x for x in parse_ir(record.text(record.stages["graph"])) if x.op == "oar.matmul")
    assert product.places == (Place(f"outer.{HOSTILE}", f"op{HOSTILE}", product.places[0].file, 1),)


def test_only_python_is_copied_into_an_artifact(tmp_path):
    (tmp_path / "notes.txt").write_text("not for others\n")
    (tmp_path / "link.py").symlink_to("notes.txt")
    for name in ("notes.txt", "link.py"):
        path = save_hostile(tmp_path / "model.oar", tmp_path / name)
        assert Record(read_sections(path)["inspection"]).source_lines == {}


def test_the_section_can_be_left_out(cli):
    torch.export.save(torch.export.export(Block(), (torch.ones(4, 32),)), "block.pt2")
    cli.output("compile", "block.pt2", "-o", "bare.oar", "--no-inspection")
    assert "inspection" not in read_sections("bare.oar")
    assert str(Path(__file__).parent).encode() not in Path("bare.oar").read_bytes()
    assert "stages" not in cli.output("inspect", "bare.oar")
    assert "without --no-inspection" in cli.refusal("inspect", "bare.oar", "--layer=up")
    status, out, err = cli("bench", "bare.oar", "--profile", "--runs=1")
    assert status == 0 and "no rates" in err and re.search(r"1  matmul_\d+ +down\n", out)
    bare = oarlock.compile(lambda x: -x, (np.ones(2),), inspection=False)
    assert "inspection" not in bare._contents.sections


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"version": 2}, "has version 2"), ({"stages": 1}, "malformed"), ({"sizes": []}, "malformed")],
)
def test_a_section_that_cannot_be_read_is_refused(cli, network, change, cause):
    whole, changed = zipfile.ZipFile(io.BytesIO(read_sections(network)["inspection"])), io.BytesIO()
    with zipfile.ZipFile(changed, "w") as archive:
        archive.writestr("index.json", json.dumps(json.loads(whole.read("index.json")) | change))
    path = save_changed("changed.oar", inspection=changed.getvalue())
    assert cause in cli.refusal("inspect", path, "--layer=table")
    assert "kernels" in cli.output("inspect", path)


def test_inspecting_loads_no_code(cli, network):
    contents = dataclasses.replace(compiled_network()._contents, code=b"not a library")
    write_artifact(contents, "codeless.oar")
    with pytest.raises(oarlock.Error):
        oarlock.load("codeless.oar")
    for question in (*QUESTIONS, ["--html=page.html"]):
        assert cli.output("inspect", "codeless.oar", *question) == cli.output(
            "inspect", network, *question
        )


@pytest.mark.parametrize(
    "options",
    [["--profile=t.json"], ["--json", "--layer=a"], ["--target=cpu"], ["--json", "--remarks"]],
)
def test_options_that_do_not_go_together(cli, options):
    assert cli("inspect", "model.oar", *options).status == 2
