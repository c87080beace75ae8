"""Compiles matmuls that flip a bit of their sums on request, as a faulty processor would."""

import itertools
from unittest import mock

import numpy as np
from mlir import ir

import oarlock
from oarlock_compiler.passes.corruption.check_matmuls import CheckMatmuls
from oarlock_compiler.passes.kernels.form_kernels import all_kernels
from oarlock_dialects import operations, ops, tensors
from oarlock_dialects.dtypes import I64
from oarlock_dialects.formulas import Term
from oarlock_dialects.program import finish_function, returned

WEIGHTS = {
    name: np.random.default_rng(0).normal(0, 0.3, shape).astype(np.float32)
    for name, shape in {"first": (6, 24), "second": (24, 16), "third": (16, 3)}.items()
}


def small_loss(x, y):
    hidden = oarlock.tanh(oarlock.tanh(x @ WEIGHTS["first"]) @ WEIGHTS["second"])
    return oarlock.mean((hidden @ WEIGHTS["third"] - y) ** 2)


def compile_faulty(*args, **options):
    """Launch `n` of a matmul reads the state `#fault{n}`: a position, and the bits to flip."""
    add_checks = CheckMatmuls.run

    def run(self, program):
        add_checks(self, program)
        _add_faults(program)

    with mock.patch.object(CheckMatmuls, "run", run):
        return oarlock.compile(*args, **options)


def _add_faults(program):
    faulty = {name for name, kernel in all_kernels(program).items() if _make_faulty(kernel)}
    numbers = itertools.count()
    for function in program.entry_points():
        for op in operations.ops_in(operations.body(function)):
            if op.name == "oar.launch" and operations.attribute(op, "kernel") in faulty:
                with ir.InsertionPoint(op), op.location:
                    fault = ops.state(f"#fault{next(numbers)}", [2], I64, zeroed=True)
                    types = [result.type for result in op.results]
                    attributes = operations.attributes_of(op)
                    new = operations.create(op.name, [*op.operands, fault], types, **attributes)
                for old, result in zip(op.results, new.results, strict=True):
                    old.replace_all_uses_with(result)
                op.erase()


def _make_faulty(kernel):
    block = operations.body(kernel)
    *body, end = operations.ops_in(block)
    matmul = next((op for op in body if op.name.endswith("matmul")), None)
    if matmul is None:
        return False
    shape, dtype = tensors.describe_type(matmul.result.type)
    uses = [(use.owner, use.operand_number) for use in matmul.result.uses]
    fault = block.add_argument(tensors.tensor_type((2,), I64), kernel.location)
    with ir.InsertionPoint.after(matmul), matmul.location:
        position, bits = (
            Term(ops.broadcast(ops.reshape(ops.slice(fault, [n], [1]), []), shape, []))
            for n in (0, 1)
        )
        flat = Term(ops.reshape(ops.iota([tensors.element_count(matmul.result)], 0), shape))
        integer = np.dtype(f"int{8 * dtype.itemsize}")
        mask = bits.where(flat.equals(position)).cast(integer)
        if dtype == integer:
            flipped = mask.apply("xor", Term(matmul.result)).value
        else:
            wrong = mask.apply("xor", Term(ops.bitcast(matmul.result, integer)))
            flipped = ops.bitcast(wrong.value, dtype)
    for user, number in uses:
        user.operands[number] = flipped
    results = returned(kernel)
    end.erase()
    finish_function(kernel, results)
    return True
