"""The routed and the grouped matmul on each target, at the edges of their tiles and groups."""

import contextlib
import ctypes
import dataclasses
import mmap

import numpy as np
import pytest
from compiled import assert_close, finish, load, program_of

from oarlock_compiler.targets.cpu import processor
from oarlock_dialects import dtypes, operations, ops
from oarlock_dialects.interpreter import Interpreter
from oarlock_dialects.program import ProgramBuilder

RANDOM = np.random.default_rng(0)
HUGE = 2**63 - 1


def normal(*dims, dtype=np.float32):
    return (RANDOM.standard_normal(dims) * (4 if np.dtype(dtype).kind in "iu" else 1)).astype(dtype)


def row_by_row(rows, matrices, choices):
    result = np.zeros((len(rows), matrices.shape[2]))
    for number, choice in enumerate(choices):
        if 0 <= choice < len(matrices):
            result[number] = rows[number].astype(float) @ matrices[choice].astype(float)
    return result.astype(rows.dtype)


def shuffled(counts):
    """Choices, from how often each is made."""
    return RANDOM.permutation(np.repeat(np.array(list(counts), np.int64), list(counts.values())))


def loaded(program, target):
    return Interpreter(program) if target == "interpreter" else load(program, target)


@pytest.fixture(params=["interpreter", "cpu", "cpu:wide", "simt"])
def target(request, monkeypatch):
    """`cpu:wide` has the registers of AVX-512 and a small cache, so that its sums are blocked."""
    own = processor.find_processor("")
    wide = dataclasses.replace(own, vector_bytes=64, vector_registers=32, l2_bytes=64 << 10)
    monkeypatch.setitem(processor.PROCESSORS, "wide", wide)
    return request.param


def test_weights_with_groups_of_any_size(target):
    stacks = [normal(4, 150, 70), normal(4, 150, 1), normal(1, 150, 64)]
    with ProgramBuilder() as builder:
        count = builder.dimension("rows", 0, 1000, 8)
        x, chosen = (
            builder.input("x", [count, 150], dtypes.F32),
            builder.input("c", [count], dtypes.I64),
        )
        products = [ops.routed_matmul(x, builder.constant(stack), chosen) for stack in stacks]
        model = loaded(finish(builder, products), target)
    splits = [
        {},
        {3: 1},
        {0: 1, 2: 1},
        {-1: 1},
        {0: 5, 1: 1, 2: 2, 3: 7},
        {0: 64, 1: 65, 3: 1, 4: 3, -HUGE: 2, HUGE: 66},
        {2: 133, 3: 132},
    ]
    for choices in map(shuffled, splits):
        rows = normal(len(choices), 150)
        for actual, stack in zip(model(rows, choices), stacks, strict=True):
            assert_close(actual, row_by_row(rows, stack, choices))


def test_every_size_dynamic_and_both_operands_transposed(target):
    with ProgramBuilder() as builder:
        e, m, k, n = (builder.dimension(name, 0, 2000, 4) for name in "emkn")
        a, b = builder.input("a", [k, m], dtypes.F32), builder.input("b", [e, n, k], dtypes.F32)
        operands = ops.transpose(a, [1, 0]), ops.transpose(b, [0, 2, 1])
        product = ops.routed_matmul(*operands, builder.input("choices", [m], dtypes.I64))
        model = loaded(finish(builder, [product]), target)
    for e, m, k, n in [(1, 1, 1, 1), (2, 7, 0, 5), (0, 3, 3, 3), (3, 9, 4, 0), (9, 40, 530, 67)]:
        a, b, choices = normal(k, m), normal(e, n, k), RANDOM.integers(0, e + 1, m)
        assert_close(model(a, b, choices)[0], row_by_row(a.T, b.transpose(0, 2, 1), choices))


@pytest.mark.parametrize("target", ["cpu", "simt"])
def test_other_types_and_repeated_rows(target):
    kinds = (dtypes.BF16, dtypes.F16, dtypes.F64, dtypes.I32)
    tokens, stacks = (
        [normal(5, 20, dtype=k) for k in kinds],
        [normal(3, 20, 18, dtype=k) for k in kinds],
    )
    choices = shuffled({0: 1, 1: 7, 3: 2})
    with ProgramBuilder() as builder:
        chosen, products = builder.input("choices", [10], dtypes.I64), []
        for number, stack in enumerate(stacks):
            x = builder.input(f"x{number}", [5, 20], stack.dtype)
            twice = ops.reshape(ops.broadcast(x, [5, 2, 20], [0, 2]), [10, 20])
            products.append(ops.routed_matmul(twice, builder.constant(stack), chosen))
        model = load(finish(builder, products), target)
    for actual, x, stack in zip(model(choices, *tokens), tokens, stacks, strict=True):
        assert_close(actual, row_by_row(x.repeat(2, 0), stack, choices))


@pytest.mark.parametrize("target", ["interpreter", "cpu", "simt"])
def test_ends_and_orders_that_make_no_sense_stay_inside_the_operands(target):
    def grouped(x, stack, order, ends):
        return [operations.build("grouped_matmul", [x, stack, order, ends], [6, 9], dtypes.F32)]

    x, stack, order = normal(6, 5), normal(3, 5, 9), np.arange(6)
    model = loaded(program_of(grouped, x, stack, order, np.arange(3)), target)
    cases = {
        (1, 2, 4): [0, 1, 2, 2, 3, 3],
        (4, 2, 5): [0, 0, 0, 0, 2, 3],
        (-HUGE, 2, HUGE): [1, 1, 2, 2, 2, 2],
        (9, 9, 9): [0] * 6,
    }
    for ends, choices in cases.items():
        assert_close(model(x, stack, order, np.array(ends))[0], row_by_row(x, stack, choices))
    wild = np.array([-HUGE, 1, 2, 3, 4, HUGE])
    assert_close(model(x, stack, wild, np.array([2, 4, 6]))[0], row_by_row(x, stack, order // 2))


def test_an_expert_with_no_rows_is_not_read():
    """Its matrix lies in pages that may not be touched."""
    x, choices = normal(9, 64), shuffled({0: 1, 2: 8})
    with unreadable_middle(normal(3, 64, 256)) as stack:
        model = load(program_of(lambda *values: [ops.routed_matmul(*values)], x, stack, choices))
        assert_close(model(x, stack, choices)[0], row_by_row(x, stack, choices))


@contextlib.contextmanager
def unreadable_middle(values):
    stack = np.frombuffer(mmap.mmap(-1, values.nbytes), values.dtype).reshape(values.shape)
    stack[...] = values
    middle = ctypes.c_void_p(stack[1].ctypes.data), ctypes.c_size_t(stack[1].nbytes)
    protect = ctypes.CDLL(None).mprotect
    assert protect(*middle, 0) == 0
    yield stack
    protect(*middle, mmap.PROT_READ)
