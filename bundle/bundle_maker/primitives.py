"""Puts the launches of primitive_checks.py into artifacts, so that any device can run them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import primitive_checks

from gpu_bundle.primitives import BUFFER_COUNT, case_names, piece_count
from oarlock_compiler.artifact import plan
from oarlock_compiler.artifact.plan import Arithmetic, DimValue
from oarlock_compiler.artifact.writer import write_artifact
from oarlock_compiler.backend import Binary
from oarlock_compiler.targets.cpu.processor import find_processor
from oarlock_compiler.targets.cuda import host_compiler, nvrtc
from oarlock_compiler.targets.cuda.source import HEADERS
from oarlock_compiler.targets.gpu.image import KernelInfo, TensorMap, encode_image

_MOST_BYTES = 1 << 30


def compile_primitives(
    cases: Sequence[str], device: str, folder: Path
) -> dict[str, tuple[str, int]]:
    """Returns each case's artifact and step."""
    checks, names = primitive_checks.checks(), case_names()
    launches = {case: checks[names[case]]().launch for case in cases}
    source = primitive_checks.kernel_source(HEADERS)
    (folder / "primitives.cu").write_text(source)
    binary = _build(source, sorted({launch.symbol for launch in launches.values()}), device)
    for name, data in binary.files.items():
        (folder / f"primitives.{name}").write_bytes(data)

    # An artifact describes each kernel once, so each other tensor map or size needs another.
    descriptions: dict[str, list[KernelInfo]] = {}
    artifacts: dict[str, list[Any]] = {}
    places = {}
    for case, launch in launches.items():
        known, kernel = descriptions.setdefault(launch.symbol, []), _describe(launch)
        known += [] if kernel in known else [kernel]
        artifact = f"primitives-{known.index(kernel)}"
        places[case] = (artifact, len(artifacts.setdefault(artifact, [])))
        artifacts[artifact].append(launch)
    for artifact, members in artifacts.items():
        write_artifact(_contents(members, binary), folder / f"{artifact}.oar")
    return places


def _build(source: str, symbols: Sequence[str], device: str) -> Binary:
    """Its code is the bare module."""
    if device == "cuda":
        cubin = nvrtc.compile_cubin(source, "sm_90a")
        return Binary(cubin.code, device, "sm_90a", (), {"ptxas.log": cubin.log.encode()})
    plain, processor = [f"check_{name}" for name in primitive_checks.PLAIN], find_processor("")
    module = host_compiler.compile_for_host(source, symbols, 32, plain)
    return Binary(module, device, processor.architecture, processor.features, {})


def _describe(launch: Any) -> KernelInfo:
    maps = tuple(TensorMap(m.buffer, m.element_bytes, m.swizzle_bytes, m.box) for m in launch.maps)
    counts = (len(launch.buffers), len(launch.scalars))
    return KernelInfo(launch.symbol, launch.threads, launch.shared_bytes, False, *counts, maps)


def _contents(launches: Sequence[Any], binary: Binary) -> plan.Contents:
    kernels = list(dict.fromkeys(map(_describe, launches)))
    names = [*(f"buffer{number}" for number in range(BUFFER_COUNT)), "step"]
    dimensions = [
        plan.Dimension(f"{n}_bytes", 0, _MOST_BYTES, 0, i, 0) for i, n in enumerate(names)
    ]
    inputs = [
        plan.TensorSpec(name, "uint8", (DimValue(number),), written=number < BUFFER_COUNT)
        for number, name in enumerate(names)
    ]
    steps = []
    for number, launch in enumerate(launches):
        buffers = [plan.Buffer("input", i, 0, DimValue(i)) for i in range(len(launch.buffers))]
        of_maps = [value for m in launch.maps for value in (m.offset, *m.extents, *m.strides)]
        blocks = launch.blocks // piece_count(launch)
        work = Arithmetic("mul", blocks, _equals(DimValue(BUFFER_COUNT), number))
        kernel, scalars = kernels.index(_describe(launch)), (*launch.scalars, *of_maps)
        steps.append(plan.Launch(kernel, tuple(buffers), scalars, work, 1, 0, launch.symbol))
    entry = plan.EntryPoint("forward", tuple(dimensions), tuple(inputs), (), 0, tuple(steps))
    symbols = tuple(kernel.symbol for kernel in kernels)
    machine = (binary.device, binary.architecture, binary.features)
    whole = plan.Plan(f"{binary.device}:sm_90", *machine, symbols, (), (), (entry,))
    return plan.Contents(whole, encode_image(kernels, binary.code), [], {})


def _equals(value: plan.Expression, number: int) -> plan.Expression:
    """1 or 0, as max(0, 1 - (value - number)^2)."""
    distance = Arithmetic("add", value, -number)
    square = Arithmetic("mul", distance, distance)
    return Arithmetic("max", 0, Arithmetic("add", 1, Arithmetic("mul", -1, square)))
