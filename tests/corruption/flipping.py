"""Causes faults in a loaded model, also on a rank. It is quick to import."""

import contextlib
import ctypes
import io
from unittest import mock

import numpy as np
from mpi_jobs import rank
from stepping import batches, whole_state

import oarlock_runtime
from oarlock.cli.main import main
from oarlock_runtime import _native

EXPONENT = 30


def faults_of(model):
    return sorted((n for n in model._state.shapes if "#fault" in n), key=lambda n: int(n[6:]))


@contextlib.contextmanager
def flipped(model, fault, position=0, bit=EXPONENT):
    model._state[fault] = np.array([position, 1 << bit], np.uint64).view(np.int64)
    try:
        yield
    finally:
        model._state[fault] = [0, 0]


def outcome(function, *args, **kwargs):
    """The name of the error and its message, or None."""
    try:
        function(*args, **kwargs)
    except oarlock_runtime.Error as error:
        return type(error).__name__, str(error)
    return None


def spoil_weight(model, name):
    weight = model._state[name]
    weight.view(np.uint32)[0, 0] ^= 1
    model._state[name] = weight


def train_with_faults(words, sums=(), weights=(), faulty_rank=0):
    """Runs `oarlock train`. The faults come in these calls, counting those that are repeated."""
    run, calls = oarlock_runtime.Model._run, iter(range(1000))

    def faulty_run(model, inputs):
        call, is_faulty = next(calls), model.rank == faulty_rank
        with contextlib.ExitStack() as stack:
            if is_faulty and call in sums:
                stack.enter_context(flipped(model, faults_of(model)[2]))
            outputs = run(model, inputs)
        if is_faulty and call in weights:
            spoil_weight(model, "WEIGHTS.second")
        return outputs

    with (
        mock.patch.object(oarlock_runtime.Model, "_run", faulty_run),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as errors,
    ):
        return main(["train", *map(str, words)]), errors.getvalue()


def load_on_flipping_device(path, library):
    wrapper = ctypes.CDLL(str(library))
    wrapper.wrap(ctypes.c_void_p(_native.find_device(b"cpu")[0]))
    wrapper.flip_in_upload.argtypes = [ctypes.c_int64, ctypes.c_size_t]
    wrapper.flip_in_upload(-1, 0)
    return oarlock_runtime.load(path, device=library), wrapper.flip_in_upload


def flip_each_arrival(path, library, inputs, faulty_rank, bit, count):
    """For each of a call's `count` last uploads: the outcome, and whether the state is kept."""
    model, flip_in_upload = load_on_flipping_device(path, library)
    flip_in_upload(-1, 0)
    model(*inputs)
    uploads, found = flip_in_upload(-1, 0), []
    for number in range(uploads - count, uploads):
        before = whole_state(model) if model._training else None
        flip_in_upload(number if rank() == faulty_rank else -1, bit)
        error = outcome(model, *inputs)
        flip_in_upload(-1, 0)
        found.append((error, before is None or before == whole_state(model)))
        for name, data in (before or {}).items():
            entry = model._state.entries[name]
            model._state[name] = np.frombuffer(data, entry.dtype).reshape(entry.shape)
    model(*inputs)
    return found


def flip_each_matmul(path, inputs, faulty_rank, count):
    """The outcomes with a fault in each of the `count` matmuls, and whether the state is kept."""
    model = oarlock_runtime.load(path)
    model(**inputs)
    before, found = whole_state(model), []
    for number in range(count):
        fault = f"#fault{number}"
        is_faulty = faulty_rank in (None, rank()) and fault in model._state
        with flipped(model, fault) if is_faulty else contextlib.nullcontext():
            found.append(outcome(model, **inputs))
    return found, whole_state(model) == before


def outcomes_after_spoiling(path, folder, faulty_rank):
    model, data = oarlock_runtime.load(path), batches(1)
    if rank() == faulty_rank:
        spoil_weight(model, "WEIGHTS.second")
    return outcome(model.save_state, folder), outcome(model, data["x"][0], data["y"][0])
