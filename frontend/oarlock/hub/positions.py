"""Finds out how a language model numbers its tokens when it is given no `position_ids`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

# With padding, since some models count only the tokens that the mask shows.
_MASK = [[0, 0, 1, 1, 1]]


def counts_positions_from_zero(model: Any) -> bool:
    """Runs the model as far as its positions, which needs none of its weights."""
    mask = torch.tensor(_MASK)
    probe = _Probe(torch.arange(mask.shape[1]))
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            hook = module.register_forward_pre_hook(probe.see_call, with_kwargs=True)
            stack.callback(hook.remove)
        # The probe ends the run by raising. Any other failure leaves the answer at no.
        with contextlib.suppress(Exception), probe:
            model(input_ids=torch.ones_like(mask), attention_mask=mask)
    return probe.has_seen_ramp


class _Probe(torch.overrides.TorchFunctionMode):
    def __init__(self, ramp: torch.Tensor) -> None:
        super().__init__()
        self._ramp = ramp
        self.has_seen_ramp = False

    def see_call(self, _module: object, _args: object, kwargs: Mapping[str, Any]) -> None:
        if (positions := kwargs.get("position_ids")) is not None:
            self.has_seen_ramp = self._is_ramp(positions)
            raise StopIteration

    def _is_ramp(self, positions: torch.Tensor) -> bool:
        return positions.ndim <= 2 and torch.equal(positions.flatten(), self._ramp)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is torch.nn.functional.linear:
            raise StopIteration
        if func is not torch.nn.functional.embedding:
            return func(*args, **(kwargs or {}))
        indices, table = args[:2]
        if self._is_ramp(indices):
            self.has_seen_ramp = True
            raise StopIteration
        return torch.zeros(*indices.shape, table.shape[1])
