from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mlir import ir

from oarlock_compiler.features.generation import (
    CACHE_PREFIX,
    PAST,
    POSITIONS,
    can_generate,
    is_for_step_only,
)
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.graph.simplify import SIMPLIFICATIONS
from oarlock_compiler.passes.rewriting import rewrite
from oarlock_dialects import dtypes, operations, ops, sizes, tensors
from oarlock_dialects.errors import CompileError
from oarlock_dialects.operations import attribute, producer, rebuild
from oarlock_dialects.ops.views import inverse
from oarlock_dialects.program import (
    STEP,
    Program,
    finish_function,
    input_attributes,
    named_inputs,
    output_names,
    returned,
)
from oarlock_dialects.rules import RULES, Kind, kind_of
from oarlock_dialects.sizes import Size
from oarlock_dialects.tensors import dtype, shape

_LOGITS = "logits"


@dataclass(frozen=True)
class DeriveStep(Pass):
    """Splits a language model that takes its cache as inputs into the plain call and `@step`.

    The model joins each cache to its new keys or values with `oar.concat`. `@forward` keeps the
    case of no past, and loses those inputs. `@step` appends to the caches in place, and gives only
    the last token's logits. Its caches are `[past + sequence, batch, width]`: with the tokens
    outermost, what a call adds is one run of memory, wherever the allocation ends.
    """

    name = "derive-step"

    def run(self, program: Program) -> None:
        if not can_generate(program):
            return
        if STEP in program.functions():
            raise CompileError(f"the function name @{STEP} is taken")
        main = program.main()
        if _LOGITS not in output_names(main):
            raise CompileError(f"a model that generates needs an output named {_LOGITS}")
        step = main.clone(ir.InsertionPoint.after(main)).operation
        step.attributes["sym_name"] = operations.to_attribute(STEP)
        _make_step(step)
        _make_plain(main)
        rewrite(program, *SIMPLIFICATIONS)


def _replace_results(function: ir.Operation, results: Sequence[ir.Value]) -> None:
    operations.ops_in(operations.body(function))[-1].erase()
    finish_function(function, results)


def _make_plain(function: ir.Operation) -> None:
    block, entries = operations.body(function), input_attributes(function)
    for number, (name, value) in reversed(list(enumerate(named_inputs(function).items()))):
        if is_for_step_only(name):
            with ir.InsertionPoint.at_block_begin(block):
                is_positions = name == POSITIONS
                value.replace_all_uses_with(
                    _count_along_rows(value) if is_positions else ops.full_like(value, 0)
                )
            block.erase_argument(number)
            del entries[number]
    for op in operations.ops_in(block):
        if op.name in RULES:
            _substitute_sizes(op, {PAST: 0})
    function.attributes["arg_attrs"] = operations.to_attribute(entries)
    _replace_results(function, returned(function))


def _count_along_rows(like: ir.Value) -> ir.Value:
    return ops.broadcast(ops.iota(shape(like)[1:], 0), shape(like), [1])


def _substitute_sizes(op: ir.Operation, values: Mapping[str, Size]) -> None:
    old = shape(op.result)
    if not sizes.names_in(old).isdisjoint(values):
        new = tuple(sizes.substitute(size, values) for size in old)
        op.result.set_type(tensors.tensor_type(new, dtype(op.result)))
    for name, stored in operations.attributes_of(op).items():
        items = operations.from_attribute(stored)
        if isinstance(items, tuple) and any(isinstance(item, sizes.Symbolic) for item in items):
            op.attributes[name] = tensors.sizes_attribute(
                [sizes.substitute(item, values) for item in items]
            )
    if op.name == "oar.size" and isinstance(number := attribute(op, "value")[0], int):
        with ir.InsertionPoint(op), op.location:
            op.result.replace_all_uses_with(ops.full_like(op.result, number))


def _make_step(function: ir.Operation) -> None:
    for name, cache in named_inputs(function).items():
        if name.startswith(CACHE_PREFIX):
            _append_in_place(name, cache)
    logits = returned(function)[output_names(function).index(_LOGITS)]
    if tensors.rank(logits) != 3:
        raise CompileError(f"{_LOGITS} must have the shape [batch, sequence, vocabulary]")
    batch, length, vocabulary = shape(logits)
    end = operations.ops_in(operations.body(function))[-1]
    with ir.InsertionPoint(end), end.location:
        last = ops.reshape(_last_token(logits, batch, length), [batch, vocabulary])
        last = ops.cast(last, dtypes.F32)
    _replace_results(function, [last])
    function.attributes["res_attrs"] = operations.to_attribute([{"oar.name": _LOGITS}])


def _append_in_place(name: str, cache: ir.Value) -> None:
    users = operations.users(cache)
    if [(op.name, len(op.operands), op.operands[0]) for op in users] != [("oar.concat", 2, cache)]:
        raise CompileError(f"the input {name} must be used once, as the first of two in a concat")
    (join,) = users
    whole, new, axis = join.result, join.operands[1], attribute(join, "axis")
    order = [axis, *(other for other in range(tensors.rank(new)) if other != axis)]
    length, batch, *rest = (shape(whole)[each] for each in order)
    with ir.InsertionPoint(join), join.location:
        # A rounding or a scale is applied once, to what is stored, and not again for each token.
        while user := _sole_unary_user(whole):
            operands = [
                new if x == whole else rebuild(x.owner.operation, [], shape(new))
                for x in user.operands
            ]
            whole, new = user.result, rebuild(user, operands, shape(new))
        rows = ops.reshape(
            ops.transpose(new, order), [shape(new)[axis], batch, sizes.product(rest)]
        )
        join.operands[0] = ops.full_like(cache, 0)
        cache.set_type(tensors.tensor_type((length, *shape(rows)[1:]), dtype(rows)))
        stored = ops.reshape(ops.append(cache, rows), [length, batch, *rest])
        whole.replace_all_uses_with(ops.transpose(stored, inverse(order)))


def _sole_unary_user(value: ir.Value) -> ir.Operation | None:
    """Unless it widens the value, and so would the cache."""
    users = operations.users(value)
    if len(users) != 1 or kind_of(users[0]) != Kind.ELEMENTWISE:
        return None
    is_unary = all(x == value or producer(x, "oar.full") for x in users[0].operands)
    return (
        users[0] if is_unary and dtype(users[0].result).itemsize <= dtype(value).itemsize else None
    )


def _last_token(value: ir.Value, batch: Size, length: Size, is_final: bool = False) -> ir.Value:
    """`[batch, 1, n]` of `[batch, length, n]`, computing no other token's logits."""
    op, result = producer(value), [batch, 1, shape(value)[-1]]
    if op is not None and not is_final:
        with op.location:
            if kind_of(op) == Kind.ELEMENTWISE or op.name == "oar.full":
                return rebuild(op, [_last_token(x, batch, length) for x in op.operands], result)
            if op.name == "oar.reshape" and shape(op.operands[0])[-1:] == shape(value)[-1:]:
                return _last_token(op.operands[0], batch, length)
            is_product = op.name in ("oar.matmul", "oar.scaled_matmul")
            if is_product and tensors.rank(op.operands[1]) == 2 and not attribute(op, "lhs_block"):
                rows = _last_token(op.operands[0], batch, length, is_final=True)
                return rebuild(op, [rows, *list(op.operands)[1:]], result)
    return ops.slice(ops.reshape(value, [batch, length, result[-1]]), [0, length - 1, 0], result)
