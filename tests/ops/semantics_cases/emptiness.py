"""Empty and 0-d tensors."""

import torch
import torch.nn.functional as F
from harness import Case, case


@case
def empty_contractions_are_zero():
    def model(left, right, bias, queries, keys):
        return (
            left @ right,
            F.linear(left, right.t(), bias),
            torch.baddbmm(bias, left[None], right[None], beta=2),
            right.t() @ right,
            right @ bias,
            left[0] @ right[:, 0],
            torch.einsum("ij,jk->ki", left, right),
            F.scaled_dot_product_attention(queries, keys, keys),
        )

    shapes = [(3, 0), (0, 5), (5,), (1, 2, 3, 4), (1, 2, 0, 4)]
    return Case(model, [torch.randn(shape) for shape in shapes])


@case
def empty_reductions_give_identities():
    def model(x):
        over_nothing = (x.sum(1), x.prod(1), x.mean(1), x.var(1), x.any(1), x.all(1), x.norm(dim=1))
        of_nothing = (x.amax(0), x.argmin(2), x.cumsum(1), x.softmax(1), x.log_softmax(1))
        return *over_nothing, *of_nothing, x.mean(), x.logsumexp(1), *x.sort(1)

    return Case(model, [torch.randn(2, 0, 3)])


@case
def empty_pieces_and_indices():
    def model(x, nothing, ids):
        return (
            torch.cat([nothing, x, x[4:], torch.zeros(0)]),
            F.pad(nothing, (1, 1, 2, 0), value=7),
            x[ids],
            F.embedding(ids, x),
            x.index_add(0, ids, nothing),
            x[3:1].exp().reshape(3, 0),
            nothing.flip(0).roll(1, 0).repeat(2, 2),
            F.conv1d(nothing[:, None], x[:2, None, :2]),
        )

    return Case(model, [torch.randn(4, 3), torch.randn(0, 3), torch.zeros(0, dtype=torch.long)])


@case
def zero_dimensional_accepts_axes():
    def along(x, first, axis):
        return (
            *(f(x, axis) for f in (torch.sum, torch.prod, torch.amin, torch.argmax, torch.any)),
            *(
                f(x, axis)
                for f in (torch.cumprod, torch.log_softmax, torch.logsumexp, torch.squeeze)
            ),
            *x.min(axis, keepdim=True),
            *x.cummax(axis),
            *x.sort(axis),
            *x.topk(1, axis),
            x.transpose(axis, 0).flip(axis),
            x.gather(axis, first),
            x.scatter_add(axis, first, x),
            x.index_select(axis, first),
        )

    return Case(
        lambda x, first: (
            along(x, first, 0),
            along(x, first, -1),
            x.flatten(),
            x.var(correction=0),
        ),
        [torch.tensor(1.5), torch.tensor(0)],
    )
