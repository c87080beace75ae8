"""Backends that borrow another's kernels, and refuse whatever a test tells them to."""

import contextlib
import dataclasses
from importlib import metadata
from unittest import mock

from oarlock_compiler.backend import Chip, registry
from oarlock_compiler.targets.cpu.target import CpuTarget
from oarlock_compiler.targets.cuda.target import SimtTarget


class Picky(CpuTarget):
    """For lazy_device.c."""

    def binary(self, program):
        return dataclasses.replace(super().binary(program), device="lazy")


@contextlib.contextmanager
def installed(name, backend):
    """As if a package had an entry point for it."""
    entry = metadata.EntryPoint(name, f"{__name__}:chosen", registry.GROUP)
    with (
        mock.patch.dict(globals(), chosen=backend),
        mock.patch.dict(registry.installed_backends(), {name: [entry]}),
    ):
        yield name


def picky(refuses=lambda op: False, *, on_gpu=False, chip=None, **methods):
    """`refuses` is a function of an op, or the names of ops."""
    if not callable(refuses):
        names = {f"oar.{name}" for name in refuses}
        return picky(lambda op: op.name in names, on_gpu=on_gpu, chip=chip, **methods)
    methods["refuse_op"] = lambda self, op: "it is not wanted" if refuses(op) else None
    if chip is not None:
        methods["chip"] = lambda self: Chip(**chip)
    return installed("picky", type("Chosen", (SimtTarget if on_gpu else Picky,), methods))
