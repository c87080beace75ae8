"""The example backend `npu`: its passes, what it takes and refuses, and its simulator's rules."""

import ctypes
from importlib import metadata

import numpy as np
import pytest
import torch
from comparison import SIZES, TOLERANCE, largest_error, load_reference
from compiled import loaded
from oarlock_npu import encode
from oarlock_npu.encode import Instruction, Opcode
from tiny_models import SMALLEST_BERT, Tiny, save_tiny
from torch.nn import functional

import oarlock
from oarlock_compiler.opt import driver as opt

MINILM = "sentence-transformers/all-MiniLM-L6-v2"

pytestmark = pytest.mark.filterwarnings("ignore:.*on the CPU, not on npu")


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def randoms(*shapes):
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(shape, generator=generator) for shape in shapes)


def matmul_count():
    path = metadata.distribution("oarlock-npu").locate_file("oarlock_npu/libnpu_device.so")
    read = ctypes.CDLL(str(path)).npu_matmul_count
    read.restype = ctypes.c_uint64
    return read()


def tiles(*extents):
    return int(np.prod([-(-extent // 32) for extent in extents]))


def check_bert(artifact, model, reference, sizes):
    """It is right, and the matrix unit has done every tile of every product, attention's too."""
    error = largest_error(model, reference, sizes)
    assert error <= TOLERANCE
    fallen = {entry["op"] for entry in artifact.summary()["fallbacks"]}
    assert "oar.gather" in fallen
    assert not fallen & {"oar.matmul", "oar.attention", "oar.flash"}

    config, length = reference.config, 67
    width, heads = config.hidden_size, config.num_attention_heads
    layer = (
        4 * tiles(length, width, width)
        + 2 * heads * tiles(length, length, width // heads)
        + 2 * tiles(length, width, config.intermediate_size)
    )
    before = matmul_count()
    model(input_ids=np.ones((1, length), np.int64))
    assert matmul_count() - before == config.num_hidden_layers * layer + tiles(1, width, width)
    return error


def test_a_tiny_bert_runs_its_products_on_the_matrix_unit_with_any_weights(tmp_path):
    config = SMALLEST_BERT | {"hidden_size": 64, "num_attention_heads": 2}
    reference = save_tiny(Tiny("BertModel", config), tmp_path / "bert")
    artifact = oarlock.compile(tmp_path / "bert", target="npu")
    check_bert(artifact, loaded(artifact), reference, SIZES)

    with torch.no_grad():
        for parameter in reference.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    reference.save_pretrained(tmp_path / "tuned")
    check_bert(artifact, loaded(artifact, weights=tmp_path / "tuned"), reference, SIZES)


@pytest.mark.all_models
def test_minilm_runs_its_products_on_the_matrix_unit(record_property):
    artifact, sizes = oarlock.compile(MINILM, target="npu"), [*SIZES, (1, 512, 0)]
    error = check_bert(artifact, loaded(artifact), load_reference(MINILM), sizes)
    record_property("relative_error", error)


def test_each_loop_of_a_product_may_be_dynamic_and_have_a_tail():
    def function(x, w, bias):
        return torch.relu(x @ w.T + bias)

    m, k, n = (torch.export.Dim(name, min=0, max=100) for name in "mkn")
    artifact = oarlock.compile(
        Function(function),
        randoms((5, 6), (7, 6), (7,)),
        dynamic_shapes=[({0: m, 1: k}, {0: n, 1: k}, {0: n})],
        target="npu",
        strict=True,
    )
    model = loaded(artifact)
    for m, k, n in [(1, 1, 1), (32, 32, 32), (33, 31, 65), (64, 97, 2), (0, 3, 3), (3, 0, 3)]:
        inputs, before = randoms((m, k), (n, k), (n,)), matmul_count()
        actual = model(*(x.numpy() for x in inputs))
        np.testing.assert_allclose(actual, function(*inputs), rtol=1e-5, atol=1e-5)
        assert matmul_count() - before == tiles(m, k, n)


def test_the_vector_unit_is_exact():
    def function(a, b):
        return a + b, a - b, a * b, a / b, -a, torch.maximum(a, b), torch.minimum(a, b)

    values = torch.tensor([0.0, -0.0, 1e-45, -1.5, 3.0, 3e38, torch.inf, -torch.inf, torch.nan])
    inputs = values[:, None], values[None, :]
    artifact = oarlock.compile(Function(function), inputs, target="npu", strict=True)
    outputs = loaded(artifact)(*(x.numpy() for x in inputs))
    for actual, expected in zip(outputs, function(*inputs), strict=True):
        np.testing.assert_array_equal(actual, expected)


def many_live_tiles(x):
    powers = [x]
    for _ in range(20):
        powers.append(powers[-1] * x)
    return sum(powers[-2::-1], powers[-1])


@pytest.mark.parametrize(
    ("function", "shapes", "reason"),
    [
        (lambda x, w: functional.conv2d(x, w, stride=2), [(2, 3, 9, 9), (8, 3, 3, 3)], None),
        (
            lambda x, w: functional.conv2d(x, w, padding=1),
            [(2, 3, 9, 9), (8, 3, 3, 3)],
            "the DMA engine cannot pad an image",
        ),
        (lambda x, w: functional.conv2d(x, w, groups=2), [(2, 6, 9, 9), (8, 3, 3, 3)], None),
        (lambda x: x.T.reshape(5, 7) + 1, [(5, 7)], "the DMA engine needs evenly spaced elements"),
        (lambda x: x.exp(), [(5,)], "the chip has no unit for oar.exp"),
        (lambda x: x.double() + 1, [(5,)], "the chip has no float64"),
        (many_live_tiles, [(2, 1)], "bytes of scratchpad, and the chip has 65536"),
    ],
    ids=["conv", "padding", "groups", "scattered", "op", "dtype", "scratchpad"],
)
def test_what_it_refuses_falls_back_with_a_reason(function, shapes, reason):
    inputs = randoms(*shapes)
    artifact = oarlock.compile(Function(function), inputs, target="npu")
    reasons = [entry["reason"] for entry in artifact.summary()["fallbacks"]]
    assert any(reason in given for given in reasons) if reason else not reasons
    actual = loaded(artifact)(*(x.numpy() for x in inputs))
    np.testing.assert_allclose(actual, function(*inputs), rtol=1e-5, atol=1e-5)


def dma(opcode, *window, buffer=0):
    return [*(("PUSH", value) for value in window), (opcode, 0, buffer)]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ([("MATMUL", 0, 4096, 65536)], "0: the address is not that of a tile in the scratchpad"),
        ([("VADD", 0, 4, 0)], "not that of a tile"),
        ([("MATMUL", 0, 0, 4096)], "cannot overwrite a factor"),
        (dma("LOAD", 1, 0, 1, 1, 8), "5: DMA leaves its buffer"),
        (dma("STORE", 0, -1, 1, 2, 1, buffer=1), "DMA leaves its buffer"),
        (dma("LOAD", 0, 0, 0, 33, 1), "the extents do not fit a tile"),
        (dma("LOAD", 0, 0, 0, 1, 1, buffer=2), "no such buffer"),
        ([("ADD",)], "the stack is empty"),
        ([("PUSH", 1)] * 65, "the stack is full"),
        ([("PUSH", 2**62), ("PUSH", 2), ("MUL",)], "overflows 64 bits"),
        ([("GET", 64)], "no such register"),
        ([("PUSH", 0), ("BRANCH", 3)], "no such target"),
    ],
)
def test_the_simulator_enforces_the_rules_of_the_chip(code, message, monkeypatch):
    instructions = [Instruction(Opcode[name], tuple(operands)) for name, *operands in code]
    monkeypatch.setattr(encode, "_kernels", lambda _: {"add_0": instructions})
    x = np.ones(8, np.float32)
    model = loaded(oarlock.compile(lambda x: x + 1, (x,), target="npu"))
    with pytest.raises(oarlock.Error, match=f"add_0, instruction .*{message}"):
        model(x)


def test_code_that_is_cut_short_is_not_loaded(monkeypatch):
    whole = encode.image
    monkeypatch.setattr(encode, "image", lambda program: whole(program)[:-8])
    artifact = oarlock.compile(lambda x: x + 1, (np.ones(8, np.float32),), target="npu")
    with pytest.raises(oarlock.Error, match="no whole kernel named add_0"):
        loaded(artifact)


def test_its_passes_are_listed(capsys):
    with pytest.raises(SystemExit):
        opt.main(["--help"])
    listed = capsys.readouterr().out
    assert all(f"--npu-{name} " in listed for name in ("expand", "tile", "hoist", "allocate"))
