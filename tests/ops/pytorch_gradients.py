"""Compares the gradients of an imported module with those of PyTorch's autograd."""

import contextlib
import copy

import numpy as np
import torch
from mlir import ir
from torch.utils import _pytree as pytree

from oarlock.importing.import_mode import Mode, importing
from oarlock.torch_import import import_module
from oarlock.torch_import.arrays import to_array
from oarlock_compiler.passes.graph.differentiate import Differentiate
from oarlock_compiler.passes.graph.simplify import Simplify
from oarlock_dialects import complexes, dtypes, operations, ops, tensors
from oarlock_dialects.context import CONTEXT
from oarlock_dialects.interpreter import Interpreter
from oarlock_dialects.program import finish_function, output_names, returned

# Relative, and in proportion to the typical element.
_TOLERANCES = {np.dtype(np.float32): 1e-4, np.dtype(np.float64): 1e-8}
_NEAR_OVERFLOW = 1e37
# A gradient that is all smaller than this is the rounding of terms that cancel.
_CANCELLED = 1e-6


def _tensors(nested):
    return [x for x in pytree.tree_leaves(nested) if isinstance(x, torch.Tensor)]


def _is_wide(tensor):
    return tensor.dtype in (torch.float32, torch.float64, torch.complex64, torch.complex128)


def _pairs(tensor):
    return complexes.pairs_view(to_array(tensor))


def _expected(module, inputs):
    """The results, and by each one's number a cotangent and the gradients that it gives."""
    module = copy.deepcopy(module)
    leaves = [x.detach().clone().requires_grad_(_is_wide(x)) for x in _tensors(inputs)]
    sources = {**dict(enumerate(leaves)), **dict(module.named_parameters())}
    sources = {key: x for key, x in sources.items() if x.requires_grad and _is_wide(x)}
    copies = (x.clone() for x in leaves)
    results = _tensors(module(*pytree.tree_map_only(torch.Tensor, lambda _: next(copies), inputs)))
    generator, found = torch.Generator().manual_seed(0), {}
    for number, result in enumerate(results):
        if sources and result.requires_grad and _is_wide(result):
            seed = torch.randn(result.shape, dtype=result.dtype, generator=generator)
            # PyTorch lacks the derivatives of some ops.
            with contextlib.suppress(RuntimeError):
                slopes = torch.autograd.grad(
                    result, list(sources.values()), seed, retain_graph=True, materialize_grads=True
                )
                found[number] = seed, dict(zip(sources, slopes, strict=True))
    return results, found


def _return_gradients(program, wanted):
    """Adds an input for each cotangent, and an output for each gradient. Returns their keys."""
    main = program.main()
    block, keys = operations.body(main), []
    stored = {}
    for op in operations.ops_in(block):
        if op.name == "oar.update":
            op.erase()
        elif op.name == "oar.weight":
            stored[operations.attribute(op, "name")] = op.result
    with CONTEXT, ir.Location.unknown():
        variables = {}
        for key, value in {**dict(enumerate(block.arguments)), **stored}.items():
            if dtypes.is_float(tensors.dtype(value)):
                op = operations.producer(value)
                with ir.InsertionPoint.after(op) if op else ir.InsertionPoint.at_block_begin(block):
                    variables[key] = ops.variable(value, 1000 + len(variables))
                value.replace_all_uses_except(variables[key], variables[key].owner.operation)
        results = returned(main)
        operations.ops_in(block)[-1].erase()
        with ir.InsertionPoint(block):
            for number, (_, slopes) in wanted.items():
                seed = block.add_argument(results[number].type, ir.Location.unknown())
                for key in (key for key in slopes if key in variables):
                    results.append(ops.gradient([results[number]], [seed], variables[key]))
                    keys.append((number, key))
        finish_function(main, results)
    for name in ("arg_attrs", "res_attrs"):
        del main.attributes[name]
    return keys


def _difference(actual, expected, result, *others):
    """There is no slope to agree on where PyTorch's is not finite, or an argument or a result."""
    if actual.shape != expected.shape:
        return f"has the shape {actual.shape}, not {expected.shape}"
    known = np.abs(expected) < _NEAR_OVERFLOW
    bound = max(_TOLERANCES.get(x.dtype, 0) for x in (expected, result))
    for other in (result, *others):
        known &= np.isfinite(other) if other.shape == known.shape else True
    typical = np.median(np.abs(expected[known & (expected != 0)].tolist() or [1]))
    wrong = known & ~np.isclose(actual, expected, bound, bound * max(typical, _CANCELLED))
    if not wrong.any():
        return None
    places = np.flatnonzero(wrong)[:4]
    return (
        f"at {places} of {wrong.size} is {actual.ravel()[places]}, not {expected.ravel()[places]}"
    )


def differences(module, inputs, compares_results=False):
    """Yields the name of each output whose gradient differs, and how. It is interpreted."""
    results, wanted = _expected(module, inputs)
    if not (wanted or compares_results):
        return
    with importing(Mode(trains=True)):
        program = import_module(module, tuple(inputs), {}, None)
    names = output_names(program.main())
    assert len(names) == len(results), "each output must be a tensor"
    keys = _return_gradients(program, wanted)
    for step in (Simplify(), Differentiate()):
        step.apply(program)
    given = [*_tensors(inputs), *(seed for seed, _ in wanted.values())]
    found = Interpreter(program).run(program.main(), list(map(_pairs, given)), {})
    for name, actual, result in zip(
        names, found, results if compares_results else (), strict=False
    ):
        if problem := _difference(actual, _pairs(result), _pairs(result)):
            yield name, f"the result {problem}"
    for (number, key), actual in zip(keys, found[len(names) :], strict=True):
        around = [results[number], *([given[key]] if isinstance(key, int) else [])]
        if problem := _difference(actual, *map(_pairs, (wanted[number][1][key], *around))):
            yield names[number], f"the gradient by {key} {problem}"
