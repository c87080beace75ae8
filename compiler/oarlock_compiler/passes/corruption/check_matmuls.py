from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.backend.registry import find_backend
from oarlock_compiler.features import corruption
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.corruption.checksums import build_checks
from oarlock_compiler.passes.corruption.error_bound import ErrorBound
from oarlock_compiler.passes.corruption.parts import Part, build_part
from oarlock_compiler.passes.kernels.form_kernels import all_kernels, compiled_functions
from oarlock_compiler.passes.placement import is_fallback
from oarlock_compiler.passes.remarks import remark
from oarlock_dialects import dtypes, operations, ops, sizes, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.locations import Source
from oarlock_dialects.operations import attribute
from oarlock_dialects.ops import pipelining
from oarlock_dialects.program import Program, returned
from oarlock_dialects.ranges import Ranges
from oarlock_dialects.rules import Kind, kind_of


@dataclass(frozen=True)
class CheckMatmuls(Pass):
    """Follows each launch of a matmul by launches that test its sums, in the calls of its turn.

    It takes kernels of primitives. Each comes to store its sums, as they are before the epilogue.
    Nothing is done unless the module asks to detect corruption.
    """

    name = "check-matmuls"
    target: str = "cpu"

    def run(self, program: Program) -> None:
        if (period := corruption.period_of(program)) is None:
            return
        backend = find_backend(self.target)
        if not backend.stores_several_results:
            raise CompileError(
                f"corruption cannot be detected on {self.target}: the checks need a backend whose "
                "kernels can store several results"
            )
        truncates, ranges = "shared" in backend.chip().memories, program.ranges()
        numbered = (f"checksum_{number}" for number in itertools.count())
        names = itertools.filterfalse(program.functions().__contains__, numbered)
        checked, obstacles = {}, {}
        for name, kernel in all_kernels(program).items():
            if matmul := _matmul_in(kernel):
                if obstacle := _obstacle(kernel, matmul, ranges):
                    obstacles[name] = obstacle
                else:
                    checked[name] = _CheckedKernel(kernel, matmul, truncates, names)

        for function in compiled_functions(program):
            body = operations.ops_in(operations.body(function))
            launches = [(op, attribute(op, "kernel")) for op in body if op.name == "oar.launch"]
            own = [(op, checked[name]) for op, name in launches if name in checked]
            is_called = function in program.entry_points()
            for op, name in launches if is_called else ():
                if name in obstacles:
                    remark(program, self.name, op, f"is not checked, since {obstacles[name]}")
            turns = _count_turns(len(own), period)
            for number, (op, each) in enumerate(own):
                each.replace(op, (turns, number % turns) if is_called else None)
        for each in checked.values():
            each.erase_original()


def _count_turns(matmuls: int, period: int) -> int:
    """The most with which every call still checks at least one in `period`."""
    return matmuls and matmuls // math.ceil(matmuls / period)


def _matmul_in(kernel: ir.Operation) -> ir.Operation | None:
    body = operations.ops_in(operations.body(kernel))
    return next((op for op in body if op.name in ("oar.matmul", "oar.scaled_matmul")), None)


def _obstacle(kernel: ir.Operation, matmul: ir.Operation, ranges: Ranges) -> str | None:
    if is_fallback(kernel):
        return "it falls back to the CPU"
    if dtypes.widened(tensors.dtype(matmul.result)) not in (dtypes.F32, dtypes.F64, dtypes.I32):
        return f"it sums in {tensors.dtype(matmul.result)}"
    if not ranges.at_most(1, sizes.product(tensors.shape(matmul.result)[:-1])):
        return "it may have no rows"
    return None


class _CheckedKernel:
    def __init__(
        self, kernel: ir.Operation, matmul: ir.Operation, truncates: bool, names: Iterator[str]
    ) -> None:
        self._kernel, self._name = kernel, attribute(kernel, "sym_name")
        matmul = _with_wide_sums(matmul)
        sums, results = matmul.result, returned(kernel)

        def part(name: str, wanted: Sequence[ir.Value], *stored: ir.Value) -> Part:
            # From the last, as the kernel was built, so that its checks keep their numbers.
            return build_part(
                name, kernel, lambda read: list(map(read, wanted[::-1]))[::-1], stored, wanted
            )

        if sums in results or _keeps_order(sums):
            self._work = [part(self._name, results if sums in results else [sums, *results])]
        else:
            self._work = [part(self._name, [sums]), part(next(names), results, sums)]
        self._checks = build_checks(kernel, matmul, ErrorBound.of(matmul, truncates), names)

    def replace(self, launch: ir.Operation, turn: tuple[int, int] | None) -> None:
        known = dict(zip(operations.body(self._kernel).arguments, launch.operands, strict=True))
        with ir.InsertionPoint(launch), launch.location:
            for part in self._work:
                attributes = operations.attributes_of(launch)
                part.launch(
                    known, attributes if part.check_count else {**attributes, "checks": None}
                )
        if turn:
            source = Source.of(launch.location)
            check = {"kind": "checksum", "where": f"{self._name}, for {operations.where(launch)}"}
            place = Source(source.layer, "checksum", source.file, source.line)
            with ir.InsertionPoint(launch), place.location():
                for part in self._checks:
                    checks = [check] * part.check_count or None
                    part.launch(known, {"checks": checks, corruption.TURN: turn})
                pipelining.wait_for(known[self._checks[-1].results[0]])
        for old, name in zip(launch.results, returned(self._kernel), strict=True):
            old.replace_all_uses_with(known[name])
        launch.erase()

    def erase_original(self) -> None:
        self._kernel.erase()


def _with_wide_sums(matmul: ir.Operation) -> ir.Operation:
    """Rounding them to a narrow float would hide errors that matter."""
    shape, narrow = tensors.describe_type(matmul.result.type)
    if dtypes.widened(narrow) == narrow:
        return matmul
    with ir.InsertionPoint(matmul), matmul.location:
        sums = operations.rebuild(matmul, list(matmul.operands), shape, dtypes.widened(narrow))
        matmul.result.replace_all_uses_with(ops.cast(sums, narrow))
    matmul.erase()
    wide: ir.Operation = sums.owner.operation
    return wide


def _keeps_order(sums: ir.Value) -> bool:
    """Whether the epilogue visits all of them in row-major order, and so can store them."""
    derived = {sums}
    for op in operations.ops_in(sums.owner.operation.block)[:-1]:
        if not derived.isdisjoint(op.operands):
            if kind_of(op) != Kind.ELEMENTWISE and op.name != "oar.reshape":
                return False
            derived.add(op.result)
    return True
