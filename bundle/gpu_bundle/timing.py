"""Times a program beside its peers, once it has given the right result at that size."""

from __future__ import annotations

import itertools
import statistics
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from gpu_bundle.comparison import by_name
from gpu_bundle.declarations import Procedure, Program, Sizes, Tensors
from gpu_bundle.installation import Failure
from gpu_bundle.procedures import poison_next_outputs
from gpu_bundle.subject import NARROW_TYPES, Subject, with_floats_in

# It takes the number of the set of inputs to use.
Call = Callable[[int], object]
Peer = Callable[[Subject, Sequence[Tensors]], Call]

_INPUT_SETS = 3
# Contenders take turns, and the difference between a contender's rounds shows the noise.
_ROUNDS = 2
_WARM_UPS, _FEWEST_SAMPLES, _ROUND_SECONDS = 4, 7, 0.15
# Many times the cache, and more than half a millisecond's reading.
_SWEEP_BYTES = 2 << 30


@dataclass(frozen=True)
class Timing:
    """`goal` is the least share of the first peer's speed that Oarlock should have."""

    # A program is another of Oarlock's, with the same inputs and weights.
    peers: Mapping[str, Peer | Program]
    goal: float | None = None
    # "kernels" is the GPU's time between events, and "call" the host's until the result is ready.
    clock: Literal["kernels", "call"] = "kernels"
    # Floating-point operations. Without them, the rate of kernels is in bytes read and written.
    operations: int = 0
    # The least TFLOP/s that Oarlock should reach.
    rate_goal: float | None = None
    # Only the kernels whose names start so are on Oarlock's clock.
    counted: str = ""
    # The bytes of the weights, which are read as the inputs are.
    weight_bytes: int = 0
    # In the place of comparing one call's outputs with the reference.
    check: Procedure | None = None

    def __call__(self, subject: Subject, calls: Sequence[Sizes]) -> dict[str, Any]:
        (sizes,) = calls
        device = subject.installation.torch_device
        drawn = [subject.draw(sizes, device) for _ in range(_INPUT_SETS)]
        if self.check:
            self.check(subject, calls)
        else:
            poison_next_outputs(subject, drawn[1])
            subject.verify(subject.model(**drawn[0]), drawn[0])

        clocks = _Clocks(subject)
        samplers = {"Oarlock": clocks.of_oarlock(subject.model, drawn, self.clock, self.counted)}
        problems = []
        for name, peer in self.peers.items():
            # What can be measured is worth having, even if a peer is broken.
            try:
                if isinstance(peer, Program):
                    samplers[name] = clocks.of_oarlock(subject.load(peer), drawn, self.clock)
                    continue
                call = peer(subject, drawn)
                for number in range(_WARM_UPS):
                    call(number % _INPUT_SETS)
                samplers[name] = clocks.of_peer(call, self.clock)
            except Exception as error:
                traceback.print_exc()
                problems.append(f"{name} failed with {type(error).__name__}: {error}")

        duration = 0 if subject.installation.manifest.is_small else _ROUND_SECONDS
        rounds = [{n: _median(s, duration) for n, s in samplers.items()} for _ in range(_ROUNDS)]
        figures = self._figures(rounds, _bytes_moved(subject, drawn[0]) + self.weight_bytes)
        figures["profile"] = clocks.profile(subject.model, drawn[0])
        if problems:
            raise Failure("\n".join(problems), figures)
        return figures

    def _figures(self, rounds: list[dict[str, float]], moved: int) -> dict[str, Any]:
        times = {name: [each[name] for each in rounds] for name in rounds[0]}
        seconds = {name: statistics.mean(values) for name, values in times.items()}
        first = seconds.get(next(iter(self.peers)))
        speed = None if first is None else first / seconds["Oarlock"]
        rate = self.operations / seconds["Oarlock"] / 1e12
        return {
            "clock": self.clock,
            "seconds": seconds,
            "rounds": times,
            "spread": max(max(values) / min(values) - 1 for values in times.values()),
            "operations": self.operations,
            "bytes": moved,
            "speed": speed,
            "goal": self.goal,
            "goal_met": None if speed is None or self.goal is None else speed >= self.goal,
            "rate_goal": self.rate_goal,
            "rate_goal_met": None if self.rate_goal is None else rate >= self.rate_goal,
        }


def _median(sample: Callable[[int], float], duration: float) -> float:
    numbers = itertools.cycle(range(_INPUT_SETS))
    for _ in range(_WARM_UPS):
        sample(next(numbers))
    samples: list[float] = []
    end = time.perf_counter() + duration
    while len(samples) < _FEWEST_SAMPLES or time.perf_counter() < end:
        samples.append(sample(next(numbers)))
    return statistics.median(samples)


class _Clocks:
    """Makes functions that time one call.

    Kernels are timed behind a sweep of memory. That empties the cache, and keeps the GPU busy until
    the events and the launches are all queued, so that neither side pays for its host code.
    """

    def __init__(self, subject: Subject) -> None:
        self._has_gpu = subject.installation.torch_device == "cuda"
        self._swept = torch.ones(_SWEEP_BYTES // 4, device="cuda") if self._has_gpu else None

    def of_oarlock(
        self, model: Any, drawn: Sequence[Tensors], clock: str, counted: str = ""
    ) -> Callable[[int], float]:
        def by_kernels(number: int) -> float:
            profile = self.profile(model, drawn[number])
            laps = [lap for kernel, lap in profile.items() if kernel.startswith(counted)]
            if not laps:
                raise Failure(f"none of the kernels {', '.join(profile)} starts with {counted}")
            return sum(laps)

        if clock == "call":
            return self.of_peer(lambda number: model(**drawn[number]), clock)
        return by_kernels

    def profile(self, model: Any, inputs: Tensors) -> dict[str, float]:
        """By kernel, from events on the runtime's own stream, which waits for the sweep."""
        self._sweep()
        seconds: dict[str, float] = {}
        for kernel, _, lap in model._profile(**inputs):
            seconds[kernel] = seconds.get(kernel, 0) + lap
        return seconds

    def of_peer(self, call: Call, clock: str) -> Callable[[int], float]:
        def by_events(number: int) -> float:
            event: Any = torch.cuda.Event
            start, end = event(enable_timing=True), event(enable_timing=True)
            self._sweep()
            start.record()
            call(number)
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) / 1000

        def by_host(number: int) -> float:
            self._synchronize()
            start = time.perf_counter()
            call(number)
            self._synchronize()
            return time.perf_counter() - start

        return by_events if clock == "kernels" and self._has_gpu else by_host

    def _sweep(self) -> None:
        if self._swept is not None:
            self._swept.sum()

    def _synchronize(self) -> None:
        if self._has_gpu:
            torch.cuda.synchronize()


def _bytes_moved(subject: Subject, inputs: Tensors) -> int:
    """The fewest: each input read once, and each output written once."""
    return sum(x.nbytes for x in (*inputs.values(), *by_name(subject.model(**inputs)).values()))


def copy(subject: Subject, drawn: Sequence[Tensors]) -> Call:
    """A copy on the device that reads and writes as many bytes as the program must."""
    words = _bytes_moved(subject, drawn[0]) // 8
    source = torch.randn(words, device=subject.installation.torch_device)
    destination = torch.empty_like(source)
    return lambda _: destination.copy_(source)


def eager(subject: Subject, drawn: Sequence[Tensors]) -> Call:
    """PyTorch itself, and so cuBLAS or cuDNN, in the program's precision."""
    module, given = _in_pytorch(subject, drawn)
    return lambda number: module(**given[number])


def compiled(subject: Subject, drawn: Sequence[Tensors], mode: str = "default") -> Call:
    module, given = _in_pytorch(subject, drawn)
    torch.compiler.reset()
    forward = torch.compile(module, mode=mode, dynamic=False)
    return lambda number: forward(**given[number])


def compiled_with_graphs(subject: Subject, drawn: Sequence[Tensors]) -> Call:
    from torch._dynamo.utils import counters

    counters.clear()
    forward = compiled(subject, drawn, "reduce-overhead")

    def call(number: int) -> object:
        torch.compiler.cudagraph_mark_step_begin()  # type: ignore[no-untyped-call]
        return forward(number)

    call(0)
    print("torch.compile's counters:", {name: dict(each) for name, each in counters.items()})
    if subject.installation.torch_device == "cuda" and counters["inductor"]["cudagraph_skips"]:
        raise Failure("it left out the CUDA graphs; the log says why")
    return call


def _in_pytorch(
    subject: Subject, drawn: Sequence[Tensors]
) -> tuple[torch.nn.Module, Sequence[Tensors]]:
    precision, device = subject.program.precision, torch.device(subject.installation.torch_device)
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    if precision not in ("bf16", "f16"):
        return subject.module_in(device, torch.float32), drawn
    dtype = NARROW_TYPES[precision]
    return subject.module_in(device, dtype), [with_floats_in(dtype, inputs) for inputs in drawn]
