"""PyTorch modules that use complex numbers, FFTs and derivatives, against PyTorch itself."""

import copy

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from backends import interpret
from random_shardings import MESHES, simulated_at_random
from science_models import assert_close, compiled, example
from torch import nn
from torch.autograd import grad
from torch.utils import _pytree as pytree

import oarlock
from oarlock.cli.main import main
from oarlock.torch_import import import_module
from oarlock.torch_import.arrays import to_array

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *xs):
        return self.function(*xs)


def assert_same(actual, expected, units=16):
    pairs = zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True)
    for number, (ours, theirs) in enumerate(pairs):
        assert ours.dtype == to_array(theirs).dtype, number
        assert_close(ours, to_array(theirs), units, f"result {number}")


def check_interpreted(module, *inputs, units=16):
    run = interpret(import_module(module, inputs, {}, None))
    assert_same(run(*map(to_array, inputs)), module(*inputs), units)


def assorted(z, x):
    written = torch.zeros(3, 6, dtype=torch.cfloat)
    written[:, 1:5] = z
    written.imag[0] += 1
    written.conj()[2] *= 2j
    return (
        (torch.polar(x.abs(), x), torch.complex(x, 2 * x), torch.view_as_real(z), written),
        (z.mH @ z, torch.vdot(z[0], z[1]), torch.addcmul(z, z, z, value=1j), z.sub(x, alpha=2j)),
        (z.norm(dim=1), z.norm(3), z.std(0), z.sgn(), z.angle(), z.isfinite(), z.bool()),
        (z * x.double(), x.double() * 1j, x * z[0, 0].cdouble(), x.long() + 1j, x.to(torch.cfloat)),
        (F.pad(z, (1, 2)), z.roll(1, 1), z.tril(), F.conv1d(z, z[None, :, :2].conj())),
        (torch.fft.hfft(z), torch.fft.ihfft2(x, norm="ortho"), torch.fft.ifftshift(z)),
        (torch.fft.irfft2(z, (4, 5)), torch.fft.fftn(x, (-1, 6)), torch.fft.rfftfreq(5, 0.3)),
    )


def test_assorted_ops():
    check_interpreted(Function(assorted), torch.randn(3, 4, dtype=torch.cfloat), torch.randn(3, 4))


class Rotary(nn.Module):
    """The rotary embedding in the form that Llama's authors published: a complex product."""

    def __init__(self):
        super().__init__()
        angles = torch.outer(torch.arange(32.0), 10000 ** -torch.linspace(0, 1, 4))
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles))

    def forward(self, x, spin):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * self.turns[: x.shape[1], None] * spin).flatten(3)


def test_a_complex_rotary_embedding_at_any_length(tmp_path):
    module, spin = Rotary(), torch.randn(4, dtype=torch.cfloat)
    shapes = [{1: torch.export.Dim("length", max=32)}, None]
    exported = torch.export.export(module, (torch.randn(2, 5, 3, 8), spin), dynamic_shapes=shapes)
    model = compiled(exported, ())
    for length in (1, 32):
        x = torch.randn(2, length, 3, 8)
        assert_same(model(x, spin.conj()), module(x, spin.conj()))
    torch.export.save(exported, tmp_path / "rotary.pt2")
    assert not main(["verify", str(tmp_path / "rotary.pt2")])


@slow
def test_a_decomposed_program():
    def transforms(x):
        half = torch.fft.rfft2(x, norm="ortho")
        return half, torch.fft.irfft(half, 7), torch.fft.ifft(half, dim=0), torch.fft.fft(x)

    x = torch.randn(3, 6)
    exported = torch.export.export(Function(transforms), (x,)).run_decompositions()
    assert "_fft_c2r" in str(exported.graph)
    assert_same(compiled(exported, ())(x), transforms(x))


@pytest.mark.parametrize("mesh", MESHES)
def test_transforms_under_random_shardings(mesh):
    module = Function(lambda x: torch.fft.irfft(torch.fft.rfft(x) ** 2 * 1j))
    x = torch.randn(4, 96)
    program = import_module(module, (x,), {}, None)
    run = interpret(program, simulated_at_random(program, MESHES[mesh], mesh, density=0.7))
    assert_same(run(x.numpy()), module(x))


def pytorch_losses(module, batches, rates, **settings):
    optimizer, losses = torch.optim.AdamW(module.parameters(), **settings), []
    for batch, rate in zip(batches, rates, strict=True):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss = module(*map(torch.from_numpy, batch))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def cosine(peak, steps):
    return peak * (1 + np.cos(np.pi * np.arange(steps) / steps)) / 2


def test_the_operator_example_trains_as_pytorch_does(tmp_path):
    fno, steps = example("fno"), 8
    model = fno.RelativeError(fno.Operator(width=8, modes=5, depth=2))
    twin, random = copy.deepcopy(model), np.random.default_rng(0)
    batches = [fno.sample(random) for _ in range(steps)]
    expected = pytorch_losses(twin, batches, cosine(fno.LEARNING_RATE, steps))
    np.testing.assert_allclose(fno.train(model, steps, tmp_path), expected, rtol=1e-4)
    assert expected[-1] < expected[0]
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-3, atol=1e-4)

    # A checkpoint holds complex weights as such, in both directions.
    oarlock.load(tmp_path / "step.oar").save_weights(tmp_path / "first.safetensors")
    twin.load_state_dict(safetensors.torch.load_file(tmp_path / "first.safetensors"))
    safetensors.torch.save_file(model.state_dict(), tmp_path / "last.safetensors")
    inputs = tuple(map(torch.from_numpy, batches[0]))
    assert twin(*inputs).item() == pytest.approx(expected[0], 1e-6)
    resumed = oarlock.load(tmp_path / "step.oar", weights=tmp_path / "last.safetensors")
    assert resumed(*inputs) == pytest.approx(model(*inputs).item(), 1e-5)


def test_the_operators_data_solves_burgers_equation():
    fno = example("fno")
    before, after = fno.sample(np.random.default_rng(0), 2)
    u, k, step = before.astype(float), np.arange(fno.POINTS // 2 + 1), 1e-3

    def rate(u):
        return np.fft.irfft(-0.5j * k * np.fft.rfft(u * u) - fno.VISCOSITY * k**2 * np.fft.rfft(u))

    for _ in range(round(fno.DURATION / step)):
        u = u + step * rate(u + step / 2 * rate(u))
    np.testing.assert_allclose(after, u, atol=1e-4)


class Poisson(nn.Module):
    """The physics-informed example, as it is written in PyTorch."""

    def __init__(self, pinn, is_functional):
        super().__init__()
        self.boundary_weight, self.is_functional = pinn.BOUNDARY_WEIGHT, is_functional
        self.weights = nn.ParameterList(torch.tensor(x["weight"]) for x in pinn.layers)
        self.biases = nn.ParameterList(torch.tensor(x["bias"]) for x in pinn.layers)

    def network(self, points):
        hidden = 2 * points - 1
        for number, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            hidden = (hidden.tanh() if number else hidden) @ weight + bias
        return hidden[:, 0]

    def curvature(self, points, axis):
        if self.is_functional:
            slopes = torch.func.grad(lambda x: self.network(x).sum())
            return torch.func.grad(lambda x: slopes(x)[:, axis].sum())(points)[:, axis]
        points = points.detach().requires_grad_()
        u = self.network(points)
        (slopes,) = grad(u, points, torch.ones_like(u), create_graph=True)
        return grad(slopes[:, axis].sum(), points, create_graph=True)[0][:, axis]

    def forward(self, inner, boundary):
        source = 2 * torch.pi**2 * torch.sin(torch.pi * inner).prod(1)
        residual = self.curvature(inner, 0) + self.curvature(inner, 1) + source
        return (residual**2).mean() + self.boundary_weight * (self.network(boundary) ** 2).mean()


def test_the_physics_example_trains_as_pytorch_does(tmp_path):
    pinn, steps, random = example("pinn"), 10, np.random.default_rng(0)
    # The first is the compiler's example.
    batches = [pinn.sample(random) for _ in range(steps + 1)][1:]
    rates = cosine(pinn.LEARNING_RATE, steps)
    expected = pytorch_losses(Poisson(pinn, False), batches, rates, weight_decay=0)
    losses, error = pinn.train(steps, tmp_path)
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    assert np.isfinite(error)


@slow
def test_the_physics_example_finds_the_solution(tmp_path):
    assert example("pinn").train(2000, tmp_path)[1] < 5e-3


@slow
@pytest.mark.parametrize("is_functional", [False, True])
def test_a_module_that_differentiates_is_trained(is_functional):
    pinn = example("pinn")
    pinn.layers = [pinn.layers[0], pinn.layers[-1]]
    module, batch = Poisson(pinn, is_functional), pinn.sample(np.random.default_rng(0))
    inputs = tuple(map(torch.from_numpy, batch))
    step = compiled(module, inputs, optimizer=oarlock.optim.AdamW(lr=0.01))
    losses = [step(*batch) for _ in range(4)]
    np.testing.assert_allclose(losses, pytorch_losses(module, [batch] * 4, [0.01] * 4), rtol=1e-4)


def test_derivatives_in_inference_keep_what_stops_them():
    def forces(x, z):
        x = x.clone().requires_grad_()
        energy = (x.sin() * x.detach()).sum()
        with torch.no_grad():
            constant = x.exp()
            with torch.enable_grad():
                inner = grad((x**3).sum() + energy, x, retain_graph=True)[0]
        untracked = grad(energy, x, retain_graph=True)[0]
        both = torch.func.grad_and_value(lambda y, z: ((y * x * z).abs().sum(), y), (0, 1), True)
        return inner, grad((untracked * constant * x).sum() + energy, x), both(x, z)

    inputs = torch.randn(5), torch.randn(5, dtype=torch.cfloat)
    assert_same(compiled(Function(forces), inputs)(*inputs), forces(*inputs))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.cfloat().cosh(), "aten.cosh.*is not supported for complex numbers"),
        (lambda x: x.cfloat().float(), "would drop the imaginary part"),
        (lambda x: x.half() * 1j, "torch.complex32 is not supported"),
        (lambda x: x.clone().requires_grad_().sum().backward(), "but not with backward"),
        (torch.func.vmap(torch.func.grad(torch.sin)), "under vmap"),
        (torch.func.hessian(torch.sum), "with another transform"),
        (torch.func.grad(torch.sin), "must return a real scalar"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_refusals(function, message):
    with pytest.raises(oarlock.Error, match=message):
        oarlock.compile(Function(function), (torch.randn(3),))
