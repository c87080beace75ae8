"""Compiles cases into one artifact, runs it, and judges each of them."""

from __future__ import annotations

import json
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import safetensors.numpy

from oarlock.conformance.cases import CASES
from oarlock.conformance.cases.drafting import CALLS, Batch, Draft, Sizes, describe_sizes
from oarlock.conformance.comparison import Match, difference
from oarlock.conformance.outcomes import FailureError, Outcome, Status, Subject
from oarlock.conformance.workers import doing
from oarlock.in_process.scratch import fix_weights
from oarlock_compiler.artifact.plan import Contents
from oarlock_compiler.artifact.writer import write_artifact
from oarlock_compiler.driver import pipeline
from oarlock_dialects.dtypes import Array
from oarlock_dialects.interpreter import Interpreter
from oarlock_dialects.program import Program, output_names
from oarlock_runtime import Error, load


def compile_copy(original: Program, subject: Subject, binds: bool = False) -> Contents:
    program = original.copy()
    if not binds:
        fix_weights(program)
    return pipeline.compile_program(
        program, subject.target, progress=lambda step, *_: doing(f"compiling, in {step}", True)
    )


def fallbacks_of(contents: Contents) -> list[dict[str, str]]:
    return list(json.loads(contents.sections["summary"])["fallbacks"])


def run_batch(subject: Subject, names: Sequence[str]) -> Iterator[Outcome]:
    """It raises if the fault cannot be put down to one case. The caller then splits the batch."""
    start, binds = time.monotonic(), names[0].startswith("models/")
    batch = Batch.of([CASES[name] for name in names])
    contents = compile_copy(batch.program, subject, binds)
    failures: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as folder:
        write_artifact(contents, artifact := Path(folder, "cases.oar"))
        trial = _Trial(batch, batch.program, artifact, subject, failures)
        for call in CALLS:
            trial.compare(call)
        trial.spring_traps()
        trial.close()
        weights = {w.name: w.data({}, seed=1) for draft in batch.drafts for w in draft.weights}
        if binds and weights:
            safetensors.numpy.save_file(weights, checkpoint := Path(folder, "other.safetensors"))
            rebound = Program(batch.program.module, weights)
            trial = _Trial(batch, rebound, artifact, subject, failures, checkpoint)
            trial.compare(CALLS[0], "with weights bound from a checkpoint, ")
            trial.close()

    seconds, fallbacks = (time.monotonic() - start) / len(names), fallbacks_of(contents)
    for name in names:
        yield judge(name, failures.get(name), fallbacks, seconds)


def judge(
    name: str, failure: str | None, fallbacks: Sequence[Mapping[str, str]], seconds: float
) -> Outcome:
    reasons = (f"{f['op']}: {f['reason']}" for f in fallbacks if name in f["where"].split())
    fell_back = "; ".join(dict.fromkeys(reasons))
    if failure is None:
        return Outcome(name, Status.UNSUPPORTED if fell_back else Status.PASSED, fell_back, seconds)
    note = f"\nsome of it ran on the CPU: {fell_back}" if fell_back else ""
    return Outcome(name, Status.FAILED, failure + note, seconds)


class _Trial:
    """The loaded artifact beside the interpreter. Each case's first failure goes to `failures`."""

    def __init__(
        self,
        batch: Batch,
        reference: Program,
        artifact: Path,
        subject: Subject,
        failures: dict[str, str],
        checkpoint: Path | None = None,
    ) -> None:
        self._batch, self._interpreter, self._failures = batch, Interpreter(reference), failures
        doing("loading the artifact" + " with a checkpoint" * bool(checkpoint))
        self._model = load(artifact, subject.device, weights=checkpoint)

    def close(self) -> None:
        doing("freeing the model")
        del self._model

    def compare(self, call: Sizes, occasion: str = "") -> None:
        occasion += f"at {describe_sizes(call)}"
        ours = self._batch.arguments(call)
        theirs = {name: array.copy() for name, array in ours.items()}
        doing(f"running {occasion}")
        try:
            actual = self._model._run(ours)
        except Error as error:
            raise FailureError(f"{occasion} the call failed: {error}") from None
        doing("running the interpreter", True)
        results = self._interpreter(*theirs.values())
        expected = dict(zip(output_names(self._batch.program.main()), results, strict=True))
        for draft in self._batch.drafts:
            if found := _first_difference(draft, actual | ours, expected | theirs):
                self._failures.setdefault(draft.case.name, f"{occasion}, {found}")

    def spring_traps(self) -> None:
        """A failed call may spoil state, so nothing is compared after it."""
        traps = [(draft.case.name, trap) for draft in self._batch.drafts for trap in draft.traps]
        for name, trap in traps:
            arguments = self._batch.arguments(CALLS[0])
            arguments[trap.input].reshape(-1)[-1] = trap.value
            occasion = f"with {trap.value} as the last element of {trap.input.partition(':')[2]}"
            doing(f"running {name} {occasion}")
            message = self._failure_of(arguments)
            if message is None or trap.message not in message or name not in message.split():
                got = "it succeeded" if message is None else f"it failed with {message!r}"
                wanted = f"{occasion}, the call must fail with {trap.message!r}, but {got}"
                self._failures.setdefault(name, wanted)
        doing("running again after a failed check")
        if traps and (message := self._failure_of(self._batch.arguments(CALLS[0]))):
            raise FailureError(f"after a failed check, a valid call failed too: {message}")

    def _failure_of(self, arguments: Mapping[str, Array]) -> str | None:
        try:
            self._model._run(arguments)
        except Error as error:
            return str(error)
        return None


def _first_difference(
    draft: Draft, actual: Mapping[str, Array], expected: Mapping[str, Array]
) -> str | None:
    """Inputs count too: the call must change them only as the program says."""
    matches = dict.fromkeys(draft.outputs, draft.case.match)
    matches |= {tensor.name: Match.EXACT for tensor in draft.inputs.values()}
    for name, match in matches.items():
        if found := difference(actual[name], expected[name], match):
            return f"in {name.partition(':')[2]}: {found}"
    return None
