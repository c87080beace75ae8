"""The attention that is checked and timed, and PyTorch's two ways of running it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from gpu_bundle import comparison
from gpu_bundle.declarations import Sizes, Tensors
from gpu_bundle.subject import Subject
from gpu_bundle.timing import Call


def grouped(q: Any, k: Any, v: Any) -> Any:
    return functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def with_and_without_a_mask(q: Any, k: Any, v: Any) -> Any:
    """The first 150 queries see nothing, so their blocks go through the hidden tiles too."""
    key = torch.arange(k.shape[2], device=k.device)
    distance = key[:, None] - key
    visible = (distance >= 0) & (distance < 400) & (key >= 150)
    masked = functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    return {"unmasked": grouped(q, k, v), "padded_window": masked}


def _band(position: Any) -> Any:
    """The first 70 queries see nothing, and the others many keys, so no gradient is tiny."""
    distance, is_real = position[:, None] - position, position >= 70
    return (distance > -100) & (distance < 100) & is_real[:, None] & is_real


def gradients(mask: str) -> Callable[..., Any]:
    """Under the mask "unmasked", "causal" or "band". It takes Oarlock's tensors or PyTorch's."""

    def in_pytorch(q: Any, k: Any, v: Any, cotangent: Any) -> Any:
        q, k, v = factors = [x.detach().requires_grad_() for x in (q, k, v)]
        visible = _band(torch.arange(q.shape[2], device=q.device)) if mask == "band" else None
        with torch.enable_grad():
            result = functional.scaled_dot_product_attention(
                q, k, v, visible, is_causal=mask == "causal", enable_gqa=True
            )
        return torch.autograd.grad(result, factors, cotangent)

    def source(q: Any, k: Any, v: Any, cotangent: Any) -> Any:
        if isinstance(q, torch.Tensor):
            return in_pytorch(q, k, v, cotangent)
        # Only where the bundle is made.
        import oarlock

        visible = _band(oarlock.arange(q.shape[2])) if mask == "band" else None
        attend = functools.partial(oarlock.attention, mask=visible, causal=mask == "causal")
        return oarlock.vjp(attend, q, k, v)[1](cotangent)

    return source


def by_the_largest(subject: Subject, calls: Sequence[Sizes]) -> dict[str, Any]:
    """For causal gradients, whose rows are very uneven and may be all cancellation."""
    for sizes in calls:
        inputs = subject.draw(sizes, subject.installation.torch_device)
        expected = subject.expected(inputs)
        bounds = {name: 2.0**-6 * values.abs().max() for name, values in expected.items()}
        found = comparison.by_name(subject.model(**inputs))
        subject.worst_error = max(subject.worst_error, comparison.compare(found, expected, bounds))
    return {}


@dataclass(frozen=True)
class Masked:
    """A window or a document is an eighth of the length. Both are causal."""

    name: str
    length: int

    def sees(self, query: Any, key: Any) -> Any:
        eighth = self.length // 8
        if self.name == "window":
            return (key <= query) & (query - key < eighth)
        if self.name == "documents":
            return (key <= query) & (query // eighth == key // eighth)
        return key <= query

    def visible_scores(self) -> int:
        positions = np.arange(self.length, dtype=np.int16)
        is_whole = self.name == "unmasked"
        return self.length**2 if is_whole else int(self.sees(positions[:, None], positions).sum())

    def _options(self, device: torch.device) -> dict[str, Any]:
        if self.name in ("unmasked", "causal"):
            return {"is_causal": self.name == "causal"}
        positions = torch.arange(self.length, device=device)
        return {"attn_mask": self.sees(positions[:, None], positions)}

    def source(self) -> Callable[..., Any]:
        return lambda q, k, v: functional.scaled_dot_product_attention(
            q, k, v, **self._options(q.device)
        )

    def sdpa(self, subject: Subject, drawn: Sequence[Tensors]) -> Call:
        """Its dense mask is built beforehand."""
        options = self._options(drawn[0]["q"].device)
        attend = functional.scaled_dot_product_attention
        return lambda n: attend(drawn[n]["q"], drawn[n]["k"], drawn[n]["v"], **options)

    def flex(self, subject: Subject, drawn: Sequence[Tensors]) -> Call:
        """Its block mask is built beforehand."""
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        # It insists on compiling, unless this tells it that the compiler is off.
        settings = vars(torch.nn.attention.flex_attention)
        settings["_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG"] = torch._dynamo.config.disable

        def sees(batch: Any, head: Any, query: Any, key: Any) -> Any:
            return self.sees(query, key)

        blocks = None
        if self.name != "unmasked":
            device = subject.installation.torch_device
            blocks = create_block_mask(sees, None, None, self.length, self.length, device)
        torch.compiler.reset()
        forward = torch.compile(flex_attention, dynamic=False)
        return lambda n: forward(drawn[n]["q"], drawn[n]["k"], drawn[n]["v"], block_mask=blocks)
