"""Prints, as JSON, the PTX that Triton makes of a GEMM in each form named on the command line.

It is a program of its own, since Triton's LLVM and Oarlock's cannot share a process.
"""

import json
import sys

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def gemm(
    a,
    b,
    c,
    rows,
    columns,
    terms,
    A_IS_K_MAJOR: tl.constexpr,
    B_IS_K_MAJOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    across = columns // COLUMNS
    row = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, terms, STEP):
        term = first + tl.arange(0, STEP)
        if A_IS_K_MAJOR:
            left = tl.load(a + row * terms + term[None, :])
        else:
            left = tl.load(a + row + term[None, :] * rows)
        if B_IS_K_MAJOR:
            right = tl.load(b + column * terms + term[:, None])
        else:
            right = tl.load(b + column + term[:, None] * columns)
        sums = tl.dot(left, right, sums)
    tl.store(c + row * columns + column, sums)


def compile_form(capability, factor, a_major, b_major, rows, columns, step):
    pointer = {"bf16": "*bf16", "f16": "*fp16", "tf32": "*fp32"}[factor]
    types = {"a": pointer, "b": pointer, "c": "*fp32"}
    types |= dict.fromkeys(("rows", "columns", "terms"), "i32")
    constants = {"A_IS_K_MAJOR": a_major == "k", "B_IS_K_MAJOR": b_major == "k"}
    constants |= {"ROWS": rows, "COLUMNS": columns, "STEP": step}
    # Without these it could not use 16-byte copies.
    multiples = {(position,): [["tt.divisibility", 16]] for position in range(len(types))}
    source = ASTSource(gemm, types | dict.fromkeys(constants, "constexpr"), constants, multiples)
    options = {"num_warps": 4, "num_stages": 3}
    kernel = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    return {"ptx": kernel.asm["ptx"], "shared_bytes": kernel.metadata.shared}


if __name__ == "__main__":
    json.dump([compile_form(*form) for form in json.loads(sys.argv[1])], sys.stdout)
