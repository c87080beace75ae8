"""A loaded artifact."""

from __future__ import annotations

import contextlib
import numbers
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from oarlock_runtime import _native, _replicas, _training
from oarlock_runtime._arrays import as_native_input
from oarlock_runtime._checkpoint_series import weights_in
from oarlock_runtime._contexts import ContextPool, SharedContext
from oarlock_runtime._export import Exporter, write_weights
from oarlock_runtime._generation import Sampling, checked_count, checked_prompt
from oarlock_runtime._native import Error
from oarlock_runtime._paths import checked_path, encode_path
from oarlock_runtime._ranks import Ranks
from oarlock_runtime._safetensors import Lazy
from oarlock_runtime._saving import Saver
from oarlock_runtime._sections import assets_of
from oarlock_runtime._shares import Shares
from oarlock_runtime._signature import Signature
from oarlock_runtime._state import State, is_models_own

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MAX_THREADS = 1024
_LONGEST_TIMEOUT = 1e12
_SEED = "#seed"


class TensorInfo(NamedTuple):
    """An input or output. A size that changes from call to call is its name or its formula."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    # The input has a default, and may be left out.
    optional: bool


class Model:
    """What `load` returns. Call it as the source model is called, from any number of threads."""

    _CALLERS_STACKLEVEL = 2

    def __init__(
        self, native: _native.Model, weights: bytes | None = None, ranks: Ranks | None = None
    ) -> None:
        if not isinstance(native, _native.Model):
            raise Error("oarlock.load makes a Model, from the path of an artifact")
        self._native = native
        self._input_names = [tensor.name for tensor in self.inputs]
        self._output_names = [tensor.name for tensor in self.outputs]
        self._signature = Signature(
            native.section("signature"), self._input_names, self._output_names
        )
        self._contexts = SharedContext(native) if native.has_state else ContextPool(native)
        self._own_state: State | None = None
        self._training: _training.Training | None = None
        if isinstance(self._contexts, SharedContext):
            self._own_state = State(native, self._contexts)
        description = {}
        if (section := native.section(_training.SECTION)) is not None:
            self._training = _training.Training(section, self._state, self._output_names)
            native.host_output, description = self._training.norm_output, self._training.description
            self._exporter = Exporter(_native.SourceParameters(native, weights), description)
        if self._own_state is not None:
            ranks = ranks or Ranks()
            self._shares = Shares(self._state, description.get("shardings", {}), native.mesh, ranks)
            self._saver = Saver(self._state, self._shares, ranks)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return tuple(TensorInfo(*description[:4]) for description in self._native.inputs)

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return tuple(TensorInfo(*description[:4]) for description in self._native.outputs)

    @property
    def rank(self) -> int:
        """Which of a sharded model's processes this is, counted from 0. Of any other model, 0."""
        return self._native.rank

    @property
    def learning_rate(self) -> float:
        """That of a training step's next update. Setting it costs no compilation."""
        return self._require_training("learning rate").learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._require_training("learning rate").learning_rate = rate

    @property
    def gradient_norm(self) -> float | None:
        """Of a training step's last call, before clipping; None until there has been one.

        If it is not finite, that step was skipped.
        """
        return self._require_training("gradient norm").gradient_norm

    @property
    def variant(self) -> int:
        """Under a memory limit, the variant that the last step took, or that loading chose.

        0 is the fastest, and the only one that any other model has.
        """
        return self._contexts.context.variant if isinstance(self._contexts, SharedContext) else 0

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Copies of the parameters and buffers that calls change, by the source model's names."""
        if (state := self._own_state) is None:
            return {}
        with state.lock:
            own = {n: self._shares.whole(n) for n in self._shares.tensors if is_models_own(n)}
        # Complex numbers are held as pairs along a last axis.
        paired = self._training.description.get("complex", ()) if self._training else ()
        return {
            n: x.view(f"c{2 * x.itemsize}")[..., 0] if n in paired else x for n, x in own.items()
        }

    def save_weights(self, path: str | os.PathLike[str]) -> None:
        """Writes a training step's parameters and buffers as the source model's checkpoint.

        `path` is a folder, which also gets the configuration and tokenizer if the artifact has
        them; or else it ends in `.safetensors`. A failure leaves the weights there as they were.
        """
        self._require_training("trained weights")
        target = checked_path(path, "path")

        def write(own: Mapping[str, Lazy]) -> None:
            write_weights(target, self._exporter.tensors(own), assets_of(self._native.sections()))

        with self._state.lock:
            self._shares.lend_to_first_rank(write)

    def save_state(self, path: str | os.PathLike[str], *, keep: int = 3, wait: bool = True) -> None:
        """Adds to a folder a checkpoint of all that calls change, the optimizer's state included.

        Args:
            path: The folder. It is created if need be.
            keep: Once the new checkpoint is whole, all but the newest so many are removed.
            wait: `False` copies the state, and writes the copy while calls go on. The next save or
                load waits for that, and so does the process's exit. A failure is then a warning.
        """
        folder = checked_path(path, "path")
        if isinstance(keep, bool) or not isinstance(keep, int | np.integer) or keep < 1:
            raise Error(f"keep must be an integer of 1 or more, not {keep!r:.80}")
        with self._state.lock:
            self._saver.save(folder, int(keep), wait)

    def load_state(self, path: str | os.PathLike[str]) -> int:
        """Restores a folder's newest whole checkpoint, and warns of newer ones that are damaged.

        `path` may also be one checkpoint. Returns how many calls had been made when it was saved.
        """
        folder = checked_path(path, "path")
        with self._state.lock:
            return self._saver.load(folder)

    @property
    def _state(self) -> State:
        if self._own_state is None:
            raise Error(
                "the model has no state: it is no training step, and writes to none of its buffers"
            )
        return self._own_state

    def _require_training(self, subject: str) -> _training.Training:
        if self._training is None:
            raise Error(f"the model has no {subject}: it was compiled without an optimizer")
        return self._training

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        """Takes NumPy arrays or DLPack tensors, and returns new NumPy arrays.

        With an input on a GPU, it returns new DLPack tensors on that GPU.
        """
        outputs = self._contexts.call(_native.Context.run, self._signature.flatten(args, kwargs))
        if self._training:
            self._training.observe(outputs, self._CALLERS_STACKLEVEL)
        return self._signature.build_result(outputs)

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
        if self._training:
            self._training.observe(outputs, stacklevel=2)
        return dict(zip(self._output_names, outputs, strict=True))

    def _compare_replicas(self, everything: bool) -> None:
        """One process has none."""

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


class _ShardedModel(Model):
    """A call that one rank refuses before it reaches the runtime fails on the other ranks too."""

    # The ranks' calls are matched by their order, whatever their models.
    _turn = threading.RLock()
    _CALLERS_STACKLEVEL = 3

    def __init__(self, native: _native.Model, weights: bytes | None, timeout: float) -> None:
        self._job = _native.Job(timeout)
        super().__init__(native, weights, ranks := Ranks(self._job, timeout))
        self._replicas = None
        if self._training and (section := native.section(_replicas.SECTION)):
            trained = self._training.description["parameters"]
            self._replicas = _replicas.Replicas(section, trained, self._state, self._shares, ranks)

    def _compare_replicas(self, everything: bool) -> None:
        if self._replicas:
            with self._together():
                self._replicas.compare(everything)

    def _run(self, inputs: Mapping[str, object]) -> dict[str, NDArray[Any]]:
        self._compare_replicas(everything=False)
        return super()._run(inputs)

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        with self._turn:
            agreements = self._job.agreements
            try:
                yield
            except Exception as error:
                if self._job.agreements == agreements:
                    self._job.withdraw(str(error).encode(errors="replace"))
                raise

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        self._compare_replicas(everything=False)
        with self._together():
            return super().__call__(*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> NDArray[np.int64]:
        with self._together():
            return super().generate(*args, **kwargs)

    def save_weights(self, *args: Any, **kwargs: Any) -> None:
        self._compare_replicas(everything=True)
        with self._together():
            super().save_weights(*args, **kwargs)

    def save_state(self, *args: Any, **kwargs: Any) -> None:
        self._compare_replicas(everything=True)
        with self._together():
            super().save_state(*args, **kwargs)

    def load_state(self, path: str | os.PathLike[str]) -> int:
        with self._together():
            return super().load_state(path)

    def state_dict(self) -> dict[str, NDArray[Any]]:
        with self._together():
            return super().state_dict()


def load(
    path: str | os.PathLike[str],
    device: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    weights: str | os.PathLike[str] | None = None,
    *,
    timeout: float = _native.DEFAULT_TIMEOUT,
    seed: int | None = None,
) -> Model:
    """Loads an artifact. It holds machine code, so trust it as you would a shared library.

    `device` follows the artifact's target unless given. It is the name of a built-in device or an
    installed backend, or a device library's path with a slash in it; `:1` after either chooses the
    second of several. `threads` is the most that one call uses, by default one for each available
    core. `weights` is a safetensors file or folder, whose tensors take the place of the artifact's
    by name; an artifact compiled without weights needs one.

    A sharded artifact needs an MPI job of its mesh's size, in which every rank loads it and makes
    the same calls. `timeout` is the most seconds that a rank waits for the others.

    `seed` starts the random numbers that calls draw, as for dropout. By default it is 0.
    """
    if threads is not None and not (
        isinstance(threads, int | np.integer) and 1 <= threads <= _MAX_THREADS
    ):
        raise Error(f"threads must be an integer from 1 to {_MAX_THREADS}, not {threads!r}")
    if isinstance(timeout, bool) or not (isinstance(timeout, numbers.Real) and timeout > 0):
        raise Error(f"timeout must be a number of seconds above 0, not {timeout!r:.80}")
    if seed is not None:
        seed = checked_count("seed", seed, 2**64 - 1)
    seconds = float(min(timeout, _LONGEST_TIMEOUT))
    if isinstance(device, os.PathLike):
        device = os.path.abspath(device)  # Path("./x.so") has lost its slash.
    encoded_device = None if device is None else encode_path(device, "device")
    encoded_weights = None if weights is None else weights_in(encode_path(weights, "weights"))
    native = _native.Model(
        encode_path(path, "path"), encoded_device, int(threads or 0), encoded_weights, seconds
    )
    if native.is_sharded:
        model: Model = _ShardedModel(native, encoded_weights, seconds)
    else:
        model = Model(native, encoded_weights)
    if native.section("variants") and model.variant and model.rank == 0:
        warnings.warn(
            f"the free memory holds only variant {model.variant} of the step, which is slower; "
            "oarlock inspect lists the variants",
            RuntimeWarning,
            stacklevel=2,
        )
    if seed is not None and native.has_state and _SEED in model._state:
        model._state[_SEED] = np.uint64(seed).view(np.int64)
    return model
