"""Compiles many samples as one model, and takes it apart only as far as a failure needs."""

import itertools
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import torch
from torch.utils import _pytree as pytree

import oarlock
from oarlock import api
from oarlock.torch_import import failures
from oarlock.torch_import.arrays import to_array
from opinfo import comparison

# What becomes of a sample. Eager PyTorch itself raises on an invalid one.
MATCHED, REFUSED, WRONG, CRASHED, INVALID = "matched", "refused", "wrong", "crashed", "invalid"


class _Call(torch.nn.Module):
    def __init__(self, sample):
        super().__init__()
        self.sample = sample

    def forward(self, tensors):
        return pytree.tree_leaves(self.sample.call(tensors))


class _Batch(torch.nn.Module):
    """Each sample is a layer, named by its number, so that a refusal says whose it is."""

    def __init__(self, samples, untraceable):
        super().__init__()
        self.note_untraceable = untraceable.append
        for number, sample in enumerate(samples):
            self.add_module(str(number), _Call(sample))

    def forward(self, *xs):
        remaining, results, errors = iter(xs), [], []
        for number, layer in enumerate(self.children()):
            try:
                results.append(layer(list(itertools.islice(remaining, len(layer.sample.tensors)))))
            except Exception as error:
                self.note_untraceable(number)
                errors.append(error)
        if errors:
            raise errors[0]
        return results


def judge(samples, target="cpu"):
    """For each sample, what became of it and the details."""
    outcomes, expected = {}, {}
    for sample in samples:
        try:
            expected[id(sample)] = comparison.eager_results(sample)
        except Exception as error:
            outcomes[id(sample)] = INVALID, _first_line(error)
    pending = [[sample for sample in samples if id(sample) in expected]]
    while pending:
        if batch := pending.pop():
            pending += _attempt(batch, target, expected, outcomes)
    return [outcomes[id(sample)] for sample in samples]


def _attempt(batch, target, expected, outcomes):
    """Records the outcomes that it finds, and returns the batches to try instead for the rest."""
    untraceable = []
    with (
        mock.patch.object(failures, "report", wraps=failures.report) as report,
        mock.patch.object(api, "compile_source", wraps=api.compile_source) as after_import,
    ):
        try:
            actual = _run(_Batch(batch, untraceable), batch, target)
        except Exception as error:
            actual, problem = None, error
    if actual is not None:
        for sample, results in zip(batch, actual, strict=True):
            try:
                outcomes[id(sample)] = (
                    MATCHED,
                    comparison.grade(sample, results, expected[id(sample)]),
                )
            except comparison.MismatchError as mismatch:
                outcomes[id(sample)] = WRONG, str(mismatch)
        return []
    # Other than a custom op, what imports must compile, and run on inputs that eager accepts.
    lacks_kernel = "no kernel takes the custom op" in str(problem)
    is_refusal = isinstance(problem, oarlock.Error) and (lacks_kernel or not after_import.called)
    reported = report.call_args.args[0] if is_refusal and report.called else []
    if named := [failure for failure in reported if failure.source.layer.isdigit()]:
        for failure in named:
            cause = f"{failure.source.operation} {failure.reason}"
            outcomes.setdefault(id(batch[int(failure.source.layer)]), (REFUSED, cause))
        return [[sample for sample in batch if id(sample) not in outcomes]]
    if len(batch) == 1:
        trace = "".join(traceback.format_exception(problem, limit=-4))
        outcomes[id(batch[0])] = (REFUSED, _first_line(problem)) if is_refusal else (CRASHED, trace)
        return []
    if untraceable:
        others = [sample for number, sample in enumerate(batch) if number not in untraceable]
        return [others, *([batch[number]] for number in set(untraceable))]
    size = 1 if lacks_kernel else -(-len(batch) // 4)
    return [batch[start : start + size] for start in range(0, len(batch), size)]


def _run(module, batch, target):
    """For each sample its results, followed by its inputs as the call leaves them."""
    copies = [sample.copies() for sample in batch]
    artifact = oarlock.compile(
        module, tuple(itertools.chain(*copies)), target=target, inspection=False
    )
    inputs = [[to_array(x) for x in sample.copies()] for sample in batch]
    with tempfile.TemporaryDirectory() as folder:
        artifact.save(Path(folder, "batch.oar"))
        results = oarlock.load(Path(folder, "batch.oar"), threads=1)(*itertools.chain(*inputs))
    return [[*returned, *given] for returned, given in zip(results, inputs, strict=True)]


def _first_line(error):
    return str(error).strip().partition("\n")[0]
