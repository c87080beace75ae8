"""A plan: the annotations that give a program its sharding, as a file that the user may edit."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oarlock_compiler.passes.sharding.annotating import Spec, check_mesh, check_spec
from oarlock_compiler.passes.sharding.auto.goal import check_sizes
from oarlock_dialects.errors import CompileError
from oarlock_dialects.mesh import Axes
from oarlock_dialects.program import MAIN, STEP, Program

VERSION = 1
_PLAN = "oar.plan"
# `prediction` is only for the reader.
_KEYS = ("version", "mesh", "sizes", "prediction", "strategies", "shardings", "constraints")
_MOST_BYTES = 1 << 26


@dataclass(frozen=True)
class Plan:
    mesh: Axes
    sizes: Mapping[str, int] = field(default_factory=dict)
    # By mesh axis, as the user writes them.
    strategies: Mapping[str, str] = field(default_factory=dict)
    # By pattern over the names of inputs and weights.
    shardings: Mapping[str, Spec] = field(default_factory=dict)
    # By entry point, and then by pattern over the names of its inputs and activations.
    constraints: Mapping[str, Mapping[str, Spec]] = field(default_factory=dict)

    @staticmethod
    def checked(document: Mapping[str, Any]) -> Plan:
        version = document.get("version")
        if type(version) is not int or version != VERSION:
            remedy = "; upgrade Oarlock" if type(version) is int and version > VERSION else ""
            raise CompileError(
                f"it has the version {version!r:.80}, and this Oarlock reads {VERSION}{remedy}"
            )
        for key in document:
            if key not in _KEYS:
                raise CompileError(
                    f"it has the unknown key {key!r:.80}; a plan has {', '.join(_KEYS)}"
                )
        if "mesh" not in document:
            raise CompileError('it needs a mesh, such as "mesh": {"tp": 2}')
        mesh, strategies = check_mesh(document["mesh"]), _table(document, "strategies")
        for axis, names in strategies.items():
            if axis not in document["mesh"] or not isinstance(names, str):
                raise CompileError(
                    'its strategies must be those of the mesh\'s axes, as in {"tp": "tensor"}, '
                    f"not {axis!r:.80}: {names!r:.80}"
                )
        constraints = _table(document, "constraints")
        for name in constraints:
            if name not in (MAIN, STEP):
                raise CompileError(f"its constraints go under {MAIN} or {STEP}, not {name!r:.80}")
        return Plan(
            mesh,
            check_sizes(document.get("sizes", {})),
            strategies,
            _specs(_table(document, "shardings"), mesh),
            {name: _specs(_table(constraints, name), mesh) for name in constraints},
        )

    @staticmethod
    def of(program: Program) -> Plan | None:
        text = program.get(_PLAN)
        try:
            return None if text is None else Plan.checked(_parse(str(text)))
        except CompileError as error:
            raise CompileError(f"the module's {_PLAN} is not valid: {error}") from None

    def record(self, program: Program) -> None:
        program.set(_PLAN, json.dumps(self.document()))

    def document(self, prediction: Mapping[str, Any] | None = None) -> dict[str, Any]:
        figures = {key: value for key, value in (prediction or {}).items() if key != "sizes"}
        return {
            "version": VERSION,
            "mesh": {axis.name: axis.size for axis in self.mesh},
            "sizes": dict(prediction["sizes"] if prediction else self.sizes),
            **({"prediction": figures} if figures else {}),
            "strategies": dict(self.strategies),
            "shardings": _spelled(self.shardings),
            "constraints": {
                name: _spelled(each) for name, each in self.constraints.items() if each
            },
        }


def read_plan(path: str | os.PathLike[str]) -> Plan | dict[str, Any]:
    """A file with no version holds what `sharding=` takes as a dict."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise CompileError("it is too large to be one")
        document = _parse(data)
        is_plain = all(isinstance(value, list | str) for value in document.values())
        return document if is_plain and "version" not in document else Plan.checked(document)
    except OSError as error:
        cause = str(error.strerror)
    except (CompileError, ValueError) as error:
        cause = str(error)
    raise CompileError(f"cannot read the plan {os.fspath(path)}: {cause}")


def _parse(data: str | bytes) -> dict[str, Any]:
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise CompileError(f"it is not JSON: {error}") from None
    if not isinstance(document, dict):
        raise CompileError(f"it must hold a JSON object, not {document!r:.80}")
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise CompileError(f"it has the key {key!r:.80} twice")
        found[key] = value
    return found


def _table(document: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(table := document.get(key, {}), dict):
        raise CompileError(f"its {key} must be a JSON object, not {table!r:.80}")
    return table


def _specs(table: Mapping[str, Any], mesh: Axes) -> dict[str, Spec]:
    return {key: check_spec(f"{key!r:.80}", given, mesh) for key, given in table.items()}


def _spelled(specs: Mapping[str, Spec]) -> dict[str, list[Any]]:
    return {
        pattern: [list(axes) if axes[1:] else axes[0] if axes else None for axes in spec]
        for pattern, spec in specs.items()
    }


def format_plan(document: object, indent: str = "") -> str:
    """JSON with a line for each tensor."""
    if not isinstance(document, dict) or not document:
        return json.dumps(document)
    inner = indent + "  "
    lines = (f"{inner}{json.dumps(k)}: {format_plan(v, inner)}" for k, v in document.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
