"""`grad`, `value_and_grad`, `vjp` and `jvp` in compiled functions, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree

import oarlock
from oarlock.in_process.scratch import load_contents

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def compiled(function, *args, **options):
    return load_contents(oarlock.compile(function, args, **options)._contents)


def assert_close(ours, theirs, tolerance=2e-5):
    (actual, structure), (expected, wanted) = map(pytree.tree_flatten, (ours, theirs))
    assert structure == wanted
    for a, e in zip(actual, map(np.asarray, expected), strict=True):
        np.testing.assert_allclose(a, e, rtol=0, atol=tolerance * max(np.abs(e).max(), 1e-3))


def in_torch(tree):
    return pytree.tree_map(torch.tensor, tree)


@pytest.mark.parametrize("target", ["cpu", pytest.param("simt", marks=pytest.mark.slow)])
def test_the_gradient_of_a_transformer_layer_is_nested_as_its_weights(target):
    weights = {"table": normal(11, 16), "layers": [(normal(16, 16) / 4, normal(16))]}

    def loss(p, ids):
        ((matrix, scale),) = p["layers"]
        x = oarlock.layer_norm(p["table"][ids]) * scale
        x = x + oarlock.attention(x @ matrix, x, x, causal=True)
        scores = oarlock.log_softmax(oarlock.gelu(x) @ p["table"].T, -1)
        return -scores[..., 3].mean(), x

    def reference(p, ids):
        ((matrix, scale),) = p["layers"]
        x = F.layer_norm(p["table"][ids], [16]) * scale
        x = x + F.scaled_dot_product_attention(x @ matrix, x, x, is_causal=True)
        return -(F.gelu(x) @ p["table"].T).log_softmax(-1)[..., 3].mean(), x

    sizes = (None, {0: oarlock.Dim("batch", min=1, max=8), 1: oarlock.Dim("length", min=1, max=99)})
    step = oarlock.value_and_grad(loss, has_aux=True)
    model = compiled(step, weights, np.zeros((2, 5), np.int64), dynamic_shapes=sizes, target=target)
    # With one key the matrix's gradient is exactly 0, which gives no scale to compare on.
    for ids in (RANDOM.integers(0, 11, extents) for extents in ((1, 2), (3, 70))):
        gradient, value = torch.func.grad_and_value(reference, has_aux=True)(
            *in_torch((weights, ids))
        )
        assert_close(model(weights, ids), (value, gradient))


@pytest.mark.parametrize("target", ["cpu", pytest.param("simt", marks=pytest.mark.slow)])
def test_convolution_and_pooling(target):
    def loss(image, first, second):
        x = oarlock.max_pool(oarlock.relu(oarlock.conv(image, first, stride=2, padding=1)), (2, 2))
        return (oarlock.conv(x, second, padding=1, groups=4) ** 2).sum()

    def reference(image, first, second):
        x = F.max_pool2d(F.conv2d(image, first, stride=2, padding=1).relu(), 2)
        return (F.conv2d(x, second, padding=1, groups=4) ** 2).sum()

    inputs = normal(2, 3, 14, 17), normal(16, 3, 3, 3), normal(16, 4, 3, 3)
    ours = compiled(oarlock.grad(loss, (0, 1, 2)), *inputs, target=target)(*inputs)
    assert_close(ours, torch.func.grad(reference, (0, 1, 2))(*in_torch(inputs)))


def test_the_gradient_of_a_loss_that_holds_second_derivatives():
    def residual(library, grad):
        def loss(weights, x):
            def field(x):
                return (library.tanh(x @ weights[0]) @ weights[1]).sum()

            curvature = grad(lambda x: grad(field)(x).sum())(x)
            return ((curvature + library.sin(x)) ** 2).mean()

        return grad(loss)

    inputs = [normal(1, 12), normal(12, 1)], normal(9, 1)
    ours = compiled(residual(oarlock, oarlock.grad), *inputs)(*inputs)
    assert_close(ours, residual(torch, torch.func.grad)(*in_torch(inputs)))


def test_both_products_with_the_jacobian():
    def products(library, transforms):
        def function(a, pair):
            return {"sum": library.exp(a) * pair[0] + pair[1], "flat": (a @ pair[1]).reshape(-1)}

        def both(a, b, c):
            result, pull_back = transforms.vjp(function, a, (b, c))
            return pull_back(result), transforms.jvp(function, (a, (b, c)), (c, (a, b)))

        return both

    inputs = normal(4, 4), normal(4, 4), normal(4, 4)
    ours = compiled(products(oarlock, oarlock), *inputs)(*inputs)
    assert_close(ours, products(torch, torch.func)(*in_torch(inputs)))


def test_nested_derivatives_of_one_value_stay_apart():
    def function(x):
        inner = oarlock.grad(lambda x: x * oarlock.grad(lambda y: x + y)(x))(x)
        held = oarlock.grad(lambda x: x * oarlock.stop_gradient(x))(x)
        return inner, held, oarlock.grad(lambda y: x * x)(x)

    x = np.array(3, np.float32)
    assert compiled(function, x)(x) == (1, 3, 0)


def test_activations_have_pytorchs_slopes_at_zero_and_far_out():
    names = ("relu", "sigmoid", "silu", "gelu", "tanh", "abs")
    x = np.array([-1e4, -100, -20, -0.0, 0, 1e-3, 20, 100, 1e4], np.float32)

    def slopes(x):
        return [oarlock.grad(lambda x, n=n: getattr(oarlock, n)(x).sum())(x) for n in names]

    functions = [getattr(F, name, None) or getattr(torch, name) for name in names]
    expected = [torch.func.grad(lambda x, f=f: f(x).sum())(torch.tensor(x)) for f in functions]
    assert_close(compiled(slopes, x)(x), expected)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (oarlock.grad(oarlock.sin), r"must be a scalar, but has the shape \[2, 32\]"),
        (oarlock.grad(lambda x: (x.sum(), x)), "must be a scalar, but is a tuple"),
        (oarlock.grad(lambda x: x.sum(), has_aux=True), "must return a pair"),
        (oarlock.grad(lambda x: x.sum(), 1), "argnums is 1, but must name some of 1 positional"),
        (oarlock.grad(lambda x: x.argmax()), "only float tensors .* a result is of int64"),
        (lambda x: oarlock.grad(oarlock.sum)(x > 0), "an argument is of bool"),
        (lambda x: oarlock.jvp(oarlock.sin, (x,), (x.T,)), r"a tangent has the shape \[32, 2\]"),
        (lambda x: oarlock.vjp(oarlock.sin, x)[1]([x]), "must be nested as the results are"),
        (
            oarlock.grad(lambda x: oarlock.quantize(x, "fp8")[1].sum()),
            r"quantize in .*test_transforms.py:\d+\) has no gradient",
        ),
    ],
)
def test_what_cannot_be_differentiated_is_refused(function, message):
    with pytest.raises(oarlock.Error, match=message):
        oarlock.compile(function, (normal(2, 32),))
