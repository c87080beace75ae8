"""Gradients against PyTorch's autograd. A composite can be right in value and wrong in slope."""

import operator_cases  # noqa: F401
import pytest
import rare_operator_cases  # noqa: F401
import semantics_cases  # noqa: F401
import torch
import torch.nn.functional as F
from harness import CASES, Function
from pytorch_gradients import differences

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

INF = float("inf")
# PyTorch cannot differentiate these by all of their inputs.
UNDIFFERENTIABLE = {
    "operator.norms",
    "semantics.aliasing_norms_update_their_statistics",
    "semantics.aliasing_writes_through_views",
}
# The outputs whose gradients differ.
KNOWN = {
    # A table that `max_norm` writes to is refused as a parameter, and here gets no gradient.
    "rare_operator.flat_writes_and_first_nonzeros": {"output3"},
    # A running extreme of NaN.
    "semantics.nan_survives_reductions": {"output9", "output11"},
    # The subtraction of the mean leaves both with three digits.
    "semantics.reductions_variance_of_large_values": {"output1", "output2"},
    # At these factors PyTorch's backward reads other pixels than its own forward.
    "semantics.windows_of_nearest_resizing": {"output12", "output13"},
    "semantics.windows_of_smooth_resizing": {"output8"},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name not in UNDIFFERENTIABLE])
def test_a_cases_gradients(name):
    case = CASES[name]()
    found = dict(differences(case.module, case.inputs))
    assert found.keys() == KNOWN.get(name, set()), found


def at_zeros_and_ties(x, table, ids):
    image, masked = x.round()[None], x.masked_fill(x > 0.5, -INF)
    smooth = "sinh cosh asinh erfc erfinv sigmoid abs sign relu square"
    return {
        **{name: getattr(torch, name)(x) for name in smooth.split()},
        **{name: getattr(F, name)(x * 100) for name in ("softplus", "silu", "mish", "logsigmoid")},
        "gamma": ((x + 2).lgamma(), (x + 2).digamma()),
        "norms": ([x.norm(p, 1) for p in (0.5, 1, 2, 3, INF)], x.std(1), F.normalize(x)),
        "distances": (torch.cdist(x, x), F.pdist(x[[0, 0, 1]]), F.cosine_similarity(x, x.flip(0))),
        "bounds": (x.clamp(0, 0.5), x.clamp_max(0), x.clamp(x.flip(1)), F.hardtanh(x, 0, 0.5)),
        "ties": (x.max(1)[0], x.min(0, True)[0], x.amax(1), x.maximum(torch.zeros_like(x))),
        "pools": (F.max_pool2d(image + x, 3, 2, 1), F.adaptive_max_pool2d(image + x, (2, 3))),
        "powers": (x**2, x**3, x.abs() ** x.flip(1).abs().add(1), x.prod(1), x.cumprod(1)),
        "masks": (masked.logsumexp(1), masked.softmax(1), masked.logaddexp(x)),
        "rows": (F.embedding(ids, table, 1), F.embedding(ids, table, scale_grad_by_freq=True)),
        "writes": (table.index_put((ids,), x[0, :2], True), x * x.sum().item()),
    }


def test_gradients_at_zeros_ties_and_masks():
    x = torch.tensor([[0, 0, 0, 0], [0.5, 0.5, -0.25, 0], [0.75, -0.5, 0.75, -0.5]]).double()
    inputs = [x, torch.randn(4, 2).double(), torch.tensor([1, 3, 3, 0, 1])]
    assert not list(differences(Function(at_zeros_and_ties), inputs))
