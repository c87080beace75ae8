"""The graph that the page draws: the ops that compute, with views and constants looked through."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from oarlock.inspection.ir_text import STRING, VALUE, Line, unquoted, with_short_types
from oarlock.inspection.record import MAIN, Place
from oarlock.inspection.subject import Subject

_VIEWS = {"reshape", "transpose", "broadcast", "slice", "flip", "windows", "materialize", "shard"}
_PRODUCTS = ("matmul", "conv", "attention")
_TYPE = re.compile(r"\b(bf16|f\d+\w*|[su]?i\d+)\[[^\]]*\]")
_SHARDING = re.compile(r"#oar\.sharding<(.*?)>")
_ARGUMENT = re.compile(rf"({VALUE}): ((?:{STRING}|[^%])*)")
_NAME = re.compile(rf"oar\.name = ({STRING})")
_CODES = {"f8E4M3FN": "fp8", "f8E5M2": "fp8", "f4E2M1FN": "fp4", "i8": "int8", "ui8": "int8"}
# After this pass, tensors have a device's shapes, and no longer say how they are split.
_LAST_WITH_SHARDINGS = "propagate-shardings"


@dataclass
class Node:
    op: str
    place: Place
    type: str
    precision: str
    # As the IR spells it, or empty.
    sharding: str
    # The nodes whose results it reads.
    inputs: list[int]
    # The name and the sharding of each weight behind it.
    weights: list[tuple[str, str]]
    is_product: bool = False


@dataclass
class _Value:
    element: str = ""
    nodes: list[int] = field(default_factory=list)
    weights: list[tuple[str, str]] = field(default_factory=list)


def graph_of(subject: Subject) -> list[Node]:
    record = subject.record
    member = record.stages.get("graph") or next(iter(record.stages.values()))
    if subject.summary.get("mesh"):
        member = next((r.after for r in record.passes if r.name == _LAST_WITH_SHARDINGS), member)
    head, *body = (line for line in subject.lines(member) if line.function == MAIN)
    nodes: list[Node] = []
    values: dict[str, _Value] = {}
    for name, node in _inputs(head):
        values[name] = _Value(nodes=[len(nodes)])
        nodes.append(node)
    for line in body:
        text = with_short_types(line.text)
        results, is_assigned, rest = re.sub(STRING, '""', text).partition(" = ")
        if not is_assigned or line.indentation > body[0].indentation:
            continue
        operands = [values[name] for name in re.findall(VALUE, rest) if name in values]
        *_, found = None, *_TYPE.finditer(rest)
        op, sharding = line.op.removeprefix("oar."), _sharding(rest)
        value = _Value(found[1] if found else "", *_merged(operands))
        if op in ("weight", "state") and (stored := re.search(STRING, text)):
            value.weights = [(unquoted(stored[0]), sharding)]
        elif value.nodes and op not in _VIEWS:
            is_product = op.endswith(_PRODUCTS)
            element = operands[1].element if is_product and operands[1:] else value.element
            precision = _precision(element or value.element, rest if is_product else "")
            place, kind = (*line.places, Place())[0], found[0] if found else ""
            nodes.append(
                Node(op, place, kind, precision, sharding, value.nodes, value.weights, is_product)
            )
            value = _Value(value.element, [len(nodes) - 1])
        values |= dict.fromkeys(re.findall(VALUE, results), value)
    return nodes


def _inputs(head: Line) -> Iterator[tuple[str, Node]]:
    for value, rest in _ARGUMENT.findall(with_short_types(head.text)):
        own = rest.partition(") ->")[0]
        name, kind = _NAME.search(own), _TYPE.search(own)
        label = f"input {unquoted(name[1]) if name else value}"
        precision = _precision(kind[1] if kind else "", "")
        yield (
            value,
            Node(label, Place(), kind[0] if kind else "", precision, _sharding(own), [], []),
        )


def _merged(operands: Sequence[_Value]) -> tuple[list[int], list[tuple[str, str]]]:
    nodes = dict.fromkeys(node for value in operands for node in value.nodes)
    return list(nodes), list(dict.fromkeys(w for value in operands for w in value.weights))


def _sharding(text: str) -> str:
    found = _SHARDING.search(text)
    return found[1] if found else ""


def _precision(element: str, settings: str) -> str:
    if flag := re.search(r" (tf32|fp8)\b", settings):
        return _CODES.get(element, flag[1])
    return _CODES.get(element) or (element if "f" in element else "integer")
