import numpy as np
import pytest
from compiled import load, program_of

from oarlock_dialects import dtypes, ops

pytestmark = pytest.mark.slow
ROWS, COLUMNS = 2**15 + 3, 2**16 + 1


def test_a_tensor_of_more_than_2_to_the_31_elements():
    x = np.zeros((ROWS, COLUMNS), np.uint8)
    assert x.size > 2**31
    x[-1, -1], x[-2, 5], x[0, 7] = 200, 9, 3
    picks = np.array([x.size - 1, 7, (ROWS - 2) * COLUMNS + 5, 2**31])

    def compute(x, picks):
        return [
            ops.gather(ops.reshape(x, [ROWS * COLUMNS]), [picks]),
            ops.reduce("max", x, [1]),
            ops.slice(ops.transpose(x, [1, 0]), [COLUMNS - 1, 0], [1, ROWS]),
            ops.elementwise("not", x),
        ]

    gathered, peaks, column, inverted = load(program_of(compute, x, picks))(x, picks)
    np.testing.assert_array_equal(gathered, [200, 3, 9, 0])
    np.testing.assert_array_equal(peaks, x.max(1))
    np.testing.assert_array_equal(column[0], x[:, -1])
    assert np.array_equal(inverted, ~x)


def test_a_tensor_that_only_a_fused_view_makes_that_large():
    row = (np.arange(COLUMNS) % 251).astype(np.uint8)

    def compute(row):
        flat = ops.reshape(ops.broadcast(row, [ROWS, COLUMNS], [1]), [ROWS * COLUMNS])
        return [
            ops.slice(flat, [2**31 - 4], [100]),
            ops.reduce("sum", ops.cast(flat, dtypes.I64), [0]),
        ]

    piece, total = load(program_of(compute, row))(row)
    np.testing.assert_array_equal(piece, row[np.arange(2**31 - 4, 2**31 + 96) % COLUMNS])
    assert total == ROWS * int(row.sum())
