"""Loops and commits through the `cuda` device, on the stand-in driver."""

import numpy as np
import pytest
from gpu_arrays import GpuArray

from oarlock_runtime import Error

TABLE = np.arange(5, dtype=np.float32)


@pytest.fixture
def counting():
    import oarlock

    def count(total, n, index):
        def step(state):
            return state[0] + 1, state[1] * 0.5 + oarlock.asarray(TABLE)[index]

        total += oarlock.while_loop(lambda s: s[0] < n, step, (0, total))[1]

    args = (np.zeros(8, np.float32), np.array(1), np.array(0))
    return oarlock.compile(count, args, target="simt")._contents


def test_a_loop_replays_one_graph_and_stops_at_a_fault(driver, load, counting):

    model, total = load(counting), GpuArray(driver, np.zeros(8, np.float32))
    model(total, np.array(30), np.array(2))
    np.testing.assert_allclose(total.whole(), 4)
    calls = driver.calls()
    assert calls["cuGraphLaunch"] >= 30
    assert calls["cuGraphInstantiateWithFlags"] <= 4

    with pytest.raises(Error, match="index 5 is out of range for size 5"):
        model(total, np.array(10**9), np.array(5))
    np.testing.assert_allclose(total.whole(), 4)
