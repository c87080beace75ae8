"""The terms in which `cases` says what to compile, check and time."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import torch

if TYPE_CHECKING:
    from gpu_bundle.subject import Subject

# A value for each dynamic dimension.
Sizes = Mapping[str, int]
Tensors = dict[str, torch.Tensor]
# Chooses between its arguments: the first for a full bundle, and the second for a small one.
Pick = Callable[[Any, Any], Any]
# It raises if the case fails, and returns figures for the results.
Procedure = Callable[["Subject", Sequence[Sizes]], dict[str, Any]]


@dataclass(frozen=True)
class Input:
    """Floats are drawn from a normal distribution, and integers from `values`."""

    shape: Sequence[int | str]
    dtype: torch.dtype
    values: range = range(1, 100)
    # Ones, and then a number of zeros that grows from row to row.
    is_mask: bool = False
    # Each 128 elements of a row have a size of their own, so that a wrong scale shows.
    is_uneven: bool = False

    def shape_at(self, sizes: Sizes) -> list[int]:
        return [sizes[size] if isinstance(size, str) else size for size in self.shape]


@dataclass(frozen=True)
class Transformer:
    """A class of transformers, and how its configuration differs from the default."""

    architecture: str
    settings: Mapping[str, Any] = field(default_factory=dict)

    def model_class(self) -> Any:
        # Not sooner, since a process that may have started CUDA must not fork.
        import transformers

        return getattr(transformers, self.architecture)

    def config(self) -> Any:
        return self.model_class().config_class(architectures=[self.architecture], **self.settings)


@dataclass(frozen=True)
class Program:
    """One artifact. Run by PyTorch in f64, its source is also its reference."""

    name: str
    # A function's parameters have the names of the inputs. A module's weights are left out.
    source: Callable[..., Any] | type[torch.nn.Module] | Transformer
    inputs: Mapping[str, Input]
    # The largest value of each dimension. A Transformer has its own.
    limits: Sizes = field(default_factory=dict)
    precision: str | None = None
    # The architecture whose CUDA source it has. The code is always built for sm_90.
    generation: Literal["sm_80", "sm_90"] = "sm_90"
    # Whether its results' rows differ so much in size that each needs a tolerance of its own.
    has_uneven_rows: bool = False
    # That of its linear layers. The reference then multiplies what this leaves of their factors.
    recipe: str | None = None
    # If so, its inputs are those of attention, and the reference rounds them too.
    has_fp8_attention: bool = False
    # Its source takes Oarlock's tensors, and so its case needs another reference.
    is_traced: bool = False
    # A backward pass reads the forward's rounded result, and each has a kernel's tolerance.
    passes: int = 1
    # Its module returns a loss, and a call is a step of AdamW.
    is_trained: bool = False

    def module(self) -> torch.nn.Module:
        module: torch.nn.Module
        if isinstance(self.source, Transformer):
            module = self.source.model_class()(self.source.config())
        elif isinstance(self.source, type):
            module = self.source()
        else:
            module = torch.nn.Module()
            module.forward = self.source
        return module.eval().requires_grad_(self.is_trained)


@dataclass(frozen=True)
class Case:
    """One line of the results. The part of its name before the last slash is its family."""

    name: str
    program: Program
    calls: Sequence[Sizes]
    procedure: Procedure
    # Ends of kernels' names. No bundle is made unless the calls launch each of them.
    launches: Collection[str] = ()
    # After this long it counts as hung. It may be the first to read CUDA's libraries from disk.
    seconds: float = 60

    @property
    def programs(self) -> list[Program]:
        """Its own, and those of Oarlock's that it is timed beside."""
        peers = getattr(self.procedure, "peers", {}).values()
        return [self.program, *(peer for peer in peers if isinstance(peer, Program))]

    @property
    def is_timing(self) -> bool:
        """A timing has the GPU to itself."""
        return self.name.startswith("timing/")
