"""Calls of the core overloads that eager PyTorch makes for few OpInfo samples, or for none."""

import functools

import torch

from opinfo.samples import DIRECT, Sample

aten = torch.ops.aten


def _with_scalars():
    floats = [torch.randn(3, 5) * 4, torch.tensor(2.0), torch.randn(0, 2), torch.arange(-4.0, 5)]
    whole = torch.arange(-9, 9).reshape(3, 6)
    arithmetic = ("add", "sub", "mul", "div", "fmod", "remainder")
    for name in (*arithmetic, "eq", "ne", "lt", "le", "gt", "ge"):
        for x in (*floats, whole):
            yield from ((getattr(aten, name).Scalar, x, number) for number in (2, -1.5))
    for x in (*floats, whole):
        yield from ((op, x, 3, -2) for op in (aten.add.Scalar, aten.sub.Scalar))
        yield from ((aten.div.Scalar_mode, x, -2, {"rounding_mode": m}) for m in ("floor", "trunc"))
        yield from ((aten.clamp.default, x, *ends) for ends in ((-1, 2), (None, 0.5), (3, -3)))
        yield from ((aten.pow.Scalar, base, x) for base in (2, 0.5))
        yield from ((aten.pow.Tensor_Scalar, x, exponent) for exponent in (2, 0.5, -1.0, 2.5))
    for op in (aten.bitwise_and.Scalar, aten.bitwise_or.Scalar, aten.bitwise_xor.Scalar):
        yield from ((op, whole, 6), (op, whole, -3), (op, whole > 0, True))


def _layers():
    for image in (torch.randn(2, 3, 7, 6), torch.randn(1, 3, 1, 5)):
        statistics = (torch.randn(3), torch.rand(3) + 0.1, 0.1, 1e-5)
        for affine in ((None, None), (torch.randn(3), torch.randn(3))):
            yield aten._native_batch_norm_legit_no_training.default, image, *affine, *statistics
        for size, factors in (([9, 4], None), (None, [1.7, 2.0])):
            yield aten.upsample_nearest2d.vec, image, size, factors
            yield from ((aten.upsample_bilinear2d.vec, image, size, c, factors) for c in (0, 1))
        yield from ((aten.adaptive_avg_pool1d.default, image[0], [n]) for n in (1, 4, 9))
        yield aten.avg_pool1d.default, image[0], [2]
        yield aten.avg_pool1d.default, image[0], [3], [2], [1], True, False
        yield from ((aten.var.dim, image, [1, -1], unbiased) for unbiased in (False, True))
        yield aten.native_dropout.default, image, 0.5, False
    yield aten.col2im.default, torch.randn(2, 12, 12), [4, 5], [2, 2], [1, 1], [0, 0], [1, 1]
    yield aten.col2im.default, torch.randn(6, 15), [5, 7], [2, 3], [2, 1], [1, 2], [1, 4]
    table, ids = torch.randn(9, 4), torch.randint(9, (7,))
    starts = torch.tensor([0, 2, 2, 6])
    for mode in range(3):
        yield aten._embedding_bag.default, table, ids, starts, False, mode
        yield aten._embedding_bag.default, table, ids, starts, False, mode, False, None, False, 3
    yield aten._embedding_bag.default, table, ids, starts, False, 0, False, torch.randn(7)


def _others():
    for x in (torch.randn(4, 3), torch.randn(5, 4)[1:].t()):
        yield aten.alias.default, x
        rows, columns = torch.tensor([[0], [-1]]), torch.tensor([2, -3, 1])
        yield from ((aten.index.Tensor, x, at) for at in ([rows], [None, rows], [rows, columns]))
        yield from ((aten.copy.default, x, source) for source in (-x, torch.arange(x.shape[1])))
        yield aten.atan2.out, x, torch.randn(x.shape), {"out": torch.zeros(x.shape)}
        yield from ((op, x, 0) for op in (aten.sym_size.int, aten.sym_stride.int))
        for op in (aten.sym_numel, aten.sym_storage_offset, aten.sym_is_contiguous):
            yield op.default, x
    yield aten._fft_c2r.default, torch.randn(5, dtype=torch.complex64), [0], 0, 8
    yield aten.rand.default, [3]
    yield aten.randperm.default, 5


def _embedding_bag(*args):
    """Its other three results are private to the gradient, and differ from device to device."""
    return aten._embedding_bag.default(*args)[0]


@functools.cache
def samples():
    torch.manual_seed(0)
    found = []
    for number, (op, *args) in enumerate([*_with_scalars(), *_layers(), *_others()]):
        kwargs = args.pop() if isinstance(args[-1], dict) else {}
        function = _embedding_bag if op is aten._embedding_bag.default else op
        found.append(Sample(str(op), DIRECT, number, function, tuple(args), kwargs))
    return found
