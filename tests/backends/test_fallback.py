"""What a backend refuses runs on the CPU, in the same artifact."""

import zlib

import ml_dtypes
import numpy as np
import pytest
import torch
from comparison import TOLERANCE, largest_error
from compiled import assert_close
from continuations import check_generation
from lazy_device import lazy as lazy
from mpi_jobs import shared_job, use_model
from picky_backend import picky
from random_programs import random_program
from tiny_models import DECODER, Tiny, save_tiny

import oarlock
from oarlock.cli.main import main
from oarlock.importing.request import Examples, Trust
from oarlock.importing.sources import import_model
from oarlock_compiler.driver import pipeline
from oarlock_compiler.fallback.wording import SAVES_COPIES
from oarlock_dialects import dtypes
from oarlock_dialects.interpreter import Interpreter
from oarlock_dialects.program import returned

pytestmark = pytest.mark.filterwarnings("ignore:.* on the CPU, not on picky")

RANDOM = np.random.default_rng(0)
X, W = RANDOM.standard_normal((2, 24, 24), np.float32)


def refusing_at_random(seed):
    def refuses(op):
        return zlib.crc32(f"{seed} {op.name} {op.results[0].type}".encode()) % 3 == 0

    return picky(refuses)


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 100))]
)
def test_any_split_agrees_with_the_interpreter(lazy, seed):
    program, calls = random_program(seed)
    expected = [Interpreter(program)(*inputs) for inputs in calls]
    with refusing_at_random(seed) as target:
        model = lazy.load(pipeline.compile_program(program, target))
    for inputs, wanted in zip(calls, expected, strict=True):
        outputs = model(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else [outputs]
        for actual, reference in zip(outputs, wanted, strict=True):
            assert_close(actual, reference, 1e-4)


def gated(x):
    hidden = x @ W
    return oarlock.tanh(oarlock.tanh(hidden) * hidden + 1) @ W


@pytest.mark.parametrize(
    ("function", "refused", "moved", "transfers"),
    [
        # The input goes up and the output comes down, whatever falls back in between.
        (gated, [], 0, (1, 1)),
        (gated, ["tanh"], 2, (2, 2)),
        (lambda x: oarlock.tanh(x) @ W, ["tanh"], 0, (1, 1)),
        (lambda x: oarlock.tanh(x @ W) * 2, ["tanh"], 1, (1, 1)),
        (lambda x: oarlock.tanh(x @ W + 1), ["tanh"], 0, (1, 1)),
        (lambda x: (y := x @ W, oarlock.tanh(y), oarlock.sin(y)), ["tanh", "sin"], 0, (1, 1)),
        (gated, ["matmul"], 4, (0, 0)),
    ],
)
def test_a_call_makes_the_fewest_copies(lazy, function, refused, moved, transfers):
    with picky(refused) as target:
        artifact = oarlock.compile(function, (X,), target=target)
    reasons = [entry["reason"] for entry in artifact.summary()["fallbacks"]]
    assert reasons.count(SAVES_COPIES) == moved
    model = lazy.load(artifact)
    assert lazy.transfers(model, X) == transfers
    on_cpu = oarlock.load(lazy.save(oarlock.compile(function, (X,))))
    np.testing.assert_allclose(model(X), on_cpu(X), rtol=1e-5, atol=1e-4)


def test_each_op_is_reported_with_its_reason_and_strict_refuses():
    with picky(["tanh"]) as target:
        with pytest.warns(
            match=r"oar.tanh: it is not wanted; at tanh in gated \(test_fallback.py:\d+\)"
        ):
            summary = oarlock.compile(gated, (X,), target=target).summary()
        with pytest.raises(oarlock.Error, match=r"(?s)strict allows no fall-back.*oar.tanh"):
            oarlock.compile(gated, (X,), target=target, strict=True)
        taken = oarlock.compile(lambda x: x @ W, (X,), target=target, strict=True)
    assert summary["kernel_origins"] == {"reused": 0, "overridden": 1, "fallen_back": 1}
    assert [(t["to"], t["bytes"]) for t in summary["transfers"]] == [
        ("cpu", X.nbytes),
        ("device", X.nbytes),
    ]
    assert taken.summary()["fallbacks"] == []


def test_the_commands_show_it_and_resume_from_any_stage(lazy, tmp_path, capsys):
    source, artifact = tmp_path / "model.mlir", tmp_path / "model.oar"
    source.write_text(
        """func.func @forward(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {
          %0 = oar.matmul %x, %x : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
          %1 = oar.tanh %0 : tensor<4x4xf32>
          return %1 : tensor<4x4xf32>
        }"""
    )
    with picky(["tanh"]) as target:
        options = ["--target", target, "-o", str(artifact)]
        assert main(["compile", str(source), *options, "--strict"]) == 1
        assert not artifact.exists()
        assert main(["compile", str(source), *options, "--dump-dir", str(tmp_path)]) == 0
        assert capsys.readouterr().err.count("1 op runs on the CPU, not on picky") == 2
        assert "tanh" in (tmp_path / "fallback.s").read_text()
        for stage in ("2-kernels", "5-llvm"):
            assert main(["compile", str(tmp_path / f"{stage}.mlir"), *options, "--strict"]) == 1
            assert main(["compile", str(tmp_path / f"{stage}.mlir"), *options]) == 0
            x = X[:4, :4]
            assert_close(oarlock.load(artifact, device=lazy.path)(x), np.tanh(x @ x))
    assert main(["inspect", str(artifact)]) == 0
    shown = capsys.readouterr().out
    assert "50% overridden (1), 50% fallen back (1)" in shown
    assert "of the distinct kernels" in shown and "oar.tanh: it is not wanted" in shown


def test_a_dtype_that_the_chip_lacks_and_a_refused_kernel_fall_back(lazy):
    def refuse_kernel(self, kernel, program):
        return "it is too wide" if returned(kernel)[0].type.shape == [24, 48] else None

    def function(x):
        narrow = (x @ W).astype(ml_dtypes.bfloat16).astype(np.float32)
        return narrow @ np.hstack([W, W])

    with picky(chip={"dtypes": [dtypes.F32]}, refuse_kernel=refuse_kernel) as target:
        artifact = oarlock.compile(function, (X,), target=target)
    assert {(entry["op"], entry["reason"]) for entry in artifact.summary()["fallbacks"]} == {
        ("oar.cast", "the chip has no bfloat16"),
        ("oar.matmul", "it is too wide"),
    }
    assert_close(
        lazy.load(artifact)(X), oarlock.load(lazy.save(oarlock.compile(function, (X,))))(X)
    )


@pytest.mark.parametrize("precision", [None, "int8", "fp8"])
def test_the_cpu_takes_a_refused_kernel_that_was_not_laid_out_for_it(lazy, precision):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, padding=1), torch.nn.Linear(24, 24))
    image = torch.randn(1, 3, 5, 24)
    plain = dict.fromkeys(["fused_passes", "layout_passes"], lambda self: [])
    with picky(refuse_kernel=lambda self, kernel, program: "it is too late", **plain) as target:
        split = lazy.load(oarlock.compile(layers, (image,), target=target, precision=precision))
    whole = oarlock.load(lazy.save(oarlock.compile(layers, (image,), precision=precision)))
    assert_close(split(image), whole(image))


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(24, 24))

    def forward(self, x, written):
        self.total.copy_(torch.tanh(self.total @ x))
        written.copy_(torch.sin(written) @ x)
        return self.total @ x


@pytest.mark.parametrize("refused", [["tanh", "sin"], ["matmul"]])
def test_state_and_written_inputs_live_on_either_side(lazy, refused):
    reference, x = Counter(), torch.from_numpy(X / 8)
    with picky(refused) as target:
        model = lazy.load(oarlock.compile(Counter(), (x, x.clone()), target=target))
    ours, theirs = W.copy(), torch.tensor(W)
    for _ in range(3):
        assert_close(model(X / 8, ours), reference(x, theirs).numpy())
        assert_close(ours, theirs.numpy())


@pytest.mark.parametrize("refused", ["gather", "matmul"])
def test_a_bad_index_on_either_side_fails_only_that_call(lazy, refused):
    def function(ids):
        return oarlock.tanh(oarlock.asarray(X)[ids] @ W) @ W

    ids = np.array([3, 5])
    with picky([refused, "tanh"] if refused == "gather" else ["tanh"]) as target:
        model = lazy.load(oarlock.compile(function, (ids,), target=target))
    with pytest.raises(oarlock.Error, match="index 24 is out of range for size 24"):
        model(np.array([3, 24]))
    assert_close(model(ids), np.tanh(X[ids] @ W) @ W)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    config = {**DECODER, "num_hidden_layers": 1, "tie_word_embeddings": True}
    reference = save_tiny(Tiny("LlamaForCausalLM", config), folder)
    return folder, reference, import_model(folder, Examples(), Trust()).program


@pytest.mark.parametrize(
    "refuses",
    [
        ["attention", "gather", "materialize"],
        pytest.param(["matmul", "exp"], marks=pytest.mark.slow),
        pytest.param(lambda op: True, marks=pytest.mark.slow),
    ],
)
def test_a_language_model_generates_and_binds_its_weights(lazy, llama, refuses):
    folder, reference, program = llama
    with picky(refuses) as target:
        compiled = pipeline.compile_program(program.copy(), target)
    for model in (lazy.load(compiled), lazy.load(compiled, weights=folder)):
        assert largest_error(model, reference) <= TOLERANCE
        check_generation(model, reference)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "fp8", "nvfp4", "nvfp4-weights", "bf16"])
@pytest.mark.parametrize("refused", [["scaled_matmul", "matmul"], ["attention", "cast"]])
def test_a_gpus_layouts_leave_what_falls_back_alone(lazy, llama, precision, refused):
    ids = RANDOM.integers(0, 100, (2, 9))
    with picky(refused, on_gpu=True) as target:
        split, whole = (
            oarlock.load(
                lazy.save(pipeline.compile_program(llama[2].copy(), name, precision=precision))
            )(input_ids=ids)["logits"]
            for name in (target, "cpu" if "matmul" in refused else "simt")
        )
    assert_close(split, whole, 2.0**-7)


def test_collectives_run_between_kernels_that_fall_back(lazy):
    def function(x):
        return oarlock.tanh(oarlock.tanh(x) @ W)

    with picky(["tanh"]) as target:
        plan = {"mesh": {"tp": 2}, "sharding": {"x": (None, "tp")}}
        artifact = oarlock.compile(function, (X,), target=target, **plan)
    assert artifact.summary()["collectives"]
    path = lazy.save(artifact)
    for result in shared_job(2).call(use_model, path, "__call__", (X,), {}, device=lazy.path):
        assert_close(result, np.tanh(np.tanh(X) @ W))
