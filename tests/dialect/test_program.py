"""A program is verified and recorded only when its fingerprint changes, so no edit may hide."""

import pytest
from mlir import ir

from oarlock_dialects import operations
from oarlock_dialects.context import CONTEXT
from oarlock_dialects.dtypes import F32
from oarlock_dialects.program import Program

TEXT = """
func.func @forward(%x: tensor<4x4xf32>, %y: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %0 = oar.transpose %x [1, 0] : tensor<4x4xf32> -> tensor<4x4xf32>
  %1 = oar.neg %y : tensor<4x4xf32>
  %2 = oar.exp %1 : tensor<4x4xf32>
  return %0 : tensor<4x4xf32>
}
"""


def body_of(program):
    return operations.ops_in(operations.body(program.main()))


def set_attribute(op, name, value):
    op.attributes[name] = operations.to_attribute(value)


def other_type():
    return ir.Type.parse("tensor<2xf32>")


EDITS = {
    "an op's own attribute": lambda ops: set_attribute(ops[0], "permutation", (0, 1)),
    "a pass's note": lambda ops: set_attribute(ops[1], "oar.fallback", True),
    "the function's attribute": lambda ops: set_attribute(ops[0].parent, "sym_name", "other"),
    "the module's attribute": lambda ops: set_attribute(ops[0].parent.parent, "oar.stage", "graph"),
    "an operand": lambda ops: ops[1].result.replace_all_uses_with(ops[0].result),
    "a result's type": lambda ops: ops[2].result.set_type(other_type()),
    "an argument's type": lambda ops: ops[0].operands[0].set_type(other_type()),
    "an argument": lambda ops: ops[0].block.add_argument(other_type(), ir.Location.unknown()),
    "a location": lambda ops: setattr(ops[1], "location", ir.Location.name("elsewhere")),
    "the order": lambda ops: ops[1].move_before(ops[0]),
    "an op": lambda ops: ops[2].erase(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_every_edit_changes_the_fingerprint(edit):
    program = Program.parse(TEXT)
    before = program.fingerprint()
    program.text()
    assert program.fingerprint() == before
    with CONTEXT:
        EDITS[edit](body_of(program))
    assert program.fingerprint() != before


def test_a_program_that_breaks_is_verified_anew_and_can_still_be_printed():
    program = Program.parse(TEXT)
    program.verify()
    set_attribute(body_of(program)[0], "permutation", (0, 0))
    for _ in range(2):
        with pytest.raises(ir.MLIRError, match=r"oar\.transpose"):
            program.verify()
    assert '"oar.transpose"(%arg0)' in program.text()


@pytest.mark.parametrize("locations", [False, True])
def test_its_text_is_what_the_bindings_print(locations):
    program = Program.parse(TEXT)
    assert program.text(locations) == program.module.operation.get_asm(enable_debug_info=locations)


def test_a_chain_of_unused_ops_is_erased():
    program = Program.parse(TEXT)
    program.erase_unused()
    assert [op.name for op in body_of(program)] == ["oar.transpose", "func.return"]


def test_the_two_zeros_are_different_attributes():
    spelled = [str(operations.scalar_attribute(zero, F32)) for zero in (0.0, -0.0, 0)]
    assert [text.startswith("-") for text in spelled] == [False, True, False]
