"""The conformance suite's own parts: what it covers, how it compares, and its view of the ABI."""

import ctypes
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from oarlock.conformance.abi import structures
from oarlock.conformance.cases import CASES
from oarlock.conformance.cases.drafting import CALLS, Batch
from oarlock.conformance.comparison import Match, difference
from oarlock.conformance.generation import build_decoder
from oarlock_compiler.driver import pipeline
from oarlock_dialects import operations
from oarlock_dialects.ops.collectives import COLLECTIVES

ROOT = Path(__file__).parents[2]
# Partitioning removes the first two, the runtime carries out collectives and transfers, and a
# custom op calls the user's own function. Derivatives have become other ops.
NEVER_LOWERED = {"oar.axis", "oar.shard", *COLLECTIVES, "oar.transfer", "oar.custom"}
NEVER_LOWERED |= {"oar.variable", "oar.gradient", "oar.stop_gradient"}
NEVER_LOWERED |= {"oar.straight_through", "oar.linear", "oar.routed_outer"}
# Branches, loops and micro-batches become steps of the plan.
NEVER_LOWERED |= {f"oar.{name}" for name in ("enter", "merge", "carry", "repeat", "leave", "copy")}
NEVER_LOWERED |= {f"oar.{name}" for name in ("commit", "await", "running", "finish", "instance")}
# Only a backend's own passes make it.
MADE_BY_BACKENDS = {"oar.extern"}


def test_every_op_of_the_dialect_has_a_case():
    definitions = "".join(path.read_text() for path in ROOT.glob("dialects/include/oar/*.td"))
    dialect = {f"oar.{name}" for name in re.findall(r'Op<"(\w+)"', definitions)}
    assert len(dialect) > 80

    def used_in(program):
        return {op.name for op in operations.nested_ops(program.module.operation)}

    used = used_in(Batch.of(list(CASES.values())).program)
    # The ops that passes make show only once these are lowered.
    names = ("routed_matmul", "gather.wrapping", "iota", "attention.gradients")
    lowered = [CASES[f"ops/{name}"] for name in names]
    for program in (Batch.of(lowered).program, build_decoder()):
        pipeline.emit(program, "cpu", "kernels")
        used |= used_in(program)
    assert dialect - used == NEVER_LOWERED | MADE_BY_BACKENDS, "add to oarlock/conformance/cases"


def test_a_case_has_the_same_data_alone_as_in_a_batch():
    alone = Batch.of([CASES["ops/add.f32"]]).arguments(CALLS[3])
    among = Batch.of([CASES["ops/exp.f32"], CASES["ops/add.f32"]]).arguments(CALLS[3])
    for name, data in alone.items():
        np.testing.assert_array_equal(among[name], data)
    left, right = (alone[f"ops/add.f32:input{n}"] for n in (0, 1))
    assert (np.isnan(left) & np.isinf(right)).any()


@pytest.mark.parametrize("match", Match)
@pytest.mark.parametrize(
    ("got", "expected"),
    [(np.nan, 1), (1, np.nan), (np.inf, -np.inf), (3e38, np.inf), (1.0001, 1), (0, 1e-3)],
)
def test_one_wrong_element_is_found(match, got, expected):
    wanted = np.ones((3, 9), np.float32)
    actual = wanted.copy()
    actual[1, 8], wanted[1, 8] = got, expected
    assert difference(wanted, wanted, match) is None
    assert "1 of 27 elements of float32 [3, 9] differ, all in [1:2, 8:9], the tail of axis 1" in (
        difference(actual, wanted, match)
    )


def test_integers_bools_and_types_must_be_equal():
    large = np.array(2**60)
    assert "at [] got" in difference(np.array(large + 1), large, Match.SUMMED)
    assert "got 255" in difference(np.array([255], "u1").view(bool), np.array([True]), Match.EXACT)
    assert "got int32 [], expected int64 []" in difference(large.astype("i4"), large, Match.EXACT)


def test_the_ctypes_structures_are_those_of_the_header():
    claims = []
    for name, kind in vars(structures).items():
        if isinstance(kind, type) and hasattr(kind, "_fields_"):
            struct = "oar_device" + re.sub("[A-Z]", lambda found: f"_{found[0].lower()}", name)
            claims.append(f"sizeof({struct}) == {ctypes.sizeof(kind)}")
            claims += [
                f"offsetof({struct}, {f}) == {getattr(kind, f).offset}" for f, _ in kind._fields_
            ]
    assert len(claims) > 90
    source = "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    header = Path(__file__).with_name("abi_v1") / "oarlock_device.h"
    for included in (header, ROOT / "runtime/include/oarlock_device.h"):
        # A later version may only add fields at the end.
        text = source if included == header else re.sub(r"(sizeof\(\w+\)) ==", r"\1 >=", source)
        command = ["cc", "-fsyntax-only", "-include", included, "-xc", "-"]
        subprocess.run(command, input=text, text=True, check=True)
