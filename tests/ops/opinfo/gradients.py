"""Compares the gradients of OpInfo samples with PyTorch's, in f64 and complex128, interpreted.

Complex results are compared too, since the record has none. Arguments are patterns of entries.
"""

import fnmatch
import itertools
import random
import sys
import warnings

import torch
from pytorch_gradients import differences

from oarlock_dialects.errors import CompileError
from opinfo.samples import ENTRIES, Sample

_SAMPLES, _MOST_LOOKED_AT, _MOST_ELEMENTS = 4, 200, 2000
# Entries that are left out, and why.
KNOWN = {
    "*empty*": "the elements are undefined",
    "*dropout*": "random",
    "*rand*": "random",
    "normal*": "random",
    "nn.functional.multi_head_attention_forward": "random",
    "as_strided.partial_views": "the inputs' storage is not copied with them",
    "as_strided_scatter": "PyTorch's gradient of the base has its mask inverted",
    "native_group_norm": "PyTorch gives the statistics no gradient",
    "nn.functional.max_unpool?d": "PyTorch also credits the writes that a later one replaces",
    "nn.functional.hardsigmoid": "PyTorch's slope is a sixth in f32",
    "to_sparse": "PyTorch refuses complex numbers",
    "nn.functional.scaled_dot_product_attention": "a saturated softmax leaves errors of 2e-14",
    "sgn": "PyTorch's gradient is a tensor without data",
}


class _Calls(torch.nn.Module):
    """Only the tensors that the sample differentiates by are inputs."""

    def __init__(self, samples):
        super().__init__()
        self.samples = samples

    def inputs(self):
        return [x.detach() for sample in self.samples for x in sample.tensors if x.requires_grad]

    def forward(self, *xs):
        given, results = iter(xs), {}
        for sample in self.samples:
            tensors = [next(given) if x.requires_grad else x.clone() for x in sample.tensors]
            found = torch.utils._pytree.tree_leaves(sample.call(tensors))
            results[f"sample {sample.number}"] = list(filter(torch.is_tensor, found))
        return results

    def __deepcopy__(self, _):
        return self


def _samples(name, dtype):
    entry = ENTRIES[name]
    random.seed(0)
    torch.manual_seed(0)
    listed = itertools.islice(
        entry.sample_inputs("cpu", dtype, requires_grad=True), _MOST_LOOKED_AT
    )
    samples = [
        Sample(name, str(dtype), number, entry.op, (given.input, *given.args), given.kwargs)
        for number, given in enumerate(listed)
    ]
    small = [s for s in samples if 1 < sum(x.numel() for x in s.tensors) <= _MOST_ELEMENTS]
    small = [s for s in small if not s.kwargs.get("dropout_p")]
    return random.sample(small, min(_SAMPLES, len(small)))


def main(patterns):
    warnings.simplefilter("ignore")
    counts = dict.fromkeys(("matched", "refused", "wrong"), 0)
    for name, dtype in itertools.product(ENTRIES, (torch.float64, torch.complex128)):
        is_known = any(fnmatch.fnmatch(name, pattern) for pattern in KNOWN)
        is_wanted = any(fnmatch.fnmatch(name, pattern) for pattern in patterns) and not is_known
        entry = ENTRIES[name]
        if not (is_wanted and entry.supports_autograd and entry.supports_dtype(dtype, "cpu")):
            continue
        module = _Calls(_samples(name, dtype))
        try:
            found = list(differences(module, module.inputs(), compares_results=dtype.is_complex))
        except CompileError as error:
            counts["refused"] += 1
            print("refused:", name, dtype, str(error).splitlines()[-1][-100:], flush=True)
            continue
        except Exception as error:
            found = [("", repr(error))]
        counts["wrong" if found else "matched"] += 1
        for output, problem in found:
            print("WRONG:", name, dtype, output, problem, flush=True)
    print(counts)
    return counts["wrong"] > 0 or not counts["matched"]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["*"]))
