"""Whether results are PyTorch's.

Integers and bools must be equal. A float must be within `torch.testing.assert_close`'s default
tolerance of eager's. Failing that, it is compared with PyTorch's own run in f64: beyond that
tolerance, it may be off by twice as much as eager is.
"""

import functools

import numpy as np
import torch
from torch.testing._comparison import default_tolerances
from torch.utils import _pytree as pytree

from oarlock.torch_import.arrays import to_array

# How closely a sample matched, from the best to the worst.
CLOSE, BY_F64, UNSPECIFIED = GRADES = ("close", "by f64", "unspecified")

# These leave their results' elements undefined.
_UNINITIALIZED = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("aten.empty.memory_format", "aten.empty_strided.default"),
}
# These may name any of several equal elements. For each, the result that holds the positions,
# and the argument that holds the axis.
_FREE_IN_TIES = {
    **dict.fromkeys(("topk", "aten.topk.default", "kthvalue"), (1, 2)),
    **dict.fromkeys(("sort", "aten.sort.default", "median", "nanmedian", "mode"), (1, 1)),
    "argsort": (0, 1),
}
# An element this many times larger than the median lends its error to no other.
_OUTLIER = 10


class MismatchError(Exception):
    pass


def eager_results(sample):
    """The results, followed by the inputs as the call leaves them."""
    inputs = sample.copies()
    return [*pytree.tree_leaves(sample.call(inputs)), *inputs]


def _f64_results(sample):
    def widened(item):
        if isinstance(item, torch.dtype):
            return torch.float64 if item.is_floating_point else item
        if torch.is_tensor(item) and item.is_complex():
            return item.cdouble()
        return item.double() if torch.is_tensor(item) and item.is_floating_point() else item

    inputs = [widened(x) for x in sample.copies()]
    torch.set_default_dtype(torch.float64)
    try:
        return [*pytree.tree_leaves(sample.call(inputs, widened)), *inputs]
    except RuntimeError:
        return None
    finally:
        torch.set_default_dtype(torch.float32)


def grade(sample, actual, expected):
    """Raises `MismatchError` if they differ."""
    if len(actual) != len(expected):
        raise MismatchError(f"got {len(actual)} results and inputs, expected {len(expected)}")
    in_f64 = functools.cache(lambda: _f64_results(sample))
    grades = [CLOSE]
    for place, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if not torch.is_tensor(theirs):
            if not np.array_equal(ours, theirs):
                raise MismatchError(f"result {place} is {ours!r}, expected {theirs!r}")
            continue
        _require_type(place, ours, to_array(theirs))
        same = _is_close(ours, theirs)
        if place == 0 and sample.entry in _UNINITIALIZED:
            grades.append(UNSPECIFIED)
        elif same.all():
            continue
        elif _are_ties(sample, place, ours, theirs):
            grades.append(UNSPECIFIED)
        else:
            if _is_inexact(theirs) and in_f64():
                same = same | _is_as_accurate(ours, theirs, in_f64()[place])
            _require_all(place, same, ours, to_array(theirs))
            grades.append(BY_F64)
    return max(grades, key=GRADES.index)


def _require_type(place, ours, theirs):
    got = (ours.dtype, ours.shape) if isinstance(ours, np.ndarray) else ours
    if got != (theirs.dtype, theirs.shape):
        raise MismatchError(f"result {place} is {got}, expected {theirs.dtype, theirs.shape}")


def _require_all(place, same, ours, theirs):
    if not same.all():
        first = np.unravel_index(np.argmin(same), same.shape)
        raise MismatchError(
            f"{(~same).sum()} of {same.size} elements of result {place} differ; "
            f"at {list(map(int, first))} got {ours[first]}, expected {theirs[first]}"
        )


def _wide(values):
    values = to_array(values) if torch.is_tensor(values) else values
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def _is_inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def _is_close(ours, theirs):
    if not _is_inexact(theirs):
        return np.asarray(ours == to_array(theirs))
    relative, absolute = default_tolerances(theirs)
    return np.asarray(np.isclose(_wide(ours), _wide(theirs), relative, absolute, equal_nan=True))


def _is_as_accurate(ours, theirs, exact):
    """Eager may be exact at one element by luck, so its error at ordinary ones counts too."""
    relative, absolute = default_tolerances(theirs)
    ours, theirs, exact = map(_wide, (ours, theirs, exact))
    with np.errstate(invalid="ignore"):
        errors = np.nan_to_num(np.abs(theirs - exact), nan=0, posinf=0)
        size = np.abs(exact)
        counted = size[np.isfinite(size) & (size > 0)]
        ordinary = size <= _OUTLIER * (np.median(counted) if counted.size else 0)
        eagers = np.maximum(errors, np.max(errors, where=ordinary, initial=0))
        allowed = absolute + relative * size + 2 * eagers
        return np.isfinite(exact) & (np.abs(ours - exact) <= allowed)


def _are_ties(sample, place, ours, theirs):
    """Whether both name equal elements, and we name none twice."""
    result, argument = _FREE_IN_TIES.get(sample.entry, (None, None))
    if place != result or sample.kwargs.get("stable"):
        return False
    source = torch.atleast_1d(sample.args[0])
    axis = sample.args[argument] if len(sample.args) > argument else sample.kwargs.get("dim", -1)
    ours = torch.from_numpy(ours)
    if ours.ndim < source.ndim:
        ours, theirs = ours.unsqueeze(axis), theirs.unsqueeze(axis)
    if ((ours < 0) | (ours >= source.shape[axis])).any():
        return False
    is_distinct = ours.sort(axis).values.diff(dim=axis).all()
    return bool(is_distinct) and source.gather(axis, ours).equal(source.gather(axis, theirs))
