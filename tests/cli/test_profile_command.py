"""`oarlock bench --profile`: its counts of work, its limits and its trace."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from inspected_models import BLOCKS, HIDDEN, WIDTH, Block, compiled_network
from picky_backend import picky
from torch.utils.flop_counter import FlopCounterMode

import oarlock
from oarlock.importing.request import Examples, Trust
from oarlock.importing.sources import import_model
from oarlock.inspection.limits import Limits
from oarlock.inspection.probes import Probes
from oarlock.inspection.record import Record
from oarlock_compiler.driver.pipeline import record_lowering
from oarlock_compiler.targets.cpu.target import CpuTarget
from oarlock_dialects.dtypes import F32, I64
from oarlock_dialects.ops.experts import routed_matmul
from oarlock_dialects.program import ProgramBuilder

TOKENS = 50


def slices_of(trace):
    """Each slice, with its duration in seconds and the names of those around it."""
    found, begun, now = [], [], 0
    for event in json.loads(trace.read_text())["traceEvents"]:
        assert {"ph", "name", "pid", "tid"} <= event.keys()
        if event["ph"] == "M":
            continue
        assert event["ts"] >= now
        now = event["ts"]
        if event["ph"] == "B":
            found.append(event | {"inside": [outer["name"] for outer in begun]})
            begun.append(found[-1])
        else:
            assert (event["ph"], event["name"]) == ("E", begun[-1]["name"])
            begun[-1]["seconds"] = (now - begun[-1]["ts"]) / 1e6
            begun.pop()
    assert not begun
    return found


def launch_in(trace, layer):
    (launch,) = (s for s in slices_of(trace) if s["cat"] == "launch" and s["inside"][-1] == layer)
    return launch


def test_the_trace_nests_layers_over_kernels(profiled):
    trace, _ = profiled
    launches = [each for each in slices_of(trace) if each["cat"] == "launch"]
    assert len(launches) == compiled_network().summary()["launches"]
    assert launch_in(trace, "blocks.10.down")["inside"] == ["blocks", "blocks.10", "blocks.10.down"]
    (blocks,) = (each for each in slices_of(trace) if each["name"] == "blocks")
    inside = [each["args"]["seconds"] for each in launches if "blocks" in each["inside"]]
    assert len(inside) == 2 * BLOCKS and blocks["seconds"] == pytest.approx(sum(inside), abs=1e-7)


def test_work_is_counted_at_the_sizes_that_ran(profiled):
    trace, _ = profiled
    down = launch_in(trace, "blocks.3.down")["args"]
    # With the bias and the residual, each an operation for each result.
    assert down["flops"] == TOKENS * WIDTH * (2 * HIDDEN + 2)
    assert down["bytes"] == 4 * (TOKENS * (HIDDEN + 2 * WIDTH) + HIDDEN * WIDTH + WIDTH)
    (flash,) = (each for each in slices_of(trace) if each["name"].startswith("flash"))
    assert flash["args"]["flops"] == 4 * TOKENS * TOKENS * WIDTH
    # Only the rows that it takes, and not the whole table.
    assert launch_in(trace, "table")["args"]["bytes"] == TOKENS * (8 + 2 * 4 * WIDTH)


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
@pytest.mark.parametrize(
    "layer",
    [
        torch.nn.Conv2d(8, 16, 3, stride=2, padding=1, bias=False),
        torch.nn.Conv2d(8, 16, 3, groups=2, bias=False),
        torch.nn.Conv2d(8, 8, 3, groups=8, bias=False),
    ],
    ids=["strided", "grouped", "depthwise"],
)
def test_a_convolutions_operations_are_those_that_pytorch_counts(layer, target):
    image = torch.ones(2, 8, 9, 9)
    with FlopCounterMode(display=False) as counter:
        layer(image)
    source = import_model(layer, Examples.checked((image,), None, None), Trust(False, False), None)
    steps = Record(record_lowering(source.program, target)).steps()
    assert sum(step.flops for step in steps) == counter.get_total_flops()


@pytest.mark.parametrize(("rows", "matrices_read"), [(3, 3), (100, 8)])
def test_few_rows_read_few_of_the_experts(rows, matrices_read):
    with ProgramBuilder() as builder:
        count = builder.dimension("rows", 1, 128, 16)
        x, choices = builder.input("x", [count, 64], F32), builder.input("choices", [count], I64)
        experts = builder.weight("experts", np.ones((8, 64, 128), np.float32))
        program = builder.finish({"y": routed_matmul(x, experts, choices)})
    steps = Record(record_lowering(program, "cpu")).steps({"rows": rows})
    (product,) = (step for step in steps if "matmul" in step.name)
    assert product.flops == 2 * rows * 64 * 128
    assert product.weight_bytes == matrices_read * 64 * 128 * 4


def test_the_tables_agree_with_the_trace(profiled):
    trace, printed = profiled
    limits = json.loads(trace.read_text())["otherData"]["oarlock"]["limits"]
    assert 1e8 < limits["flops"]["f32"] < 1e12
    assert limits["bandwidths"] and all(1e8 < rate < 1e12 for rate in limits["bandwidths"].values())
    assert f"{limits['flops']['f32'] / 1e9:.1f} GFLOP/s in f32" in printed

    ups = [launch_in(trace, f"blocks.{number}.up")["args"] for number in range(BLOCKS)]
    seconds, flops, moved = (
        sum(each[key] for each in ups) for key in ("seconds", "flops", "bytes")
    )
    least = sum(each["of_limit"] * each["seconds"] for each in ups)
    assert least >= flops / limits["flops"]["f32"] * (1 - 1e-9)
    rates = [
        f"{flops / seconds / 1e9:.1f}",
        f"{moved / seconds / 1e9:.1f}",
        f"{least / seconds:.0%}",
    ]
    _, _, kernels, layers, _ = printed.split("\n\n")
    for table in (kernels, layers):
        (row,) = (line.split() for line in table.splitlines() if line.endswith("blocks.*.up"))
        assert row[3:7] == [str(BLOCKS), *rates]
        shares = re.findall(r"^ *([\d.]+)%", table, re.MULTILINE)
        assert sum(map(float, shares)) == pytest.approx(100, abs=0.5)


def test_weights_and_activations_are_bounded_by_the_memory_that_holds_them():
    limits = Limits({}, {100: 50.0, 1000: 80.0, 10_000: 40.0, 100_000: 10.0})
    found = [limits.bandwidth(size) for size in (1, 100, 9999, 10_000, 10**9)]
    assert found == [80, 80, 80, 40, 10]
    assert limits.memory_seconds(500, 160, footprint=200_000) == 500 / 10 + 160 / 80


def test_what_falls_back_is_no_limit_of_the_device():
    with picky(["matmul", "reduce", "add"], binary=CpuTarget.binary) as target:
        limits = Probes(target, None, 1, None, bool).measure(["f32"], footprint=0)
    assert limits == Limits({}, {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "precision"), [("cpu", "int8"), ("cpu", "bf16"), ("cpu", "nvfp4"), ("simt", "f32")]
)
def test_a_matmul_has_the_peak_of_its_own_precision(cli, target, precision):
    oarlock.compile(Block(), (torch.ones(4, WIDTH),), target=target, precision=precision).save(
        "a.oar"
    )
    assert f"FLOP/s in {precision}" in cli.output(
        "bench", "a.oar", "--runs=1", "--trace=trace.json"
    )
    products = [s["args"] for s in slices_of(Path("trace.json")) if "matmul" in s["name"]]
    assert [(each["precision"], each["of_limit"] > 0) for each in products] == [
        (precision, True)
    ] * 2


def test_a_trace_is_checked_before_it_is_drawn(cli, network, hostile, profiled):
    trace, _ = profiled

    def refusal(artifact, text):
        Path("trace.json").write_text(text)
        return cli.refusal("inspect", artifact, "--html=page.html", "--profile=trace.json")

    assert "of another artifact" in refusal(hostile, trace.read_text())
    assert "later release" in refusal(
        network, trace.read_text().replace('"version": 1', '"version": 2')
    )
    damaged = re.sub(r'"seconds": [^,]*', '"seconds": NaN', trace.read_text())
    for text in ("", "[]", '{"traceEvents": []}', damaged):
        assert "is not a trace" in refusal(network, text)
    assert not Path("page.html").exists()


def test_no_input_is_overwritten(cli, network, profiled):
    np.savez("in.npz")
    for command in (
        ["bench", network, "--trace", network],
        ["bench", network, "--inputs=in.npz", "--trace=in.npz"],
        ["inspect", network, "--html", network],
        ["inspect", network, "--html", profiled[0], "--profile", profiled[0]],
    ):
        assert "it is also the input" in cli.refusal(*command)
