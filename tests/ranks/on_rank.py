"""What the tests here have each rank do. It is quick to import."""

import ctypes
import os
import threading
import time
from pathlib import Path

import numpy as np
from mpi_jobs import rank

import oarlock_runtime
from oarlock_runtime._generation import Sampling

models = {}


def load(path, **options):
    """Later functions use it."""
    models["last"] = oarlock_runtime.load(path, **options)
    return models["last"].rank


def load_own(paths):
    return load(paths[rank()])


def load_with_own_timeout(path, timeouts):
    return load(path, timeout=timeouts[rank()])


def call(*args):
    return models["last"](*args)


def call_with_own(inputs):
    """None stands for a rank that does not call."""
    return None if inputs[rank()] is None else call(inputs[rank()])


def time_call_with_own(inputs):
    """The outcome, the seconds that have passed, and the processor's."""
    start, start_of_work = time.monotonic(), time.thread_time()
    try:
        outcome = call_with_own(inputs)
    except oarlock_runtime.Error as error:
        outcome = str(error)
    return outcome, time.monotonic() - start, time.thread_time() - start_of_work


def profile(x):
    return models["last"]._profile(x)


def generate_with_own(prompts, **options):
    return models["last"].generate(prompts[rank()], **options)


def interrupt_generation():
    """Rank 1's receiver raises at the third token. Returns how many each has received."""
    columns = []

    def receive(column):
        columns.append(column)
        if rank() == 1 and len(columns) == 3:
            raise BrokenPipeError

    try:
        models["last"]._stream(np.ones((1, 1), np.int64), None, 9, Sampling(0, 0, 0, 0), receive)
    except BrokenPipeError:
        assert rank() == 1
    return len(columns)


def call_on_threads(x):
    results = []
    threads = [threading.Thread(target=lambda: results.append(call(x))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return results


def call_in_child(x):
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            call(x)
        except oarlock_runtime.Error as error:
            os.write(writer, str(error).encode())
        # With the C library's handlers, which must leave the parent's job alone.
        ctypes.CDLL(None).exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with open(reader) as pipe:
        return pipe.read()


def mapped_ranges(path):
    """In the file."""
    rows = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    spans = [(row[0].split("-"), int(row[2], 16)) for row in rows if row[-1] == str(path)]
    return [(offset, offset + int(end, 16) - int(start, 16)) for (start, end), offset in spans]


def mapped_libraries():
    paths = (line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    return {Path(path).name for path in paths if "libmpi" in path}


def count_threads(path):
    return len(set(oarlock_runtime.load(path)()))


def run_beside_mpi4py(path, x):
    """A message of the application's is under way throughout, with a tag that the runtime uses."""
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    sent = world.isend(f"from {world.rank}", 1 - world.rank, tag=2)
    load(path)
    result = call(x)
    message = world.recv(source=1 - world.rank)
    sent.wait()
    return result, message


def call_after_finalize(x):
    from mpi4py import MPI

    MPI.Finalize()
    return call(x)


def use_stand_ins(driver, nccl, **settings):
    import stand_in

    models.clear()
    stand_in.Driver(driver).set(**settings)
    ctypes.CDLL(str(nccl))


def call_while_nccl_fails(nccl, x):
    if rank() == 1:
        ctypes.CDLL(str(nccl)).stand_in_nccl_fail()
    return call(x)


def report_of_stand_ins(driver, nccl):
    """Once the model is gone: broken rules, leaks, and the calls of NCCL since the last report."""
    import stand_in

    models.clear()
    report = ctypes.CDLL(str(nccl)).stand_in_nccl_report
    report.restype = ctypes.c_char_p
    gpus = stand_in.Driver(driver)
    return gpus.report("violations"), dict(gpus.live()), report().decode().splitlines()
