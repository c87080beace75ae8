"""Automatic plans in `oarlock compile` and `inspect`."""

import json
import re
from pathlib import Path

import pytest
import torch

COMPILE = ("compile", "mlp.pt2", "-o", "model.oar")
PLAN = Path("model.plan.json")


@pytest.fixture
def cli(cli):
    layers = [torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 256)]
    rows = [{0: torch.export.Dim("rows", max=4096)}]
    exported = torch.export.export(
        torch.nn.Sequential(*layers), (torch.ones(2, 256),), None, dynamic_shapes=rows
    )
    torch.export.save(exported, "mlp.pt2")
    return cli


def summary_of(cli):
    return json.loads(cli.output("inspect", "model.oar", "--json"))


def test_a_plan_is_printed_saved_edited_and_passed_back(cli):
    # The record of the passes would show which of them wrote the annotations.
    printed = cli.output(*COMPILE, "--mesh=tp=2", "--memory-limit=1.5MiB", "--no-inspection")
    assert re.search(r"Plan:\n  0.weight +\[tp, -\]\n  2.weight +\[-, tp\]\n", printed)
    assert re.search(r"Predicted: [\d.]+ us for a call at \w+=2\n  1.1 MB on each device", printed)
    assert "1.1 MB on each device" in cli.output("inspect", "model.oar")
    plan, artifact = json.loads(PLAN.read_text()), Path("model.oar").read_bytes()
    assert plan == summary_of(cli)["plan"]

    cli.output(*COMPILE, "--sharding", PLAN, "--no-inspection")
    assert Path("model.oar").read_bytes() == artifact

    PLAN.write_text(edited := PLAN.read_text().replace('[null, "tp"]', '["tp", null]'))
    cli.output(*COMPILE, "--sharding", PLAN)
    assert [each["kind"] for each in summary_of(cli)["collectives"]] == ["all_gather"]
    assert PLAN.read_text() == edited


def test_a_plan_that_was_given_is_never_replaced(cli):
    PLAN.write_text(text := '{"0.weight": [null, "tp"], "tp": "auto"}')
    given = ("--mesh=tp=2", "--sharding", PLAN)
    assert "Left model.plan.json as it is" in cli.output(*COMPILE, *given)
    assert "it is also the input" in cli.refusal(*COMPILE, *given, "--save-plan", PLAN)
    assert "it is also the input" in cli.refusal("compile", "mlp.pt2", "-o", PLAN, *given)
    assert PLAN.read_text() == text
    cli.output(*COMPILE, *given, "--save-plan=new.json")
    assert json.loads(Path("new.json").read_text())["shardings"]["0.weight"] == [None, "tp"]


def test_the_sizes_change_the_plan(cli):
    cli.output(*COMPILE, "--mesh=tp=2")
    (name,) = summary_of(cli)["dimensions"]
    cli.output(*COMPILE, "--mesh=tp=2", f"--plan-sizes={name}=4096")
    plan = json.loads(PLAN.read_text())
    assert plan["sizes"] == {name: 4096}
    assert plan["shardings"] == {
        "0.weight": [None, None],
        "2.weight": [None, None],
        "input": ["tp", None],
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--save-plan=p.json"], "--save-plan needs a mesh"),
        (["--mesh=tp=2", "--sharding=tensor", "--save-plan=p.json"], "--sharding auto"),
        (["--mesh=tp=2", "--save-plan=model.oar"], "the artifact goes there"),
        (["--mesh=tp=2", "--save-plan=absent/p.json"], "there is no folder"),
        (["--mesh=tp=2", "--memory-limit=1MB"], "the smallest needs"),
    ],
)
def test_a_refusal_writes_nothing(cli, options, message):
    assert message in cli.refusal(*COMPILE, *options)
    assert [path.name for path in Path().iterdir()] == ["mlp.pt2"]
