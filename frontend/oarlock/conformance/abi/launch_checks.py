"""Programs, launches and faults, on a kernel that the backend has compiled."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from ctypes import c_double, c_void_p
from typing import Any

import numpy as np

from oarlock.conformance.abi import structures
from oarlock.conformance.abi.bench import (
    Bench,
    check,
    in_threads,
    must_fail,
    pattern,
    require_bytes,
)
from oarlock.conformance.abi.device import Queue, part
from oarlock.conformance.abi.probes import Probe
from oarlock.conformance.cases.drafting import CALLS, Sizes, describe_sizes
from oarlock.conformance.comparison import difference
from oarlock.conformance.outcomes import FailureError
from oarlock_compiler.artifact.plan import Weight
from oarlock_dialects.dtypes import Array

_OUTPUT = ("output", 0)
_MARGIN = 256


class ProbeCall:
    """The memories of one call. Each lies between margins, which no launch may touch."""

    def __init__(self, probe: Probe, queue: Queue, program: c_void_p, call: Sizes) -> None:
        self._probe, self._queue, self._program, self._call = probe, queue, program, call
        # The least alignment that the chip has asked for.
        self._start = probe.alignment * (2 * (_MARGIN // probe.alignment) + 1)
        counts = probe.byte_counts(call)
        self._wholes = {
            key: queue.holding(pattern(self._start + count + _MARGIN))
            for key, count in counts.items()
        }
        self._memories = {key: part(self._wholes[key], self._start, counts[key]) for key in counts}
        for number, weight in enumerate(probe.contents.weights):
            assert isinstance(weight, Weight)
            self._store(("weight", number), weight.data)

    def _store(self, key: tuple[str, int], data: Array) -> None:
        if key in self._memories and data.size:
            self._queue.upload(np.array(data, order="C"), self._memories[key])

    def arguments(self, seed: int = 0) -> dict[str, Array]:
        return {tensor.name: tensor.data(self._call, seed) for tensor in self._probe.batch.inputs}

    def submit(self, arguments: Mapping[str, Array], timing: Any = None) -> list[c_double]:
        for number, data in enumerate(arguments.values()):
            self._store(("input", number), data)
        return self._probe.submit(self._queue, self._program, self._call, self._memories, timing)

    def fetch(self) -> Array:
        return self._queue.download(self._memories[_OUTPUT])

    def judge(self, fetched: Array, expected: Array, occasion: str = "") -> None:
        actual = fetched.view(expected.dtype).reshape(expected.shape)
        if found := difference(actual, expected, self._probe.batch.drafts[0].case.match):
            raise FailureError(f"{self._title}{occasion}: {found}")

    def run(self, seed: int = 0) -> None:
        self.submit(arguments := self.arguments(seed))
        fetched = self.fetch()
        self._queue.finish()
        self.judge(fetched, self._probe.expected(arguments))

    def check_margins(self) -> None:
        for key, whole in self._wholes.items():
            actual, expected = self._queue.read(whole), pattern(whole.size)
            within = slice(self._start, whole.size - _MARGIN)
            expected[within] = actual[within]
            require_bytes(actual, expected, f"given {key[0]} {key[1]}, {self._title}", within)

    @property
    def _title(self) -> str:
        return f"a `launch` of {self._probe.name} at {describe_sizes(self._call)}"


@contextlib.contextmanager
def loaded(bench: Bench, can_fail: bool = False) -> Iterator[tuple[Probe, Queue, c_void_p]]:
    probe = bench.probe(can_fail)
    with bench.library.open() as device, probe.load(device) as program, device.queue() as queue:
        yield probe, queue, program


@check("launch.buffers")
def _buffers(bench: Bench) -> None:
    """At offsets in their allocations, and with tails."""
    with loaded(bench) as parts:
        for sizes in (call for call in CALLS if all(call.values())):
            call = ProbeCall(*parts, sizes)
            call.run()
            call.check_margins()


@check("ordering.launches")
def _ordering(bench: Bench) -> None:
    with loaded(bench) as (probe, queue, program):
        call, turns = ProbeCall(probe, queue, program, CALLS[3]), []
        for seed in range(8):
            call.submit(arguments := call.arguments(seed))
            turns.append((call.fetch(), arguments))
        queue.finish()
        for turn, (fetched, arguments) in enumerate(turns):
            call.judge(fetched, probe.expected(arguments), f", as turn {turn} of 8 in one queue")


@check("threads.launches")
def _threads(bench: Bench) -> None:
    """Contexts share their model's program."""
    with loaded(bench) as (probe, first, program), contextlib.ExitStack() as stack:
        queues = [stack.enter_context(first.device.queue()) for _ in range(4)]
        calls = [ProbeCall(probe, queue, program, CALLS[3]) for queue in queues]
        arguments = [call.arguments(seed) for seed, call in enumerate(calls)]
        expected = [probe.expected(given) for given in arguments]

        def work(thread: int) -> None:
            for turn in range(20):
                choice = (thread + turn) % len(calls)
                calls[thread].submit(arguments[choice])
                fetched = calls[thread].fetch()
                queues[thread].finish()
                calls[thread].judge(fetched, expected[choice], ", in one of 4 threads")

        in_threads(len(calls), work)


@check("launch.timed")
def _timed(bench: Bench) -> None:
    timing = bench.library.extension("timing")
    with loaded(bench) as (probe, queue, program):
        call = ProbeCall(probe, queue, program, CALLS[3])
        times = call.submit(arguments := call.arguments(), timing)
        fetched = call.fetch()
        queue.finish()
        call.judge(fetched, probe.expected(arguments), ", by `timed_launch`")
        if not all(0 <= seconds.value < 600 for seconds in times):
            raise FailureError(f"`timed_launch` stored {[time.value for time in times]} seconds")


@check("errors.fault")
def _fault(bench: Bench) -> None:
    """A failed check shows once, and only on its own queue."""
    with loaded(bench, can_fail=True) as (probe, queue, program), queue.device.queue() as other:
        call, trap = ProbeCall(probe, queue, program, CALLS[0]), probe.batch.drafts[0].traps[0]
        arguments = call.arguments()
        arguments[trap.input].reshape(-1)[-1] = trap.value
        call.submit(arguments)
        ProbeCall(probe, other, program, CALLS[0]).run()
        if (code := queue.synchronize()[0]) != 1:
            raise FailureError(
                f"after {trap.message!r} in {probe.name}, `synchronize` must report the fault "
                f"with code 1, the launch's first scalar, but it reports {code}"
            )
        call.check_margins()
        call.run()


def _refuses(bench: Bench, what: str, status: int | None, **changed: Any) -> None:
    with loaded(bench) as (probe, queue, program):
        with must_fail(f"`load_program` {what}", status), probe.load(queue.device, **changed):
            pass
        ProbeCall(probe, queue, program, CALLS[0]).run()


@check("errors.architecture")
def _architecture(bench: Bench) -> None:
    _refuses(bench, "for another architecture", structures.UNSUPPORTED, architecture="unheard-of")


@check("errors.symbol")
def _symbol(bench: Bench) -> None:
    _refuses(bench, "with a symbol that the code lacks", None, symbols=["unheard_of"])


@check("errors.code")
def _code(bench: Bench) -> None:
    _refuses(bench, "of random bytes", None, data=pattern(1000).tobytes())


@check("program.empty")
def _no_kernels(bench: Bench) -> None:
    """A model of nothing but copies, or one that falls back whole, has no kernels."""
    with loaded(bench) as (probe, queue, program):
        with probe.load(queue.device, symbols=[]):
            pass
        ProbeCall(probe, queue, program, CALLS[0]).run()
