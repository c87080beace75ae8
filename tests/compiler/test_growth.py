"""Each further layer costs the compiler as much as the one before. Lines are counted, not time."""

import sys
from collections import Counter

import numpy as np
from compiled import finish

from oarlock_compiler.driver import pipeline
from oarlock_compiler.passes.remarks import remarks_of
from oarlock_compiler.passes.sharding.request import ShardingRequest
from oarlock_dialects import dtypes, ops
from oarlock_dialects.program import ProgramBuilder


def layers(count):
    """Each has a weight, an input of its own as a cache would be, and attention with a remark."""
    with ProgramBuilder() as builder:
        rows = builder.dimension("n", 1, 64, 8)
        x = builder.input("x", [2, rows, 320], dtypes.F32)
        for number in range(count):
            keys = builder.input(f"cache{number}", [2, rows, 320], dtypes.F32)
            weight = builder.weight(f"w{number}", np.ones((320, 320), np.float32))
            x = ops.attention(ops.matmul(x, weight), keys, keys, 1.0)
        return finish(builder, [x])


def lines_run(count):
    program, counts = layers(count), Counter()
    ShardingRequest.checked({"tp": 2}, {"cache*": ("tp", None, None)}).record(program)

    def trace(frame, event, _):
        if "oarlock_" in frame.f_code.co_filename:
            counts[frame.f_code.co_filename, frame.f_code.co_name] += 1
            return trace
        return None

    sys.settrace(trace)
    try:
        pipeline.emit(program, "cpu", "plan", precision="int8")
    finally:
        sys.settrace(None)
    assert len(remarks_of(program)) >= count
    return counts


def test_no_function_runs_a_number_of_lines_that_is_quadratic():
    # The first run fills the caches of sizes and types.
    _, few, more, most = map(lines_run, (6, 2, 4, 6))
    growth = {key: most[key] - 2 * more[key] + few[key] for key in most}
    # A line for each pair of layers would add 4.
    assert {key: extra for key, extra in growth.items() if extra >= 4} == {}
