"""Runs each launch of a compiled model alone, on the interpreter's operands."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
from mlir import ir

from oarlock.in_process.scratch import load_contents
from oarlock.verification import errors
from oarlock.verification.calls import Call
from oarlock.verification.errors import Difference, Tolerance
from oarlock.verification.excerpts import cut_out
from oarlock.verification.findings import DivergenceError
from oarlock.verification.interpreting import interpret
from oarlock_compiler.artifact import plan
from oarlock_compiler.backend.code import launches_of
from oarlock_compiler.passes.placement import is_fallback
from oarlock_dialects import operations, sizes, tensors
from oarlock_dialects.dtypes import Array
from oarlock_dialects.mesh import devices
from oarlock_dialects.operations import attribute
from oarlock_dialects.program import Program, returned
from oarlock_runtime import Error, _native


class KernelChecker:
    """`formed` is the program as `form-kernels` left it, and `final` as the backend did."""

    def __init__(self, formed: Program, final: Program, contents: plan.Contents) -> None:
        self._formed, self._contents = formed, contents
        self._graphs, self._declared = formed.functions(), final.functions()
        self._numbers = {symbol: number for number, symbol in enumerate(contents.plan.kernels)}
        self.kernels: set[str] = set()
        self.launches, self.error = 0, 0.0

    def check(self, call: Call) -> None:
        body = operations.ops_in(operations.body(self._graphs[call.function]))
        names = dict.fromkeys(attribute(op, "kernel") for op in body if op.name == "oar.launch")
        ranks = [{**call.dimensions, **device} for device in devices(self._formed.mesh())]
        entries = dict.fromkeys(self._entry(name, rank) for name in names for rank in ranks)
        if not entries:
            return
        labels = {entry: str(number) for number, entry in enumerate(entries)}
        native = self._load([dataclasses.replace(e, name=label) for e, label in labels.items()])

        def observe(
            op: ir.Operation, operands: Sequence[Array], results: list[Array], at: Mapping[str, int]
        ) -> None:
            if op.name == "oar.launch":
                native.use_entry_point(labels[self._entry(attribute(op, "kernel"), at)])
                self._compare(native, op, operands, results, at)

        interpret(self._formed, call, observe)

    def _load(self, entries: Sequence[plan.EntryPoint]) -> _native.Model:
        """The model's own code, under a plan that has an entry point for each kernel."""
        base = self._contents
        alone = dataclasses.replace(base.plan, states=(), entry_points=tuple(entries), mesh=())
        sections = {n: data for n, data in base.sections.items() if n.startswith("fallback")}
        return load_contents(plan.Contents(alone, base.code, [], sections))._native

    def _entry(self, name: str, dimensions: Mapping[str, int]) -> plan.EntryPoint:
        graph, kernel = self._graphs[name], self._declared[name]
        on_host = is_fallback(kernel)

        def number(size: sizes.Size) -> int:
            return sizes.evaluate(size, dimensions)

        specs: dict[str, list[plan.TensorSpec]] = {"input": [], "output": []}
        buffers = []
        for values, is_input in (
            (operations.body(graph).arguments, True),
            (returned(graph), False),
        ):
            for index, value in enumerate(values):
                size = number(tensors.byte_count(value))
                buffers.append(
                    plan.Buffer("input" if is_input else "output", index, 0, size, on_host)
                )
                shape, space = tuple(map(number, tensors.shape(value))), buffers[-1].space
                # Flat, since a kernel's operand may have more axes than a model's.
                specs[space].append(
                    plan.TensorSpec(
                        f"{space}{index}", tensors.dtype(value).name, (math.prod(shape),)
                    )
                )
        steps = tuple(
            plan.Launch(
                self._numbers[shape.symbol],
                tuple(buffers),
                (self._first_check(name), *map(number, shape.scalars)),
                number(shape.work),
                number(shape.grain),
                number(shape.scratch_bytes),
                name,
                on_host,
            )
            for shape in launches_of(kernel)
        )
        return plan.EntryPoint("", (), tuple(specs["input"]), tuple(specs["output"]), 0, steps)

    def _first_check(self, name: str) -> plan.Expression:
        numbers = {self._numbers[shape.symbol] for shape in launches_of(self._declared[name])}
        steps = (step for entry in self._contents.plan.entry_points for step in entry.steps)
        return next(
            s.scalars[0] for s in steps if isinstance(s, plan.Launch) and s.kernel in numbers
        )

    def _compare(
        self,
        native: _native.Model,
        launch: ir.Operation,
        operands: Sequence[Array],
        expected: Sequence[Array],
        dimensions: Mapping[str, int],
    ) -> None:
        name = attribute(launch, "kernel")
        graph = self._graphs[name]
        *members, _ = operations.ops_in(operations.body(graph))
        try:
            actual = _native.Context(native).run([np.ravel(data) for data in operands])
            difference = errors.worst(
                errors.compare(ours.reshape(theirs.shape), theirs, Tolerance.of(members))
                for ours, theirs in zip(actual, expected, strict=True)
            )
        except Error as error:
            difference = Difference(math.inf, True, f"it fails: {error}")
        self.kernels.add(name)
        self.launches, self.error = self.launches + 1, max(self.error, difference.error)
        if difference.is_too_large:
            values = dict(zip(operations.body(graph).arguments, operands, strict=True))
            side = " (on the CPU)" if is_fallback(self._declared[name]) else ""
            details = {
                "in": operations.where(launch),
                "computes": ", ".join(op.name.removeprefix("oar.") for op in members),
                "result": difference.description,
            }
            excerpt = cut_out(self._formed, members, returned(graph), values, dimensions)
            raise DivergenceError(f"The kernel {name}{side} is wrong.", details, excerpt)
