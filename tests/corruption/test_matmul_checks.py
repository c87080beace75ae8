"""The checks of matmuls: what they catch, and that nothing but corruption trips them."""

import json
import warnings

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from flipping import faults_of, flipped, outcome, train_with_faults
from flipping_pass import WEIGHTS, compile_faulty, small_loss
from stepping import batches, whole_state

import oarlock
from oarlock.in_process.scratch import load_contents

RANDOM = np.random.default_rng(0)
SLOW = pytest.mark.slow
OPTIMIZER = oarlock.optim.AdamW(1e-2)


def normal(*shape, dtype=np.float32):
    return RANDOM.normal(size=shape).astype(dtype)


def faulty(model, *args, **options):
    options = {"detect_corruption": 1} | options
    return load_contents(compile_faulty(model, args, **options)._contents, threads=1)


def count_caught(model, inputs, sums, flips=100):
    """Of random flips that move one of the `sums` by more than 1% of the largest."""
    bits, caught, made = sums.ravel().view(f"u{sums.itemsize}"), 0, 0
    while made < flips:
        position, bit = int(RANDOM.integers(bits.size)), int(RANDOM.integers(8 * sums.itemsize))
        wrong = (bits[position] ^ bits.dtype.type(1 << bit)).view(sums.dtype)
        with np.errstate(all="ignore"):
            if abs(float(wrong) - float(sums.flat[position])) <= 0.01 * np.abs(sums).max():
                continue
        with flipped(model, "#fault0", position, bit):
            error = outcome(model, *inputs)
        assert error is None or error[0] == "CorruptResultError"
        made, caught = made + 1, caught + bool(error)
    return caught


@pytest.mark.parametrize(
    "left, right, dtype, target",
    [
        ((2, 33, 768), (768, 301), np.float32, "cpu"),
        ((3, 20, 40), (3, 40, 24), ml_dtypes.bfloat16, "cpu"),
        ((19, 40), (40, 24), np.float32, "simt"),
        pytest.param((64, 3072), (3072, 768), np.float32, "cpu", marks=SLOW),
        pytest.param((16, 768), (768, 50257), np.float32, "cpu", marks=SLOW),
        pytest.param((1, 300), (300, 70), np.float64, "cpu", marks=SLOW),
        pytest.param((40, 128), (128, 72), np.float16, "simt", marks=SLOW),
        pytest.param((3, 20, 64), (3, 64, 24), ml_dtypes.bfloat16, "simt:sm_80", marks=SLOW),
    ],
)
def test_flips_before_an_epilogue_are_caught(left, right, dtype, target):
    inputs = normal(*left, dtype=dtype), normal(*right, dtype=dtype)
    model = faulty(lambda a, b: oarlock.relu(a @ b), *inputs, target=target)
    wide = np.float64 if dtype == np.float64 else np.float32
    sums = inputs[0].astype(wide) @ inputs[1].astype(wide)
    np.testing.assert_allclose(model(*inputs).astype(wide), sums.clip(0), rtol=0.01, atol=1e-3)
    assert count_caught(model, inputs, sums) == 100


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float16, marks=SLOW)])
@pytest.mark.parametrize("target", ["cpu", pytest.param("simt", marks=SLOW)])
def test_hard_data_raises_no_alarm(dtype, target):
    rows, terms, columns = 9, 4096, 40
    a, b = normal(rows, terms), normal(terms, columns)
    model = faulty(lambda a, b: a @ b, a.astype(dtype), b.astype(dtype), target=target)
    limits = np.finfo(dtype)
    huge, tiny = float(limits.max), float(limits.tiny)

    def with_element(matrix, value):
        changed = matrix.copy()
        changed[3, 5] = value
        return changed

    # After the first term, every other is rounded away in the same direction.
    absorbed = np.full_like(a, 2.0**-12)
    absorbed[:, 0] = 1
    cancelling = np.hstack([a[:, ::2], -a[:, ::2]]) * 100, np.vstack([b[::2], b[::2]])
    cases = [
        (np.full_like(a, 0.1), np.full_like(b, 0.7)),
        (absorbed, np.tile(absorbed[:1].T, columns)),
        cancelling,
        (a * 0, b),
        (a * np.exp(3 * normal(rows, terms)) / 100, b * np.exp(3 * normal(terms, columns)) / 100),
        *((a * scale, b * scale) for scale in (huge**0.5, huge**0.5 / 64, tiny**0.5, tiny)),
        (a * tiny / 100, b * (huge / 100)),
        *((with_element(a, v), b) for v in (np.nan, np.inf, huge)),
        *((a, with_element(b, v)) for v in (np.nan, -np.inf, huge)),
    ]
    for left, right in cases:
        with np.errstate(over="ignore"):
            assert outcome(model, left.astype(dtype), right.astype(dtype)) is None


def test_a_row_of_bad_data_does_not_hide_a_flip():
    a, b = normal(9, 20), normal(20, 16)
    model = faulty(lambda a, b: oarlock.transpose(a @ b, (1, 0, 2)), a.reshape(3, 3, 20), b)
    np.testing.assert_allclose(
        model(a.reshape(3, 3, 20), b), (a @ b).reshape(3, 3, 16).swapaxes(0, 1), atol=1e-5
    )
    a[2, 4] = np.nan
    with flipped(model, "#fault0", 100), pytest.raises(oarlock.CorruptResultError):
        model(a.reshape(3, 3, 20), b)


@pytest.mark.parametrize(
    "precision, target",
    [
        ("int8", "cpu"),
        *(pytest.param(p, "cpu", marks=SLOW) for p in ("fp8", "nvfp4", "mxfp8", "int8-weights")),
        *(
            pytest.param(p, "simt", marks=SLOW)
            for p in ("tf32", "int8", "fp8", "fp8-tensor", "mxfp8", "nvfp4", "fp8-weights")
        ),
    ],
)
def test_quantized_matmuls(precision, target):
    weight, x = normal(272, 48), normal(20, 272)
    options = {"precision": precision, "target": target}
    model = faulty(lambda x: x @ weight, x, **options)
    plain = load_contents(oarlock.compile(lambda x: x @ weight, (x,), **options)._contents)
    for data in (x, x * 1e30, x * 1e-36, np.abs(x), x * np.exp(3 * normal(20, 272))):
        np.testing.assert_array_equal(model(data), plain(data))
    for position in range(0, 960, 97):
        # One of the two makes the sum huge. The other makes it 0, which may be a small change.
        with pytest.raises(oarlock.CorruptResultError):
            for bit in (29, 30):
                with flipped(model, "#fault0", position, bit):
                    model(x)


def test_each_call_checks_its_share_and_every_matmul_has_a_turn():
    def chain(x, w):
        for _ in range(33):
            x = oarlock.tanh(x @ w)
        return x

    inputs = normal(4, 8), normal(8, 8)
    model, checked = faulty(chain, *inputs, detect_corruption=True), []
    for call in range(16):
        checked.append([])
        for fault in faults_of(model):
            model._state.note_restored(call)
            with flipped(model, fault):
                checked[-1] += [fault] * bool(outcome(model, *inputs))
    assert min(map(len, checked)) >= 33 / 16
    assert max(map(len, checked)) <= 4
    assert len({fault for each in checked for fault in each}) == 33


def test_a_matmul_in_a_loop_is_checked():
    def iterate(x, w):
        def body(state):
            return state[0] + 1, oarlock.tanh(state[1] @ w)

        return oarlock.while_loop(lambda state: state[0] < 3, body, (0, x))[1]

    x, w = normal(4, 8), normal(8, 8)
    model = faulty(iterate, x, w)
    np.testing.assert_allclose(model(x, w), np.tanh(np.tanh(np.tanh(x @ w) @ w) @ w), atol=1e-5)
    with flipped(model, "#fault0"), pytest.raises(oarlock.CorruptResultError):
        model(x, w)


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    path, examples = tmp_path_factory.mktemp("step") / "step.oar", (normal(8, 6), normal(8, 3))
    compile_faulty(small_loss, examples, optimizer=OPTIMIZER, detect_corruption=1).save(path)
    return path


def test_a_thousand_steps_raise_no_alarm_and_change_no_bit(step):
    checked, data = oarlock.load(step, threads=1), batches(1000)
    examples = data["x"][0], data["y"][0]
    plain = load_contents(oarlock.compile(small_loss, examples, optimizer=OPTIMIZER)._contents, 1)
    data["x"][500, 0, 0] = np.nan
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        for x, y in zip(*data.values(), strict=True):
            np.testing.assert_array_equal(checked(x, y), plain(x, y))
    assert whole_state(plain).items() <= whole_state(checked).items()


def test_a_mismatch_names_its_place_and_changes_no_state(step):
    model, inputs = oarlock.load(step), (normal(8, 6), normal(8, 3))
    model(*inputs)
    before = whole_state(model)
    assert len(faults_of(model)) == 3 * len(WEIGHTS) - 1
    for fault in faults_of(model):
        message = r"^silent data corruption on rank 0 at step 2: the kernel matmul_\d+, for .*\.py"
        with flipped(model, fault), pytest.raises(oarlock.CorruptResultError, match=message):
            model(*inputs)
        assert whole_state(model) == before


def test_train_makes_the_step_again_up_to_a_limit(step, tmp_path):
    safetensors.numpy.save_file(batches(9), tmp_path / "data.safetensors")

    def train(name, *words, **faults):
        common = [step, "--data", tmp_path / "data.safetensors", "--steps=9", "--decay=cosine"]
        return train_with_faults(
            [*common, "--export", tmp_path / f"{name}.safetensors", *words], **faults
        )

    assert train("clean") == (0, "")
    status, errors = train("faulty", sums=[0, 4, 5])
    assert status == 0
    assert errors.count("at step 4") == 2 and "making the step again (rollback 3 of 3)" in errors
    clean, repaired = (tmp_path / f"{name}.safetensors" for name in ("clean", "faulty"))
    assert clean.read_bytes() == repaired.read_bytes()

    status, errors = train("cut", "--rollbacks=1", "--checkpoint", tmp_path / "run", sums=[2, 6])
    assert status == 1 and "The limit of --rollbacks 1 is reached" in errors
    (index,) = tmp_path.glob("run/*/index.json")
    assert json.loads(index.read_text())["position"] == 5


@pytest.mark.parametrize("setting", [0, -1, 0.5, "yes", None, 1 << 21])
def test_a_wrong_setting_is_refused(setting):
    with pytest.raises(oarlock.Error, match="detect_corruption must be True, False or a number"):
        oarlock.compile(lambda x: x @ x, (normal(4, 4),), detect_corruption=setting)
