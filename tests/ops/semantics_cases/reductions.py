"""Reductions of every kind, over any axes."""

import torch
import torch.nn.functional as F
from harness import Case, case

INF = float("inf")


@case
def reductions_over_any_axes():
    def model(x):
        results = []
        for axes, keep in (((0,), False), ((-1,), True), ((2, 0), False), ((1, 3), True)):
            kinds = (torch.sum, torch.mean, torch.amax, torch.amin, torch.logsumexp)
            results += [f(x, axes, keepdim=keep) for f in (*kinds, torch.var, torch.std)]
            results += [(x > 1).any(axes, keep), (x > -1).all(axes, keep), x.norm(3, axes, keep)]
        return results

    return Case(model, [torch.randn(3, 4, 2, 19)])


@case
def reductions_of_every_kind():
    def model(x, whole):
        spread = (x.var(unbiased=False), *torch.var_mean(x, 1, correction=2), *torch.std_mean(x))
        norms = [torch.linalg.vector_norm(x, order, 1) for order in (0, 1, 2, -INF, 0.5)]
        products = (x.prod(1), x[0].prod(), whole.prod(0, True), x.sum(0, dtype=torch.double))
        truth = (whole.any(), whole.byte().all(1), whole.any(dim=()), whole.count_nonzero(0))
        return spread, norms, products, truth, (*x.aminmax(dim=0), x.nansum(), x.median(), x.min())

    return Case(model, [torch.randn(5, 7), torch.randint(-3, 4, (4, 6), dtype=torch.int32)])


@case
def reductions_that_run_or_rank():
    def model(x, whole):
        running = [
            (t.cumsum(a), t.cumprod(a), *t.cummax(a), *t.cummin(a)) for t, a in ((x, 1), (whole, 0))
        ]
        ranked = (
            *x.topk(3, 1),
            *x.topk(2, 0, largest=False),
            *x.kthvalue(2, -1),
            *x.median(1, True),
        )
        return running, ranked, tuple(whole.sort(dim=1, descending=True, stable=True))

    return Case(model, [torch.randn(3, 8, 5), torch.randint(-2, 3, (6, 9), dtype=torch.int16)])


@case
def reductions_variance_of_large_values():
    x = torch.randint(-8, 9, (4, 64)) + 30000.0
    return Case(
        lambda x: (x.var(1), F.layer_norm(x, [64]), x.logsumexp(1), x.softmax(1)),
        [x],
        tolerance=1e-3,
    )
