"""Indices, in and out of range."""

import torch
import torch.nn.functional as F
from harness import Case, case


@case
def indices_out_of_range_fail():
    names = ["embedding", "index", "index_select", "gather", "scatter", "index_put", "one_hot"]

    def model(x, *ids):
        return (
            F.embedding(ids[0], x),
            x[ids[1]],
            x.index_select(0, ids[2]),
            x.gather(0, ids[3][:, None]),
            x.scatter(0, ids[4][:, None], 1.0),
            x.index_put((ids[5],), torch.tensor(2.0)),
            F.one_hot(ids[6], 5),
        )

    def call(position=None, bad=0):
        ids = [torch.tensor([4, bad if i == position else 2, 0]) for i in range(len(names))]
        return [torch.arange(15.0).view(5, 3), *ids]

    rejected = [
        (call(position, bad), rf"out of range.*aten\.{name}\b")
        for position, name in enumerate(names)
        for bad in (5, 2**32, -6 if name in ("index", "index_put") else -1)
    ]
    return Case(model, call(), more=[call(1, -5), call(5, -2)], rejected=rejected)


@case
def indices_fail_when_nothing_else_would_notice():
    """The lookup feeds only a reduction, and its indices are 32 bits wide."""
    table, good = torch.randn(4, 40), torch.tensor([[3, 0]], dtype=torch.int32)
    return Case(
        lambda table, ids: F.embedding(ids, table).sum(),
        [table, good],
        rejected=[([table, good + 1], "out of range"), ([table, good - 1], "out of range")],
        tolerance=1e-5,
    )
