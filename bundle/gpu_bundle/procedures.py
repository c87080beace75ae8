"""The ways in which a case checks its program from Python."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpu_bundle.comparison import by_name, to_numpy
from gpu_bundle.declarations import Sizes, Tensors
from gpu_bundle.installation import Failure
from gpu_bundle.subject import Subject

# In the GPU's cycles: some tens of milliseconds.
_DELAY = 50_000_000
# In the last place of an f32, as docs/architecture.md promises.
_MOST_UNITS = 5


def from_the_host(subject: Subject, calls: Sequence[Sizes]) -> dict[str, Any]:
    """NumPy in and out. Each call is made twice, since a race seldom gives the same bits."""
    for sizes in calls:
        inputs = subject.draw(sizes)
        arrays = {name: to_numpy(x) for name, x in inputs.items()}
        first = by_name(subject.model(**arrays))
        subject.verify(first, inputs)
        for name, again in by_name(subject.model(**arrays)).items():
            if not torch.equal(again, first[name]):
                count = int((again != first[name]).sum())
                raise Failure(f"{name}: a second call changed {count} elements; suspect a race")
    return {}


def to_the_last_places(subject: Subject, calls: Sequence[Sizes]) -> dict[str, Any]:
    """Functions of one f32, on ordinary magnitudes and on bit patterns from the whole range."""
    for sizes in calls:
        (x,) = subject.draw(sizes).values()
        x *= torch.tensor([1, 4, 40, 0]).repeat(len(x) // 4)
        x[3::4] = torch.randint(-(2**31), 2**31, [len(x) // 4]).int().view(torch.float32)
        x[:2] = torch.tensor([torch.inf, -torch.inf])
        found = by_name(subject.model(x.numpy()))
        for name, exact in subject.expected({"x": x}).items():
            rounded, is_finite = exact.float(), exact.float().isfinite()
            if not torch.allclose(found[name][~is_finite], rounded[~is_finite], equal_nan=True):
                raise Failure(f"{name} is not infinite or NaN where it should be")
            unit = np.spacing(rounded[is_finite].abs().numpy() / 2) * 2
            units = np.max((found[name] - exact)[is_finite].abs().numpy() / unit)
            if not units <= _MOST_UNITS:
                raise Failure(f"{name} is off by {units:.3g} units in the last place")
            subject.worst_error = max(subject.worst_error, float(units) / _MOST_UNITS)
    return {}


def on_the_device(subject: Subject, calls: Sequence[Sizes]) -> dict[str, Any]:
    """Outputs are read only after the last call, so none may have been overwritten."""
    device = subject.installation.torch_device
    for sizes in calls[:4]:
        poison_next_outputs(subject, subject.draw(sizes, device))
    drawn = [subject.draw(sizes, device) for sizes in calls]
    for inputs, outputs in [(inputs, subject.model(**inputs)) for inputs in drawn]:
        for name, output in by_name(outputs).items():
            if output.device.type != device:
                raise Failure(f"{name} is on {output.device}, but the inputs were on {device}")
        subject.verify(outputs, inputs)
    return {}


def poison_next_outputs(subject: Subject, inputs: Tensors) -> None:
    """The runtime uses an output's memory again, and an element that it fails to write shows."""
    for output in by_name(subject.model(**inputs)).values():
        output.fill_(torch.nan if output.is_floating_point() else 1)


def through_views(subject: Subject, calls: Sequence[Sizes]) -> dict[str, Any]:
    """Inputs that kernels cannot read in place, and then some that are on the host."""

    def unaligned(x: torch.Tensor) -> torch.Tensor:
        return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)

    def spaced(x: torch.Tensor) -> torch.Tensor:
        return torch.stack([x, -x], -1)[..., 0]

    def by_columns(x: torch.Tensor) -> torch.Tensor:
        return x.transpose(0, -1).contiguous().transpose(0, -1)

    def broadcast(x: torch.Tensor) -> torch.Tensor:
        return x[..., :1].expand(x.shape)

    for sizes in calls:
        for view in (unaligned, spaced, by_columns, broadcast):
            drawn = subject.draw(sizes, subject.installation.torch_device)
            inputs = {name: view(x) for name, x in drawn.items()}
            print(f"as {view.__name__} views")
            subject.verify(subject.model(**inputs), inputs)
        for name in subject.program.inputs:
            inputs = subject.draw(sizes, subject.installation.torch_device)
            print(f"with {name} on the host")
            subject.verify(subject.model(**inputs | {name: to_numpy(inputs[name])}), inputs)
    return {}


def chained(subject: Subject, calls: Sequence[Sizes]) -> dict[str, Any]:
    """The one output, as the runtime returns it, is the next call's first input."""
    first = next(iter(subject.program.inputs))
    for sizes in calls:
        inputs = subject.draw(sizes, subject.installation.torch_device)
        middle = subject.model(**inputs)
        last = subject.model(**inputs | {first: middle})
        subject.verify(last, inputs | {first: by_name(middle)["output0"]})
    return {}


def behind_pending_work(subject: Subject, calls: Sequence[Sizes]) -> dict[str, Any]:
    """PyTorch has yet to write the inputs, on its default stream and then on another."""
    device = subject.installation.torch_device
    streams: list[Any] = [contextlib.nullcontext()]
    if device == "cuda":
        streams.append(torch.cuda.stream(torch.cuda.Stream()))  # type: ignore[no-untyped-call]
    for sizes in calls:
        for stream in streams:
            with stream:
                inputs = subject.draw(sizes, device)
                # Making a graph or allocating memory might wait for the GPU by chance.
                poison_next_outputs(subject, inputs)
                late = {name: torch.zeros_like(x) for name, x in inputs.items()}
                if device == "cuda":
                    torch.cuda.synchronize()
                    torch.cuda._sleep(_DELAY)  # type: ignore[no-untyped-call]
                for name, x in inputs.items():
                    late[name].copy_(x)
                subject.verify(subject.model(**late), inputs)
    return {}


def in_threads(subject: Subject, calls: Sequence[Sizes]) -> dict[str, Any]:
    drawn, model = [subject.draw(sizes) for sizes in calls], subject.model
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda inputs: model(**inputs), drawn))
    for outputs, inputs in zip(results, drawn, strict=True):
        subject.verify(outputs, inputs)
    return {}


@dataclass(frozen=True)
class Refused:
    """One bad element is an error with these words in it, and the next call is unharmed."""

    input: str
    value: int
    words: str

    def __call__(self, subject: Subject, calls: Sequence[Sizes]) -> dict[str, Any]:
        model = subject.model
        for sizes in calls:
            inputs = subject.draw(sizes)
            bad = np.array(inputs[self.input].numpy())
            bad.flat[-1] = self.value
            try:
                model(**inputs | {self.input: bad})
            except subject.installation.runtime().Error as error:
                if self.words not in str(error):
                    raise Failure(f"the error does not say {self.words!r}: {error}") from None
            else:
                raise Failure(f"{self.value} in {self.input} was not refused")
            subject.verify(model(**inputs), inputs)
        return {}
