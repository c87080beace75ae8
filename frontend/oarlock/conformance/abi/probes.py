"""Small programs that the backend compiles, for the checks to launch by themselves."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes import byref, c_double, c_int64, c_void_p, sizeof
from dataclasses import dataclass
from typing import Any

from oarlock.conformance.abi import structures
from oarlock.conformance.abi.device import Device, Library, Queue, call, expire, part
from oarlock.conformance.batches import compile_copy, fallbacks_of
from oarlock.conformance.cases import CASES
from oarlock.conformance.cases.drafting import Batch, Sizes
from oarlock.conformance.outcomes import Subject, UnsupportedError
from oarlock_compiler.artifact import plan
from oarlock_compiler.backend.registry import find_backend
from oarlock_dialects.dtypes import Array
from oarlock_dialects.interpreter import Interpreter
from oarlock_runtime import Error

# The first that the chip takes whole is used.
_PLAIN = ("add.f32", "matmul.f32", "add.bf16", "matmul.bf16", "matmul.f16", "add.i32", "add.i8")
_FAILING = ("gather.rows.f32", "div.i32")


@dataclass(frozen=True)
class Probe:
    batch: Batch
    contents: plan.Contents
    alignment: int

    @property
    def name(self) -> str:
        return self.batch.drafts[0].case.name

    @contextlib.contextmanager
    def load(self, device: Device, **changed: Any) -> Iterator[c_void_p]:
        given = self.contents.plan
        fields: dict[str, Any] = {"architecture": given.architecture, "features": given.features}
        fields |= {"data": self.contents.code, "symbols": given.kernels}
        with device.program(**(fields | changed)) as program:
            yield program

    def expected(self, arguments: Mapping[str, Array]) -> Array:
        return Interpreter(self.batch.program)(*arguments.values())[0]

    def byte_counts(self, call: Sizes) -> dict[tuple[str, int], int]:
        """Of each memory that the steps use."""
        counts: dict[tuple[str, int], int] = {}
        for step in self._entry.steps:
            for buffer in _buffers_of(step):
                end = self._evaluate(buffer.offset, call) + self._evaluate(buffer.size, call)
                key = (buffer.space, buffer.index)
                counts[key] = max(counts.get(key, 0), end)
        return counts

    def submit(
        self,
        queue: Queue,
        program: c_void_p,
        call: Sizes,
        memories: Mapping[tuple[str, int], Any],
        timing: Any = None,
    ) -> list[c_double]:
        """Queues the plan's steps, as the runtime does. With `timing`, it returns their times."""
        times = []
        evaluate = functools.partial(self._evaluate, call=call)
        for step in self._entry.steps:
            buffers = [
                part(memories[b.space, b.index], evaluate(b.offset), evaluate(b.size))
                for b in _buffers_of(step)
            ]
            if isinstance(step, plan.Copy):
                queue.copy(*buffers)
            elif isinstance(step, plan.Launch) and evaluate(step.work) > 0:
                times.append(c_double(-1))
                _launch(queue, program, step, buffers, evaluate, timing, times[-1])
        return times

    @property
    def _entry(self) -> plan.EntryPoint:
        return self.contents.plan.entry_points[0]

    def _evaluate(self, expression: plan.Expression, call: Sizes) -> int:
        if isinstance(expression, plan.DimValue):
            return call[self._entry.dimensions[expression.index].name]
        if isinstance(expression, plan.Arithmetic):
            left, right = (self._evaluate(e, call) for e in (expression.left, expression.right))
            return plan.OPERATORS[expression.operator](left, right)
        assert isinstance(expression, int)
        return expression


def _buffers_of(step: plan.Step) -> Sequence[plan.Buffer]:
    assert isinstance(step, plan.Launch | plan.Copy)
    return step.buffers if isinstance(step, plan.Launch) else (step.source, step.destination)


def _launch(
    queue: Queue,
    program: c_void_p,
    step: plan.Launch,
    buffers: Sequence[Any],
    evaluate: Callable[[plan.Expression], int],
    timing: Any,
    seconds: c_double,
) -> None:
    listed = (structures.Buffer * len(buffers))(*buffers)
    scalars = (c_int64 * len(step.scalars))(*map(evaluate, step.scalars))
    launch = structures.Launch(
        sizeof(structures.Launch),
        program,
        step.kernel,
        listed,
        len(listed),
        scalars,
        len(scalars),
        evaluate(step.work),
        max(evaluate(step.grain), 1),
        evaluate(step.scratch_bytes),
    )
    if timing is None:
        call(queue.device.api, "launch", queue.handle, byref(launch))
    else:
        call(timing, "timed_launch", queue.handle, byref(launch), byref(seconds))
    expire(launch, listed, scalars)


@functools.cache
def _compile(subject: Subject, name: str) -> Probe:
    batch = Batch.of([CASES[f"ops/{name}"]])
    alignment = find_backend(subject.target).chip().alignment
    return Probe(batch, compile_copy(batch.program, subject), alignment)


def find_probe(subject: Subject, can_fail: bool) -> Probe:
    names = _FAILING if can_fail else _PLAIN
    for name in names:
        if not fallbacks_of((probe := _compile(subject, name)).contents):
            return probe
    raise UnsupportedError(f"the chip takes none of {', '.join(names)}, which this check launches")


def find_library(subject: Subject) -> Library:
    """A backend may also emit code for a device that has another name."""
    if subject.device is not None:
        return Library.find(subject.device)
    name = subject.target.partition(":")[0]
    try:
        return Library.find(name)
    except Error as error:
        missing = error
    with contextlib.suppress(Exception):
        name = _compile(subject, _PLAIN[0]).contents.plan.device
    if name == subject.target.partition(":")[0]:
        raise missing
    return Library.find(name)
