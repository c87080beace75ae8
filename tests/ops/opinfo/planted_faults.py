"""Checks that each kind of fault is found, and is blamed on its own sample."""

import os
import signal
from unittest import mock

from oarlock.op_builders import arithmetic, transcendental
from oarlock.torch_import.lowerings import LOWERINGS
from opinfo.batches import CRASHED, MATCHED, REFUSED, WRONG
from opinfo.isolation import judge_apart
from opinfo.samples import samples_of

_FAULTS = {
    "aten.exp.default": lambda x: arithmetic.mul(transcendental.exp(x), 1.0001),
    "aten.sin.default": lambda x: {}["missing"],
    "aten.cos.default": lambda x: os.kill(os.getpid(), signal.SIGKILL),
}
_EXPECTED = {"exp": WRONG, "abs": MATCHED, "sin": CRASHED, "i0": REFUSED, "cos": CRASHED}

if __name__ == "__main__":
    with mock.patch.dict(LOWERINGS, _FAULTS):
        outcomes = judge_apart([samples_of(name, "f32")[0] for name in _EXPECTED], "cpu")
    assert [outcome for outcome, _ in outcomes] == list(_EXPECTED.values()), outcomes
