"""What the compiler makes, through the `cuda` device: its host build is run, its cubins checked."""

from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from gpu_arrays import GpuArray, to_host
from ml_dtypes import bfloat16

from oarlock_runtime import Error

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.standard_normal((50, 1088)).astype(bfloat16)
WEIGHT = RANDOM.standard_normal((1088, 72)).astype(bfloat16)
# Enough for the matrix-vector kernel, split-K and whole tiles.
CALLS = [RANDOM.integers(0, 50, rows) for rows in (1, 9, 150, 9)]


@pytest.fixture
def compiled(request):
    """Imports the compiler only here, so that the tests' own processes start quickly."""
    import oarlock

    def embed_and_project(ids):
        return oarlock.asarray(TABLE)[ids] @ oarlock.asarray(WEIGHT)

    sizes = ({0: oarlock.Dim("rows", min=1, max=4096)},)
    artifact = oarlock.compile(embed_and_project, (CALLS[1],), None, sizes, target=request.param)
    return artifact._contents


@pytest.mark.parametrize("compiled", ["simt"], indirect=True)
def test_the_host_build_gives_the_right_answers(driver, load, compiled):
    model = load(compiled)
    for ids in CALLS:
        expected = TABLE[ids].astype(np.float64) @ WEIGHT.astype(np.float64)
        for actual in (model(ids), to_host(driver, model(GpuArray(driver, ids)))):
            np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=2**-8, atol=1e-3)
    assert driver.calls()["cuTensorMapEncodeTiled"] > 0
    with pytest.raises(Error, match="index 50 is out of range for size 50"):
        model(np.array([3, 50]))


@pytest.fixture
def partly_on_the_cpu():
    from picky_backend import picky

    import oarlock

    def function(x, written):
        written += oarlock.sin(written)
        return oarlock.tanh(oarlock.tanh(x) @ x), x @ x

    with picky(["sin", "tanh"], on_gpu=True) as target, pytest.warns(match="run on the CPU"):
        return oarlock.compile(
            function, (np.zeros((8, 8), np.float32),) * 2, target=target
        )._contents


def test_tensors_on_the_gpu_reach_kernels_that_fall_back(driver, load, partly_on_the_cpu):
    model = load(partly_on_the_cpu)
    for x, before in RANDOM.standard_normal((2, 2, 8, 8), np.float32):
        written = GpuArray(driver, before)
        outputs = model(GpuArray(driver, x), written)
        results = [*(to_host(driver, output) for output in outputs), written.whole()]
        expected = [np.tanh(np.tanh(x) @ x), x @ x, before + np.sin(before)]
        for actual, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("compiled", "gpu"), [("cuda:sm_80", 86), ("cuda:sm_90", 90)], indirect=["compiled"]
)
def test_a_cubin_has_the_kernels_and_parameters_that_its_image_lists(driver, load, compiled, gpu):
    driver.set(major=gpu // 10, minor=gpu % 10, shared_bytes=(227 if gpu == 90 else 99) << 10)
    model = load(compiled)
    for ids in CALLS:
        assert model(ids).shape == (len(ids), 72)
    assert driver.calls()["cuGraphLaunch"] == len(CALLS)

    # The first kernel's count of scalars follows its symbol and four other words.
    code = np.frombuffer(compiled.code, np.uint8).copy()
    code[32 + (code[24] // 8 + 1) * 8 + 32] += 1
    with pytest.raises(Error, match="cuModuleLoadData failed"):
        load(replace(compiled, code=code.tobytes()))
    assert "not those that the image lists" in driver.report("violations")


@pytest.fixture
def weightless():
    import oarlock

    def project(ids):
        return oarlock.asarray(TABLE)[ids] @ (oarlock.asarray(WEIGHT) * 2)

    return oarlock.compile(project, (CALLS[1],), weights=False, target="simt")._contents


def test_a_checkpoint_is_prepared_on_the_device(driver, load, weightless, tmp_path):
    path = tmp_path / "w.safetensors"
    safetensors.numpy.save_file({"TABLE": -TABLE, "WEIGHT": WEIGHT.astype(np.float32)}, path)
    actual = load(weightless, weights=path)(CALLS[1])
    expected = -2 * TABLE[CALLS[1]].astype(np.float64) @ WEIGHT.astype(np.float64)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=2**-8, atol=1e-3)


@pytest.fixture
def language_model(tmp_path):
    """Its artifact, a prompt and its mask, and what transformers makes of them."""
    from continuations import expected_tokens, prompts
    from tiny_models import DECODER, Tiny, save_tiny

    import oarlock

    config = {"num_hidden_layers": 1, "max_position_embeddings": 512, "sliding_window": 100}
    reference = save_tiny(
        Tiny("MistralForCausalLM", DECODER | config | {"eos_token_id": None}), tmp_path
    )
    tokens, mask = prompts(DECODER["vocab_size"], 6, 2)
    expected = expected_tokens(reference, tokens, mask, 270)
    return oarlock.compile(tmp_path, target="simt")._contents, tokens, mask, expected


def test_generation_keeps_its_cache_and_its_graphs(driver, load, language_model):
    contents, tokens, mask, expected = language_model
    model = load(contents)
    # The second is long enough for the cache to grow.
    for count in (10, 270):
        driver.calls()
        actual = model.generate(tokens, count, attention_mask=mask)
        np.testing.assert_array_equal(actual, expected[:, : 6 + count])
    calls = driver.calls()
    # Only the logits and the error words come back, and no token needs memory or a graph.
    assert calls["cuMemcpyDtoHAsync"] <= 2 * 270 + 2
    assert 0 < calls["cuMemAlloc"] < 20
    assert calls["cuGraphInstantiateWithFlags"] < 20
