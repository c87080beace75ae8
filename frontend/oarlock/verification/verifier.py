"""Follows one compilation, and checks each step against the one before."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from oarlock.in_process.scratch import load_contents
from oarlock.verification import errors
from oarlock.verification.against_pytorch import check_import
from oarlock.verification.calls import Call, step_call, users_inputs
from oarlock.verification.errors import Difference, Tolerance
from oarlock.verification.excerpts import whole
from oarlock.verification.findings import DivergenceError, Excerpt
from oarlock.verification.interpreting import STATE, WRITTEN, Results, has_derivatives, interpret
from oarlock.verification.kernels import KernelChecker
from oarlock.verification.narrowing import Narrowing
from oarlock.verification.non_finite import any_result, has_infinity, has_nan, trace_origin
from oarlock_compiler.artifact.plan import Contents
from oarlock_compiler.features import corruption
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.kernels.form_kernels import FormKernels
from oarlock_compiler.passes.sharding.partition import Partition
from oarlock_compiler.passes.training.apply_optimizer import ApplyOptimizer
from oarlock_compiler.passes.training.request_gradients import RequestGradients
from oarlock_compiler.passes.training.select_loss import SelectLoss
from oarlock_dialects import operations
from oarlock_dialects.dtypes import Array
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import MAIN, STEP, Program
from oarlock_dialects.scopes import has_control_flow
from oarlock_runtime import Error

if TYPE_CHECKING:
    from oarlock.torch_import.witness import Witness

# On a reproducer: the pass before which it was cut out.
NEXT_PASS = "oar.next_pass"
# The first pass that an excerpt of a kernel needs.
_KERNELS_START = "refuse-ops"
# These change which results a training step has.
_MAKING_A_STEP = (SelectLoss, RequestGradients, ApplyOptimizer, Partition)
# A rounding that leaves this relative RMS error has kept nothing of the model.
_MOST_ROUNDING = 0.5
# Once results are known to move by some amount under rounding, they may move this many times that.
_SENSITIVITY_MARGIN = 4

# Gets a step's name, and what was found.
Report = Callable[[str, str], None]


class Verifier:
    """Each method raises `DivergenceError` at the first fault."""

    def __init__(self, call: Call, report: Report, tolerance: float | None = None) -> None:
        self._calls, self._report = {MAIN: call}, report
        self._results: dict[str, Results] = {}
        self._least_bound = tolerance or 0.0
        self._formed: Program | None = None
        self._waits_for: str | None = None
        self._first: Results = {}

    def start(
        self, program: Program, witness: Witness | None, expected: Mapping[str, Array]
    ) -> None:
        """`expected` holds outputs that PyTorch has given before."""
        if corruption.period_of(program):
            raise CompileError(
                "verify compares each kernel with the model's own ops, so it takes no "
                "--detect-corruption; the checks change no result"
            )
        call, self._waits_for = self._calls[MAIN], program.get(NEXT_PASS)
        theirs: Results = {name: [data] for name, data in expected.items()}
        if witness:
            theirs, count = check_import(program, call, witness)
        self._results[MAIN] = ours = interpret(program, call)
        difference = errors.compare_all(ours, theirs, self._tolerance(program))
        if witness:
            self._allow_for(difference)
            self._report("import", f"{_error(difference)} against PyTorch, {count} ops compared")
        elif difference.is_too_large:
            details = {"result": _describe(difference)}
            excerpt = dataclasses.replace(whole(program, call), expected=expected)
            raise DivergenceError("The import differs from PyTorch.", details, excerpt)
        else:
            self._report("import", "the interpreter is the reference: there is no PyTorch model")
        if any_result(has_nan, ours):
            occasion = "in PyTorch too" if witness else "before any pass"
            raise trace_origin(program, call, has_nan, occasion)
        self._first, self._source = ours, program.copy()
        self._follow_step(program, has_appeared=False)

    def apply(self, step: Pass, program: Program) -> None:
        """Runs a pass in the pipeline's place."""
        if self._waits_for not in (None, step.name):
            return
        self._waits_for = None
        if self._formed is not None:
            step.apply(program)
            return
        before = program.text()
        step.apply(program)
        if isinstance(step, FormKernels):
            self._formed = program.copy()
        if program.text() != before:
            self._check_pass(step, Program(Program.parse(before).module, program.weights), program)

    def finish(self, program: Program, contents: Contents) -> None:
        if self._formed is None:
            raise CompileError(
                "the pipeline formed no kernels; start from the stage import or graph"
            )
        checker = KernelChecker(self._formed, program, contents)
        try:
            for call in self._calls.values():
                checker.check(call)
        except DivergenceError as found:
            found.excerpt.program.set(NEXT_PASS, _KERNELS_START)
            raise
        counts = f"{len(checker.kernels)} kernels, in {checker.launches} launches"
        self._report("kernels", f"{checker.error:.1e} over {counts}")
        if program.mesh():
            self._report("artifact", "not run, since it needs its ranks")
        else:
            self._check_artifact(self._formed, contents)

    def _tolerance(self, program: Program) -> Tolerance:
        own = Tolerance.of(
            op for f in program.functions().values() for op in operations.nested_ops(f)
        )
        return Tolerance(max(own.bound, self._least_bound), own.ties, has_float_ties=False)

    def _allow_for(self, rounding: Difference) -> None:
        if rounding.error < float("inf"):
            self._least_bound = max(self._least_bound, _SENSITIVITY_MARGIN * rounding.error)

    def _check_pass(self, step: Pass, before: Program, after: Program) -> None:
        if after.mesh():
            # The ranks' caches cannot be made up from a whole one.
            self._calls.pop(STEP, None)
        found = []
        for name, call in self._calls.items():
            old, tolerance = self._results[name], self._tolerance(before)
            try:
                self._results[name] = new = interpret(after, call)
                if isinstance(step, _MAKING_A_STEP):
                    old, new = _in_common(old, new)
                elif step.rounds:
                    # A recipe may add states, for its scales and its random numbers.
                    new = {key: x for key, x in new.items() if key in old or "#" not in key}
                difference = errors.compare_all(new, old, tolerance)
            except CompileError as error:
                new, difference = {}, Difference(float("inf"), True, f"it fails: {error}")
            if step.rounds and new.keys() == old.keys():
                self._check_rounding(step, before, after, call, old, new)
                self._allow_for(difference)
            elif difference.is_too_large:
                raise _wrong_pass(step, before, call, tolerance, difference)
            found.append(difference)
        self._follow_step(after, has_appeared=True)
        worst = errors.worst(found)
        note = ", which is its rounding" if step.rounds and worst.error else ""
        self._report(step.name, _error(worst) + note)

    def _check_rounding(
        self, step: Pass, before: Program, after: Program, call: Call, old: Results, new: Results
    ) -> None:
        for test in (has_nan, has_infinity):
            if any_result(test, new) and not any_result(test, old):
                raise trace_origin(after, call, test, f"after the pass {step.name}")
        for name, parts in old.items():
            if (rms := errors.relative_rms(new[name][0], parts[0])) > _MOST_ROUNDING:
                details = {
                    "result": f"{name} has a relative RMS error of {rms:.2f}",
                    "remedy": "compile with --calibrate, which finds the layers to keep wide",
                }
                headline = f"The pass {step.name} rounds away the model's results."
                raise DivergenceError(
                    headline, details, _resuming(whole(before, call), step), step.flag()
                )

    def _follow_step(self, program: Program, has_appeared: bool) -> None:
        """On a prompt, generation's step must give the plain call's last logits."""
        if STEP in self._results or len(program.entry_points()) < 2 or program.mesh():
            return
        plain = self._calls[MAIN]
        last = {"logits": [self._results[MAIN]["logits"][0][:, -1].astype("float32")]}
        prompted = interpret(program, step_call(program, plain, is_prompt=True))
        difference = errors.compare_all(prompted, last, self._tolerance(program))
        if difference.is_too_large:
            culprit = "The pass derive-step is wrong" if has_appeared else "The module is wrong"
            headline = f"{culprit}: @{STEP} differs from the plain call."
            raise DivergenceError(
                headline, {"result": _describe(difference)}, whole(program, plain)
            )
        self._calls[STEP] = step_call(program, plain, is_prompt=False)
        self._results[STEP] = interpret(program, self._calls[STEP])

    def _check_artifact(self, formed: Program, contents: Contents) -> None:
        call = self._calls[MAIN]
        inputs = {name: call.inputs[name].copy() for name in users_inputs(formed)}
        expected = {n: x for n, x in self._results[MAIN].items() if not n.startswith(STATE)}
        try:
            outputs = load_contents(contents)._run(inputs)
            outputs |= {WRITTEN + name: data for name, data in inputs.items()}
            actual: Results = {name: [data] for name, data in outputs.items()}
            difference = errors.compare_all(actual, expected, self._tolerance(formed))
        except Error as error:
            difference = Difference(float("inf"), True, f"it fails: {error}")
        if difference.is_too_large:
            details = {
                "result": _describe(difference),
                "suspects": "the stage plan, the device, or kernels' roundings that add up",
            }
            headline = "Each kernel is right alone, but the artifact is wrong."
            raise DivergenceError(headline, details, whole(self._source, call))
        overall = errors.compare_all(*_in_common(actual, self._first), self._tolerance(formed))
        self._report("artifact", f"{_error(difference)}, and {_error(overall)} against the import")


def _in_common(old: Results, new: Results) -> tuple[Results, Results]:
    names = old.keys() & new.keys()
    return {name: old[name] for name in names}, {name: new[name] for name in names}


def _wrong_pass(
    step: Pass, before: Program, call: Call, tolerance: Tolerance, difference: Difference
) -> DivergenceError:
    details, excerpt = {"result": _describe(difference)}, whole(before, call)
    can_cut = not (before.mesh() or has_derivatives(before) or has_control_flow(before.main()))
    if can_cut and (found := Narrowing(before, step, call, tolerance).smallest()):
        excerpt, op, local = found
        details = {"in": operations.where(op), "result": local.description}
    return DivergenceError(
        f"The pass {step.name} is wrong.", details, _resuming(excerpt, step), step.flag()
    )


def _resuming(excerpt: Excerpt, step: Pass) -> Excerpt:
    excerpt.program.set(NEXT_PASS, step.name)
    return excerpt


def _describe(difference: Difference) -> str:
    return f"of {difference.name}, " * bool(difference.name) + difference.description


def _error(difference: Difference) -> str:
    return f"{difference.error:.1e}" if difference.error else "exact"
