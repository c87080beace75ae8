"""Offloading through the `cuda` device, on the stand-in driver."""

import numpy as np
import pytest

from oarlock_runtime import Error

ROWS = np.random.default_rng(0).standard_normal((64, 16)).astype(np.float32)


@pytest.fixture
def step():
    import oarlock

    generator = np.random.default_rng(1)
    layers = {f"w{n}": generator.standard_normal((16, 16)).astype(np.float32) / 4 for n in range(5)}

    def loss(x):
        for weight in layers.values():
            x = oarlock.tanh(x @ weight)
        return oarlock.mean(x * x)

    optimizer = oarlock.optim.AdamW(1e-2)
    artifact = oarlock.compile(
        loss, (ROWS,), target="simt", optimizer=optimizer, memory_limit="1GB"
    )
    return artifact._contents, artifact.summary()["memory"]["variants"]


def test_a_small_gpu_offloads_on_streams_of_its_own(driver, load, step):
    contents, variants = step
    assert variants[-1]["offloaded"]
    assert variants[-1]["offloaded_states"]
    model = load(contents)
    expected = [model(ROWS) for _ in range(3)]
    assert model.variant == 0
    streams = driver.live()["stream"]
    del model

    # A queue also has 24 bytes for its faults.
    driver.set(memory_bytes=variants[-1]["bytes"] + 24)
    with pytest.warns(RuntimeWarning, match=f"only variant {len(variants) - 1}"):
        model = load(contents)
    assert [model(ROWS) for _ in range(3)] == expected
    assert driver.live()["stream"] == streams + 2
    del model

    driver.set(memory_bytes=variants[-1]["bytes"] - 1)
    with pytest.raises(Error, match="the leanest variant of the step needs"):
        load(contents)
