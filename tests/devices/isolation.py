"""Runs a test in a process of its own: a driver, once loaded, stays for good."""

from __future__ import annotations

import gc
import multiprocessing
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import gpu_built

import oarlock_runtime
from oarlock_compiler.artifact.plan import Contents
from oarlock_compiler.artifact.writer import write_artifact

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    ["pytest", "numpy.testing", "oarlock_runtime", "oarlock_compiler.artifact.writer"]
)


@dataclass(frozen=True)
class Loader:
    """Loads what was built for `simt`, on that device or on `cuda`."""

    path: Path
    device: str = "cuda"

    def on(self, device: str) -> Loader:
        return replace(self, device=device)

    def __call__(self, contents: Contents, **options: Any) -> oarlock_runtime.Model:
        if contents.plan.device != self.device:
            contents = gpu_built.for_cuda(contents)
        write_artifact(contents, self.path)
        return oarlock_runtime.load(self.path, **options)


def run_isolated(test: Callable[..., None], arguments: dict[str, Any]) -> str:
    """Returns what went wrong, if anything."""
    receiver, sender = _PROCESSES.Pipe(duplex=False)
    child = _PROCESSES.Process(target=_run, args=(test, arguments, gpu_built.module(), sender))
    child.start()
    sender.close()
    try:
        return str(receiver.recv())
    except EOFError:
        child.join()
        return f"the test's process ended with status {child.exitcode}"
    finally:
        child.kill()
        child.join()


def _run(
    test: Callable[..., None], arguments: dict[str, Any], module: bytes, sender: Connection
) -> None:
    gpu_built.module = lambda: module
    driver = arguments["driver"]
    try:
        assert not driver.live()
        test(**arguments)
        if driver.live():
            gc.collect()
        assert not (broken := driver.report("violations")), broken
        assert not (leaked := driver.live()), f"leaked {leaked}"
    except BaseException as error:
        described = traceback.TracebackException.from_exception(error, capture_locals=True)
        for frame in described.stack:
            frame.locals = {
                name: " ".join(text.split())[:160] for name, text in frame.locals.items()
            }
        sender.send("".join(described.format()) + driver.report("violations"))
    else:
        sender.send("")
