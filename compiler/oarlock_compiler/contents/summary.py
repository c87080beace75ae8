"""What `oarlock inspect --json` says of a program, at any stage."""

from __future__ import annotations

from collections import Counter
from typing import Any

from mlir import ir

from oarlock_compiler.artifact import FORMAT_VERSION
from oarlock_compiler.backend.code import is_declared, is_reused
from oarlock_compiler.contents.pipeline_positions import summarize_pipeline
from oarlock_compiler.contents.traffic import list_collectives
from oarlock_compiler.contents.variants import summarize_memory
from oarlock_compiler.features.generation import Generation, can_generate, is_for_step_only
from oarlock_compiler.features.parameters import WEIGHTLESS, parameter_ops, stored_ops
from oarlock_compiler.features.training import Training
from oarlock_compiler.passes.constants import find_constants
from oarlock_compiler.passes.graph.quantize import LAYERS
from oarlock_compiler.passes.graph.resolve_calls import CUSTOM_KERNELS
from oarlock_compiler.passes.placement import is_fallback, refusals_in
from oarlock_compiler.passes.remarks import explanations_of, remarks_of
from oarlock_compiler.passes.sharding.auto.plans import Plan
from oarlock_compiler.passes.sharding.auto.prediction import recorded_prediction
from oarlock_compiler.passes.sharding.propagate import SHARDINGS
from oarlock_dialects import dtypes, operations, sizes, tensors
from oarlock_dialects.locations import Source
from oarlock_dialects.mesh import MICRO_BATCH, is_coordinate
from oarlock_dialects.operations import attribute
from oarlock_dialects.program import Program, Role, input_attributes, output_names, returned

_MATMULS = "oar.matmuls"


def record_graph(program: Program) -> None:
    """Keeps what the summary says of the graph, which later stages no longer have."""
    program.set("oar.ops", count_ops(program))
    program.set(_MATMULS, _matmuls(program))


def _plain_ops(program: Program) -> list[ir.Operation]:
    return [op for call in program.plain_calls() for op in operations.ops_in(operations.body(call))]


def _matmuls(program: Program) -> list[dict[str, Any]]:
    """The distinct products of an activation and a constant matrix, at the example sizes."""
    constants = set[ir.Value]().union(*map(find_constants, program.plain_calls()))
    example = program.ranges().example
    found: dict[tuple[int, ...], dict[str, Any]] = {}
    for op in _plain_ops(program):
        if op.name not in ("oar.matmul", "oar.scaled_matmul") or op.result in constants:
            continue
        for side in (1, 0):
            weight = op.operands[side]
            if weight in constants and tensors.rank(weight) == 2 and tensors.element_count(weight):
                terms, columns = map(example, tensors.shape(weight)[:: 1 if side else -1])
                rows = example(tensors.element_count(op.result)) // columns
                layer = Source.of(op.location).layer or operations.where(op)
                entry = {"layer": layer, "rows": rows, "terms": terms, "columns": columns}
                if terms > 1:
                    found.setdefault((rows, terms, columns), entry | {"count": 0})["count"] += 1
    return list(found.values())


def _training(program: Program) -> dict[str, Any] | None:
    if (step := Training.of(program)) is None:
        return None
    return step.describe() | {"state_bytes": _state_bytes(program)}


def _state_bytes(program: Program) -> int:
    bodies = (operations.ops_in(operations.body(call)) for call in program.plain_calls())
    states = ([op.result for op in body if op.name == "oar.state"] for body in bodies)
    return max(program.ranges().example(sizes.total(map(tensors.byte_count, x))) for x in states)


def count_ops(program: Program) -> dict[str, int]:
    names = (op.name for op in _plain_ops(program))
    return dict(sorted(Counter(name for name in names if name != "func.return").items()))


def summarize(program: Program) -> dict[str, Any]:
    """A figure that the program's stage has not decided yet is None."""
    main, ranges = program.main(), program.ranges()
    body = _plain_ops(program)
    arguments = list(operations.body(main).arguments)
    stored = [op.result for op in stored_ops(main).values()]
    launches = [attribute(op, "kernel") for op in body if op.name == "oar.launch"]
    has_kernels = "oar.target" in program.module.operation.attributes or bool(launches)
    arena = attribute(main, "oar.arena")
    generation = Generation.of(program)
    generates = can_generate(program)
    plan, prediction = Plan.of(program), recorded_prediction(program)
    return {
        "format_version": FORMAT_VERSION,
        "target": program.get("oar.target"),
        "precision": program.get("oar.precision")
        or _precision(stored)
        or _precision(arguments + returned(main)),
        "layers": program.get(LAYERS),
        "training": _training(program),
        "matmuls": program.get(_MATMULS),
        # The frontend fills this in, since it takes running the model.
        "calibration": None,
        "inputs": [
            _describe(program, "inputs", entry["oar.name"], value)
            | {"optional": "oar.default" in entry}
            for entry, value in zip(input_attributes(main), arguments, strict=True)
            if not (generates and is_for_step_only(entry["oar.name"]))
        ],
        "outputs": [
            _describe(program, "outputs", name, value)
            for name, value in zip(output_names(main), returned(main), strict=True)
        ],
        "dimensions": {
            name: {"minimum": dim.minimum, "maximum": dim.maximum, "example": dim.example}
            for name, dim in ranges.dimensions.items()
            if not (generates and is_for_step_only(name)) and not is_coordinate(name)
            if name != MICRO_BATCH
        },
        "ops": dict(program.get("oar.ops") or count_ops(program)),
        "kernels": len(set(launches)) if has_kernels else None,
        "launches": len(launches) if has_kernels else None,
        "kernel_origins": _origins(program, set(launches)) if has_kernels else None,
        "fallbacks": fallbacks_of(program),
        "custom_kernels": [{"library": None} | each for each in program.get(CUSTOM_KERNELS, ())],
        "transfers": [
            {
                "to": "cpu" if is_fallback(op) else "device",
                "bytes": ranges.example(tensors.byte_count(op.result)),
                "where": operations.where(op),
            }
            for op in body
            if op.name == "oar.transfer" and "overlapped" not in op.attributes
        ],
        "weight_bytes": sizes.total(map(tensors.byte_count, stored)),
        "state_bytes": _state_bytes(program),
        "has_weights": not program.get(WEIGHTLESS),
        "parameters": [
            _describe(program, "weights", name, op.result)
            for name, op in parameter_ops(program).items()
        ],
        "arena_bytes": None if arena is None else ranges.example(arena[0]),
        "memory": summarize_memory(program),
        "max_length": generation.max_length if generation and generates else None,
        "mesh": {axis.name: axis.size for axis in program.mesh()} or None,
        "shardings": [{"origin": None} | entry for entry in program.get(SHARDINGS, ())],
        "collectives": list_collectives(program, delivery=False),
        "deliveries": list_collectives(program, delivery=True),
        "prediction": prediction,
        "plan": plan and plan.document(prediction),
        "remarks": remarks_of(program),
        "explanations": explanations_of(program),
        **summarize_pipeline(program),
    }


def fallbacks_of(program: Program) -> list[dict[str, str]]:
    """Those of the plain call, and any others that generating has."""
    main, *others = map(refusals_in, program.entry_points())
    known = {tuple(entry.values()) for entry in main}
    return main + [
        entry for found in others for entry in found if tuple(entry.values()) not in known
    ]


def _origins(program: Program, names: set[str]) -> dict[str, int] | None:
    kernels = [op for name, op in program.functions().items() if name in names]
    own = [op for op in kernels if not is_fallback(op)]
    if not all(map(is_declared, own)):
        return None
    reused = sum(map(is_reused, own))
    return {
        "reused": reused,
        "overridden": len(own) - reused,
        "fallen_back": len(kernels) - len(own),
    }


def _describe(program: Program, role: Role, name: str, value: ir.Value) -> dict[str, Any]:
    extents, dtype = program.outer_type(role, name, value)
    shape = [size if isinstance(size, int) else str(size) for size in extents]
    return {"name": name, "dtype": dtype.name, "shape": shape}


def _precision(values: list[ir.Value]) -> str | None:
    """The float type that most of the static elements have."""
    counts: Counter[str] = Counter()
    for value in values:
        if dtypes.is_float(tensors.dtype(value)):
            count = tensors.element_count(value)
            counts[str(value.type.element_type)] += count if isinstance(count, int) else 1
    return counts.most_common(1)[0][0] if counts else None
