"""`oarlock train`."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import signal
import sys
import warnings
from collections.abc import Callable

from oarlock.cli.batches import Batches
from oarlock.cli.call import load_model
from oarlock.cli.destinations import check_output_file, check_output_folder, create_folder
from oarlock.cli.ranks import decide_together, is_first_rank
from oarlock.cli.restarts import Heartbeat
from oarlock.cli.stopping import SIGNALLED, stopping_gently
from oarlock.cli.training_log import TrainingLog
from oarlock_runtime import CorruptResultError, CorruptStateError, Error, Model
from oarlock_runtime._checkpoint_series import is_checkpoint, list_checkpoints


def execute(options: argparse.Namespace) -> int:
    batches = Batches(options.data)
    model = load_model(options, options.seed)
    if model._training is None:
        raise Error(f"{options.artifact} is no training step\nCompile it with --optimizer adamw.")
    batches.check(model.inputs, options.steps, options.repeat)
    if is_first_rank(options):
        _check_destinations(options)
    accumulated = model._training.description["optimizer"].get("accumulation_steps", 1)
    if left_over := options.steps % accumulated:
        warnings.warn(
            f"the weights change once in {accumulated} steps, so the last {left_over} will not "
            "have changed them",
            stacklevel=1,
        )
    session = _Session(options, model, batches)
    session.resume()
    with stopping_gently(session.request_stop):
        status = session.run()
        # A rank that left now could take with it the one that is still reporting.
        decide_together(options, True)
    return status


def _check_destinations(options: argparse.Namespace) -> None:
    if options.checkpoint:
        if is_checkpoint(options.checkpoint):
            raise Error(f"{options.checkpoint} is one checkpoint; give the folder that holds it")
        create_folder(options.checkpoint)
    if options.export and options.export.suffix == ".safetensors":
        check_output_file(options.export, options.data or options.artifact)
    elif options.export:
        check_output_folder(options.export)
    elif not options.checkpoint:
        warnings.warn(
            "the trained weights will not be saved; pass --export DIR or --checkpoint DIR",
            stacklevel=1,
        )


def _schedule(options: argparse.Namespace, peak: float) -> Callable[[int], float]:
    """The learning rate by how many steps have been made. No step has a rate of 0."""

    def rate(position: int) -> float:
        if position < options.warmup:
            return float(peak * (position + 1) / options.warmup)
        done = (position - options.warmup) / (options.steps - options.warmup)
        shares = {None: 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return float(peak * shares[options.decay])

    return rate


class _Session:
    def __init__(self, options: argparse.Namespace, model: Model, batches: Batches) -> None:
        self._options, self._model, self._batches = options, model, batches
        self._heartbeat = Heartbeat(options.heartbeat)
        self._position = 0
        self._stop = 0
        self._rollbacks = 0
        self._schedule = None
        # Before a checkpoint replaces the artifact's rate by that of some step.
        if options.lr is not None or options.warmup or options.decay:
            peak = model.learning_rate if options.lr is None else options.lr
            self._schedule = _schedule(options, peak)

    def resume(self) -> None:
        options = self._options
        if options.checkpoint and decide_together(
            options, bool(list_checkpoints(options.checkpoint))
        ):
            self._position = self._model.load_state(options.checkpoint)
            print(f"Resumed from step {self._position}, in {options.checkpoint}", flush=True)

    def request_stop(self, number: int) -> None:
        self._stop = self._stop or number

    def run(self) -> int:
        """Returns the exit status."""
        options, first = self._options, self._position
        failures, is_spoiled = [], False
        with TrainingLog(first, options.steps, options.log_every) as log:
            try:
                while self._position < options.steps and not self._is_stopping():
                    try:
                        self._step(log)
                    except (CorruptResultError, CorruptStateError) as error:
                        self._roll_back(error, log)
            except BrokenPipeError:
                self.request_stop(signal.SIGPIPE)
            except (CorruptResultError, CorruptStateError) as error:
                failures.append(
                    f"{error}\nThe limit of --rollbacks {options.rollbacks} is reached."
                )
                is_spoiled = isinstance(error, CorruptStateError)
            except Error as error:
                failures.append(f"step {self._position + 1}: {error}")
        # A step that is refused, or meets a bad index, leaves the state as it was.
        if failures and (self._position == first or is_spoiled or self._model._state.is_doubtful):
            raise Error(failures[0] + self._what_is_kept())
        is_finished = self._position >= options.steps
        saved = self._save(self._position > first, is_finished, failures)
        # Only now, since nobody may be reading any more.
        with contextlib.suppress(BrokenPipeError) if failures else contextlib.nullcontext():
            log.flush()
            if not is_finished:
                print(f"Stopped after step {self._position} of {options.steps}")
            print(log.summary() if self._position > first else "Made no step", *saved, sep="\n")
            sys.stdout.flush()
        if failures:
            raise Error("\n".join(failures) + ("" if saved else self._what_is_kept()))
        return 0 if is_finished else SIGNALLED + (self._stop or signal.SIGTERM)

    def _is_stopping(self) -> bool:
        if not self._heartbeat.beat():
            self.request_stop(signal.SIGHUP)
        return decide_together(self._options, bool(self._stop))

    def _step(self, log: TrainingLog) -> None:
        options, model = self._options, self._model
        if self._schedule:
            model.learning_rate = self._schedule(self._position)
        outputs = model._run(self._batches[self._position])
        self._position += 1
        if self._position == options.steps:
            # Saving would too, but by then it is too late to go back.
            model._compare_replicas(everything=True)
        is_due = self._position % options.save_every == 0 and self._position < options.steps
        if options.checkpoint and is_due:
            model.save_state(options.checkpoint, keep=options.keep, wait=False)
        loss, norm = float(outputs["loss"]), float(outputs["gradient_norm"])
        log.add(self._position, loss, norm, model.learning_rate)

    def _roll_back(self, error: Error, log: TrainingLog) -> None:
        """Every rank has the same error."""
        options, remedy = self._options, "making the step again"
        if self._rollbacks == options.rollbacks:
            raise error
        self._rollbacks += 1
        if isinstance(error, CorruptStateError):
            self._model._saver.finish()
            folder = options.checkpoint
            if folder and decide_together(options, bool(list_checkpoints(folder))):
                self._position = self._model.load_state(folder)
                remedy = f"going back to the checkpoint of step {self._position}"
            else:
                self._model, self._position = load_model(options, options.seed), 0
                remedy = "starting over, since there is no checkpoint"
            log.rewind(self._position)
        count = f"rollback {self._rollbacks} of {options.rollbacks}"
        warnings.warn(f"{error}; {remedy} ({count})", stacklevel=1)

    def _save(self, has_trained: bool, is_finished: bool, failures: list[str]) -> list[str]:
        """Returns what was saved, and adds to `failures`. One does not prevent the other."""
        options, model, step = self._options, self._model, self._position
        saved: list[str] = []

        def attempt(write: Callable[[], None], report: str) -> None:
            self._heartbeat.beat()
            try:
                write()
                saved.append(report)
            except Error as error:
                failures.append(str(error))

        if options.checkpoint and has_trained:
            attempt(
                lambda: model.save_state(options.checkpoint, keep=options.keep),
                f"Saved the checkpoint of step {step} in {options.checkpoint}",
            )
        # A run that was cut short replaces earlier weights only if it would otherwise be lost.
        if options.export and (is_finished or (has_trained and not saved)):
            attempt(
                lambda: model.save_weights(options.export),
                f"Wrote the weights of step {step} to {options.export}",
            )
        return saved

    def _what_is_kept(self) -> str:
        if self._position == 0:
            return ""
        self._model._saver.finish()
        folder = self._options.checkpoint
        if folder and (found := list_checkpoints(folder)):
            return f"\nThe newest checkpoint is {os.fspath(found[0])}."
        return "\nNo checkpoint has been saved."
