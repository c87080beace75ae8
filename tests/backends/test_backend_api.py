"""How backends are found, and what they may do to the pipeline."""

import re
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from picky_backend import installed

import oarlock
from oarlock.in_process.scratch import load_contents
from oarlock_compiler.artifact.plan import Launch
from oarlock_compiler.backend import Backend, Binary, Chip, CompileError, PatternPass, registry
from oarlock_compiler.driver import pipeline
from oarlock_compiler.passes.base import PASSES
from oarlock_compiler.targets.cpu.target import CpuTarget
from oarlock_dialects import ops

X = np.linspace(-2, 2, 15, dtype=np.float32).reshape(3, 5)


def compile_with(function, **members):
    with installed("own", type("Own", (CpuTarget,), members)) as target:
        return oarlock.compile(function, (X,), target=target)


@pytest.fixture
def sine_to_cosine():
    def pattern(op):
        return ops.elementwise("cos", op.operands[0]) if op.name == "oar.sin" else None

    with mock.patch.dict(PASSES):

        @dataclass(frozen=True)
        class SineToCosine(PatternPass):
            name = "sine-to-cosine"
            patterns = (pattern,)

        yield SineToCosine()


@pytest.mark.parametrize(
    ("method", "place", "neighbours"),
    [
        ("append", "graph", "predict-cost sine-to-cosine factor-scales"),
        ("insert_before", "simplify", "check-program .*sine-to-cosine simplify"),
        ("insert_after", "decompose", "decompose sine-to-cosine sink-transposes"),
        ("replace", "fold-batch-norm", "sink-transposes sine-to-cosine (?!fold-batch-norm)"),
    ],
)
def test_a_pattern_runs_where_it_is_put(sine_to_cosine, method, place, neighbours):
    def edit_pipeline(self, passes):
        getattr(passes, method)(place, sine_to_cosine)

    with installed("own", type("Own", (CpuTarget,), {"edit_pipeline": edit_pipeline})) as target:
        names = [step.name for s in pipeline.passes_by_stage(target).values() for step in s]
        artifact = oarlock.compile(oarlock.sin, (X,), target=target)
    assert re.search(neighbours, " ".join(names))
    np.testing.assert_allclose(load_contents(artifact._contents)(X), np.cos(X), atol=1e-6)


def test_buffers_have_the_chips_alignment():
    def function(x):
        return oarlock.sort(oarlock.cumsum(oarlock.sort(x, 0), 1), 0) + oarlock.sort(x, 1)

    artifact = compile_with(function, chip=lambda self: Chip(alignment=512))
    steps = [s for s in artifact._contents.plan.entry_points[0].steps if isinstance(s, Launch)]
    offsets = {buffer.offset for step in steps for buffer in step.buffers}
    assert len(offsets) > 1 and all(offset % 512 == 0 for offset in offsets)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"api_version": 2}, "has api_version 2, but this Oarlock has version 1"),
        ({"edit_pipeline": lambda self, p: p.replace("nothing")}, "no pass 'nothing'; it has"),
        ({"edit_pipeline": lambda self, p: p.append("import")}, "the stages are graph, kernels"),
        ({"stages": lambda self: {"plan": []}}, "may not call a stage of its own plan"),
        ({"refuse_op": lambda self, op: True}, "with a reason or takes with None, not with True"),
        ({"chip": lambda self: Chip(alignment=24)}, "alignment must be a power of two, not 24"),
        (
            {
                "stages": lambda self: {},
                "binary": lambda self, _: Binary(b"", "cpu", "", listing="?"),
            },
            "neither declared nor refused @sin_0",
        ),
    ],
)
def test_a_backends_mistake_is_named(members, message):
    with pytest.raises(oarlock.Error, match=re.escape(message)):
        compile_with(oarlock.sin, **members)


@pytest.mark.parametrize(
    ("found", "message"),
    [
        (len, "which is no subclass of Backend"),
        (type("Bare", (Backend,), {}), "states no api_version"),
        (type("Bare", (Backend,), {"api_version": 1}), "lacks the methods binary, chip, listing"),
    ],
)
def test_what_is_no_backend_is_refused(found, message):
    with installed("own", found), pytest.raises(CompileError, match=message):
        registry.find_backend("own")


def test_no_package_replaces_a_built_in_backend():
    rival = metadata.EntryPoint("cpu", "elsewhere:Cpu", registry.GROUP)
    entries = [rival, *metadata.entry_points(group=registry.GROUP)]
    with mock.patch.object(metadata, "entry_points", lambda group: entries):
        assert registry.installed_backends.__wrapped__()["cpu"][0].load() is CpuTarget


def test_the_reference_names_every_member():
    page = (Path(__file__).parents[2] / "docs/backend-api.md").read_text()
    names = {*vars(Backend), *Backend.__annotations__, *Chip.__annotations__}
    assert not [name for name in names if name[0] != "_" and f"`{name}" not in page]
