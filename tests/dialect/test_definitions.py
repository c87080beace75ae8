import re
import subprocess
import sys
from pathlib import Path

import pytest

import oarlock_dialects.ops  # noqa: F401
from oarlock_compiler.backend.registry import import_backends
from oarlock_compiler.driver import pass_order  # noqa: F401
from oarlock_compiler.passes.base import PASSES
from oarlock_dialects.ops.collectives import COLLECTIVES
from oarlock_dialects.rules import RULES, Kind

ROOT = Path(__file__).parents[2]
REFERENCE = (ROOT / "docs/dialect.md").read_text()
NOT_IN_THE_GRAPH = {
    "dim",
    "update",
    "append",
    "launch",
    "transfer",
    "load",
    "read",
    "evaluate",
    "check",
    "extern",
    "axis",
    *("enter", "merge", "carry", "repeat", "leave", "copy", "commit"),
    *("await", "running", "finish", "instance"),
    *(name.removeprefix("oar.") for name in COLLECTIVES),
}
NEEDED_RULES = {
    Kind.STORED: [],
    Kind.GENERATED: ["reference"],
    Kind.ELEMENTWISE: ["reference", "reads", "scalar", "permuted"],
    Kind.VIEW: ["reference", "reads", "signature"],
    Kind.PIECEWISE: ["reference", "reads", "signature"],
    Kind.GATHER: ["reference", "signature"],
    Kind.REDUCTION: ["reference", "reads", "signature"],
    Kind.CONTRACTION: ["reference", "reads", "scalar", "decompose", "signature"],
    Kind.SEQUENTIAL: ["reference", "signature"],
    Kind.ATTENTION: ["reference"],
    Kind.DERIVATIVE: [],
    Kind.CUSTOM: ["signature"],
    Kind.BARRIER: ["reference", "reads", "scalar"],
    Kind.CONSTRAINT: ["reference", "signature"],
    Kind.FUSED: ["decompose", "signature"],
}


def test_the_reference_page_is_current():
    command = [sys.executable, ROOT / "dialects/write_reference.py"]
    generated = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert generated == REFERENCE, "run `make docs`"


def test_every_op_of_the_graph_has_rules():
    records = "".join(path.read_text() for path in ROOT.glob("dialects/include/oar/*.td"))
    defined = set(re.findall(r'Op<"(\w+)"', records))
    assert {f"oar.{name}" for name in defined - NOT_IN_THE_GRAPH} == set(RULES)


@pytest.mark.parametrize("kind", Kind)
def test_each_op_has_the_rules_of_its_kind(kind):
    names = [name for name, rules in RULES.items() if rules.kind == kind]
    assert names
    assert not [
        (n, rule) for n in names for rule in NEEDED_RULES[kind] if not getattr(RULES[n], rule)
    ]


def test_every_pass_has_a_lit_test_and_is_documented():
    runs = "".join(path.read_text() for path in (ROOT / "lit_tests").rglob("*.mlir"))
    architecture = (ROOT / "docs/architecture.md").read_text()
    import_backends()
    own = [name for name, kind in PASSES.items() if kind.__module__.startswith("oarlock_compiler.")]
    assert not [name for name in own if f"--{name}" not in runs], "add a test to lit_tests/passes"
    assert not [name for name in own if f"`{name}`" not in architecture], (
        "add a row to the table of stages in docs/architecture.md"
    )
