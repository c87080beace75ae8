"""A loaded artifact."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from oarlock_runtime import _native
from oarlock_runtime._arrays import as_native_input
from oarlock_runtime._contexts import ContextPool, SharedContext
from oarlock_runtime._generation import Sampling, checked_count, checked_prompt
from oarlock_runtime._native import Error
from oarlock_runtime._paths import encode_path
from oarlock_runtime._signature import Signature

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MAX_THREADS = 1024


class TensorInfo(NamedTuple):
    """An input or output. A size that changes from call to call is its name or its formula."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    # The input has a default, and may be left out.
    optional: bool


class Model:
    """What `load` returns. Call it as the source model is called, from any number of threads."""

    def __init__(self, native: _native.Model) -> None:
        self._native = native
        self._input_names = [tensor.name for tensor in self.inputs]
        self._output_names = [tensor.name for tensor in self.outputs]
        self._signature = Signature(
            native.section("signature"), self._input_names, self._output_names
        )
        self._contexts = SharedContext(native) if native.has_state else ContextPool(native)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return tuple(TensorInfo(*description[:4]) for description in self._native.inputs)

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return tuple(TensorInfo(*description[:4]) for description in self._native.outputs)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        """Takes NumPy arrays or DLPack tensors, and returns new NumPy arrays.

        With an input on a GPU, it returns new DLPack tensors on that GPU.
        """
        inputs = self._signature.flatten(args, kwargs)
        return self._signature.build_result(self._contexts.call(_native.Context.run, inputs))

    def generate(
        self,
        input_ids: object,
        max_new_tokens: int = 32,
        *,
        attention_mask: object = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> NDArray[np.int64]:
        """Continues each row of `input_ids`, and returns prompt and continuation, `[batch, n]`.

        It stops once every row has had an end token, and pads those that end first.

        Args:
            input_ids: `[batch, length]` of int64. Shorter prompts are padded on the left.
            max_new_tokens: With the prompt, they must fit in the artifact's maximum length.
            attention_mask: 0 for padding, and 1 for a token.
            temperature: Above 0, tokens are drawn at random. The default is to take the likeliest,
                or 1 with `top_k` or `top_p`.
            top_k: Draw only from this many of the likeliest tokens.
            top_p: Draw only from the fewest that hold this share of the probability.
            seed: Makes the draws repeatable.
        """
        prompt, mask = checked_prompt(input_ids, attention_mask)
        sampling = Sampling.checked(temperature, top_k, top_p, seed)
        columns: list[list[int]] = []
        self._stream(prompt, mask, max_new_tokens, sampling, columns.append)
        return np.hstack([prompt, np.array(columns, np.int64).reshape(-1, len(prompt)).T])

    def _stream(
        self,
        prompt: NDArray[np.int64],
        mask: NDArray[np.int64] | None,
        max_new_tokens: int,
        sampling: Sampling,
        receive: Callable[[list[int]], object],
    ) -> None:
        """`receive` gets each row's next token as soon as it is chosen."""
        count = checked_count("max_new_tokens", max_new_tokens)
        self._contexts.call(
            lambda context, _: context.generate(prompt, mask, count, *sampling, receive), []
        )

    def _run(self, inputs: Mapping[str, object]) -> dict[str, NDArray[Any]]:
        """A call with flat inputs and outputs, by name."""
        outputs = self._contexts.call(_native.Context.run, self._in_order(inputs))
        return dict(zip(self._output_names, outputs, strict=True))

    def _profile(self, /, *args: object, **kwargs: object) -> list[tuple[str, str, float]]:
        """Runs a call, and returns each launch's kernel, label and seconds."""
        return self._contexts.call(_native.Context.profile, self._signature.flatten(args, kwargs))

    def _profile_run(self, inputs: Mapping[str, object]) -> list[tuple[str, str, float]]:
        """As `_profile`, with flat inputs by name."""
        return self._contexts.call(_native.Context.profile, self._in_order(inputs))

    def _in_order(self, inputs: Mapping[str, object]) -> list[object]:
        for name in inputs:
            if name not in self._input_names:
                known = ", ".join(self._input_names) or "none"
                raise Error(f"the model has no input '{name}'; its inputs are: {known}")
        return [as_native_input(name, inputs.get(name)) for name in self._input_names]

    def _example_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape that each input had at compile time."""
        return {name: example for name, _, _, _, example in self._native.inputs}


def load(
    path: str | os.PathLike[str],
    device: str | None = None,
    threads: int | None = None,
    weights: str | os.PathLike[str] | None = None,
) -> Model:
    """Loads an artifact. It holds machine code, so trust it as you would a shared library.

    `device` follows the artifact's target unless given. `threads` is the most that one call uses,
    by default one for each available core. `weights` is a safetensors file or folder, whose tensors
    take the place of the artifact's by name; an artifact compiled without weights needs one.
    """
    if threads is not None and not (
        isinstance(threads, int | np.integer) and 1 <= threads <= _MAX_THREADS
    ):
        raise Error(f"threads must be an integer from 1 to {_MAX_THREADS}, not {threads!r}")
    encoded_device = None if device is None else encode_path(device, "device")
    encoded_weights = None if weights is None else encode_path(weights, "weights")
    return Model(
        _native.Model(encode_path(path, "path"), encoded_device, int(threads or 0), encoded_weights)
    )
