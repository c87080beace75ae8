"""Sizes beyond a dynamic range, and beyond 32 bits."""

import numpy as np
import pytest
import torch
from backends import assert_same, compile_for
from harness import Case
from torch.export import Dim

from oarlock_runtime import Error

WIDTH = 2**16


@pytest.mark.parametrize(("size", "message"), [(1, "range"), (21, "range"), (8, "for any n")])
def test_a_size_outside_its_range_fails_the_call(size, message):
    case = Case(torch.sin, [torch.randn(7)], [{0: 2 * Dim("n", min=1, max=9) + 1}])
    with pytest.raises(Error, match=message):
        compile_for("cpu", case.program)(np.zeros(size, np.float32))


@pytest.mark.parametrize("target", ["cpu", "simt"])
def test_a_view_of_more_than_2_31_elements_is_indexed_in_64_bits(target):
    def model(row, offsets):
        flat = (row + torch.arange(WIDTH)[:, None] * WIDTH).flatten()
        return flat[2**31 - 1 : 2**31 + 2], row.expand(WIDTH, -1).flatten()[offsets]

    row, offsets = torch.arange(WIDTH), torch.tensor([5, 2**31 + 7, 2**32 - 1])
    results = compile_for(target, Case(model, [row, offsets]).program)(row, offsets)
    expected = np.arange(2**31 - 1, 2**31 + 2), offsets.numpy() % WIDTH
    assert_same(results, expected)


@pytest.mark.slow
def test_a_tensor_of_more_than_2_31_elements_is_read_and_written():
    def model(x, offsets):
        return x.flatten()[offsets], x[-1, -4:], x.argmax(), x.sum(1)[-2:], x + 1

    rows, last = 2**15 + 2, (2**15 + 2) * WIDTH - 1
    examples = [torch.zeros(3, WIDTH, dtype=torch.uint8), torch.tensor([0, 1])]
    run = compile_for("cpu", Case(model, examples, [{0: Dim("rows", min=3)}, None]).program)
    x = np.zeros((rows, WIDTH), np.uint8)
    x.flat[[2**31 + 5, last]] = 7, 9
    *small, plus_one = run(x, np.array([2**31 + 5, 5]))
    bytes_ = (np.array([7, 0], np.uint8), np.array([0, 0, 0, 9], np.uint8))
    assert_same(small, [*bytes_, np.array(last), np.array([7, 9])])
    assert plus_one.flat[[5, 2**31 + 4, 2**31 + 5, last]].tolist() == [1, 1, 8, 10]
