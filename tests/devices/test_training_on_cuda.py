"""A training step's state and reports through the `cuda` device, on the stand-in driver."""

import numpy as np
import pytest
from gpu_arrays import GpuArray, to_host

X = np.arange(8, dtype=np.float32).reshape(2, 4)


@pytest.fixture
def step():
    import oarlock

    weight = np.ones(4, np.float32)

    def loss(x):
        return oarlock.sum(x * weight)

    return oarlock.compile(loss, (X,), target="simt", optimizer=oarlock.optim.SGD(0.5))._contents


def test_a_step_with_inputs_on_the_gpu_reports_and_saves(driver, load, step, tmp_path):
    model = load(step)
    assert to_host(driver, model(GpuArray(driver, X))) == X.sum()
    assert model.gradient_norm == pytest.approx(np.linalg.norm(X.sum(0)))
    model.save_state(tmp_path / "run")
    model.learning_rate = 1
    with pytest.warns(RuntimeWarning, match="step 2 was skipped"):
        model(GpuArray(driver, X + np.inf))
    model(X)
    np.testing.assert_equal(model.state_dict(), {"weight": 1 - 1.5 * X.sum(0)})
    assert (model.load_state(tmp_path / "run"), model.learning_rate) == (1, 0.5)
    np.testing.assert_equal(model.state_dict(), {"weight": 1 - 0.5 * X.sum(0)})
