"""`torch.compile(backend="oarlock")`, against eager PyTorch."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import oarlock
from oarlock.torch_import.dynamo import programs
from oarlock_dialects import operations

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    """The names of the ops in each program that is compiled."""
    found, load = [], programs.load_program

    def noting(program):
        found.append({op.name for op in operations.nested_ops(program.main())})
        return load(program)

    monkeypatch.setattr(programs, "load_program", noting)
    torch.compiler.reset()
    torch.manual_seed(0)
    return found


def on_oarlock(model, **options):
    return torch.compile(model, backend="oarlock", **options)


def train_both(model, batches, loss_of=lambda model, x: model(x).square().mean(), **options):
    reference = copy.deepcopy(model)
    sides = [(on_oarlock(model, **options), model), (reference, reference)]
    optimizers = [torch.optim.SGD(owner.parameters(), 0.1, 0.9) for _, owner in sides]
    for batch in batches:
        losses = [loss_of(function, batch) for function, _ in sides]
        assert_close(*losses)
        for loss, optimizer in zip(losses, optimizers, strict=True):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        assert_close(*([p.grad for p in owner.parameters()] for _, owner in sides))
        assert_close(model.state_dict(), reference.state_dict())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(8), nn.Linear(8, 24)

    def forward(self, x):
        heads = self.mix(self.norm(x)).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2) + x


def test_training_runs_both_graphs_with_fused_attention_and_norms(compiled):
    train_both(Block(), torch.randn(3, 2, 5, 8))
    forward, backward = compiled
    assert {"oar.attention", "oar.layer_norm"} <= forward
    assert {"oar.attention", "oar.gradient"} <= backward


def test_graph_breaks_writes_strides_and_aliases(compiled):
    def function(x, counter):
        counter += 1
        x[0] *= 2
        y = x.T * 3
        if y.sum() > -1e9:
            y.relu_()
        z = y + 1
        return y.T.view(-1), z, z[0], x[1:]

    ours = [torch.randn(3, 4), torch.zeros((), dtype=torch.int64)]
    theirs = copy.deepcopy(ours)
    for _ in range(2):
        actual, expected = on_oarlock(function)(*ours), function(*theirs)
        assert_close(actual, expected, check_stride=True)
        for results in (actual, expected):
            results[2].zero_(), results[3].neg_()
        assert_close((actual, ours), (expected, theirs))
    assert len(compiled) == 2


def test_one_program_serves_every_size(compiled):
    def function(x):
        return x.flatten().softmax(0)[1:] / x.shape[0]

    for shape in ((3, 4), (5, 2), (40, 7)):
        x = torch.randn(shape)
        assert_close(on_oarlock(function, dynamic=True)(x), function(x))
    assert len(compiled) == 1


def test_what_cannot_run_is_an_error():
    message = r"linalg_svd \(test_torch_compile.py:\d+\): is not"
    with (
        torch._dynamo.config.patch(suppress_errors=True),
        pytest.raises(oarlock.Error, match=message),
    ):
        on_oarlock(lambda x: torch.linalg.svd(x)[1] + 1)(torch.randn(3, 3))
    with pytest.raises(oarlock.Error, match="on the CPU, but one is on meta"):
        on_oarlock(lambda x: x * 2)(torch.ones(3, device="meta"))
    with pytest.raises(Exception, match="oarlock takes no mode"):
        on_oarlock(lambda x: x - 2, mode="max-autotune")(torch.ones(3))


@slow
def test_the_backend_is_found_without_importing_oarlock():
    script = "import torch; print(torch.compile(lambda x: x + 1, backend='oarlock')(torch.ones(1)))"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout == "tensor([2.])\n", run.stderr


@slow
def test_an_index_out_of_range_fails_the_call():
    with pytest.raises(oarlock.Error, match="out of range"):
        on_oarlock(nn.Embedding(4, 2))(torch.tensor([7]))


@slow
def test_training_with_changing_sizes(compiled):
    train_both(Block(), [torch.randn(*sizes, 8) for sizes in ((2, 5), (3, 7), (4, 70), (6, 2))])
    assert len(compiled) == 4


@slow
def test_batch_norm_updates_its_buffers():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    train_both(model, torch.randn(3, 4, 3, 8, 8))
    x = torch.randn(2, 3, 8, 8).contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        assert_close(on_oarlock(model.eval())(x), model(x))


@slow
def test_training_across_a_graph_break_with_a_backward_of_its_own():
    class Reversal(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 1

        @staticmethod
        def backward(context, gradient):
            return -gradient

    class Model(Block):
        def forward(self, x):
            y = Reversal.apply(self.mix(self.norm(x)))
            torch._dynamo.graph_break()
            return y.tanh_() * y.detach()

    train_both(Model(), torch.randn(2, 3, 8))


@slow
def test_training_under_checkpointing_and_through_complex_numbers():
    class Model(Block):
        def forward(self, x):
            # Its mask is drawn, and keeps everything.
            inner = lambda y: F.dropout(Block.forward(self, y), 1e-12)  # noqa: E731
            y = F.logsigmoid(checkpoint(inner, x, use_reentrant=False))
            return torch.fft.irfft(torch.fft.rfft(y) * (1 + 2j))

    train_both(Model(), torch.randn(1, 2, 3, 8))


@slow
def test_dropout_is_fresh_repeatable_and_the_same_in_both_graphs():
    function, x = on_oarlock(nn.Dropout(0.25)), torch.ones(200, 100, requires_grad=True)
    torch.manual_seed(1)
    first, second = function(x), function(x)
    torch.manual_seed(1)
    assert torch.equal(first, function(x)) and not torch.equal(first, second)
    assert_close(first.unique(), torch.tensor([0, 4 / 3]))
    assert abs((first == 0).float().mean() - 0.25) < 0.015
    first.sum().backward()
    assert_close(x.grad, first)


@slow
def test_an_optimizers_step():
    ours = nn.Linear(4, 3)
    theirs = copy.deepcopy(ours)
    for model, wrap in ((ours, on_oarlock), (theirs, lambda step: step)):
        step = wrap(torch.optim.AdamW(model.parameters(), 0.1).step)
        for _ in range(2):
            model(torch.ones(4)).square().sum().backward()
            step()
    assert_close(ours.state_dict(), theirs.state_dict())


@slow
def test_numbers_that_change(compiled):
    def function(x, rate, shift):
        return x * rate + shift

    x = torch.randn(5)
    for step in range(1, 7):
        assert_close(on_oarlock(function)(x, 1 / step, step), function(x, 1 / step, step))
    assert len(compiled) <= 2
    with pytest.warns(match="anew for each of its sizes"):
        assert_close(on_oarlock(function)(x, 0.5, -3), function(x, 0.5, -3))


@slow
def test_narrow_floats_and_autocast():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()), torch.randn(4, 8)
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = on_oarlock(model)(x), model(x)
    assert_close(actual, expected)
    actual.mul_(2)
    gradients = [torch.autograd.grad(y.sum(), model[0].weight) for y in (actual, expected * 2)]
    assert_close(*([g[0].bfloat16()] for g in gradients))


@slow
@pytest.mark.filterwarnings("ignore:Oarlock compiles a graph anew")
@pytest.mark.parametrize("family", ["Llama", "GPT2", "Bert"])
def test_tiny_transformers(family, compiled):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 50}
    extra = {"Llama": {"num_key_value_heads": 2}, "GPT2": {"n_positions": 32}, "Bert": {}}[family]
    config = getattr(transformers, f"{family}Config")(**sizes, **extra, intermediate_size=32)
    kind = "MaskedLM" if family == "Bert" else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config).eval()

    def loss_of(model, ids):
        mask = torch.ones_like(ids)
        mask[0, -2:] = 0
        return model(input_ids=ids, attention_mask=mask, labels=ids).loss

    train_both(model, [torch.randint(50, size) for size in ((2, 6), (3, 9), (4, 5))], loss_of)
    assert sum("oar.attention" in names for names in compiled) == 4
    ids = torch.randint(50, (2, 7))
    with torch.no_grad():
        assert_close(on_oarlock(model)(ids).logits, model(ids).logits)
    loss_of(on_oarlock(model.train()), ids).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())
