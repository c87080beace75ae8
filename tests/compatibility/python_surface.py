"""Describes the public Python names. Annotations are left out, since each Python spells its own."""

import dataclasses
import inspect
import re

import oarlock
import oarlock_runtime
from oarlock.importing.dimensions import DerivedDim
from oarlock.just_in_time.dispatch import Jitted
from oarlock.tensors.dynamic_size import DynamicSize
from oarlock_compiler import backend
from oarlock_compiler.custom.site import Buffer

# Only Oarlock makes these, so their constructors are private.
_RETURNED = (oarlock.Artifact, oarlock.Model, oarlock.Tensor)
# Classes that users meet, and cannot import.
_UNNAMED = {
    "(a GPU's output)": oarlock_runtime._native.GpuTensor,
    "(a jitted function)": Jitted,
    "(a kernel's tensor)": Buffer,
}
_ONLY_OPERATORS = {"(a derived Dim)": DerivedDim, "(a dynamic size)": DynamicSize}
_OPERATOR = re.compile(
    r"__([ri]?(add|sub|mul|truediv|floordiv|mod|pow|matmul|and|or|xor|lshift|rshift)|[lg][te]|eq|ne"
    r"|neg|pos|abs|invert|bool|int|float|complex|index|format|len|iter|[gs]etitem|call|get|reduce"
    r"|copy|deepcopy|array\w*|dlpack\w*)__"
)


def describe_api():
    known = {}
    yield from _module(oarlock_runtime, known)
    yield from _module(oarlock, known)
    for name, kind in _UNNAMED.items():
        yield from _members(name, kind, ())
    for name, kind in _ONLY_OPERATORS.items():
        yield from (line for line in _members(name, kind, ()) if line.endswith("__"))


def describe_backend_api():
    # A pass's defaults are a matter of tuning.
    return _module(backend, {}, spell=lambda default: "...")


def _module(module, known, spell=repr):
    items = {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    repeated = {name: known[id(item)] for name, item in items.items() if id(item) in known}
    known |= {id(item): name for name, item in items.items() if name not in repeated}
    for name, item in items.items():
        if name in repeated:
            yield f"{name} is {repeated[name]}"
        elif inspect.ismodule(item):
            yield from _module(item, known, spell)
        elif inspect.isclass(item):
            yield from _class(name, item, known, spell)
        elif callable(item):
            yield from _function(name, item, spell)
        else:
            yield f"{name} = {item!r}"


def _class(name, kind, known, spell):
    if kind in _RETURNED or issubclass(kind, Exception):
        yield name
    else:
        yield from _function(name, kind, spell)
    bases = [base for base in kind.__mro__[1:] if id(base) in known or base is Exception]
    for base in bases:
        yield f"{name} derives from {known.get(id(base), base.__name__)}"
    if issubclass(kind, tuple):
        yield f"{name} unpacks as {', '.join(kind._fields)}"
    if inspect.isabstract(kind):
        yield f"{name} leaves to a subclass {', '.join(sorted(kind.__abstractmethods__))}"
    yield from _members(name, kind, bases, spell)


def _members(name, kind, described_bases, spell=repr):
    own = [
        each
        for each in kind.__mro__
        if each.__module__.startswith("oarlock") and each not in described_bases
    ]
    names = {member for each in own for member in (*vars(each), *inspect.get_annotations(each))}
    for member in names:
        value = inspect.getattr_static(kind, member, None)
        if _OPERATOR.fullmatch(member):
            if value is not None and not (member == "__eq__" and dataclasses.is_dataclass(kind)):
                yield f"{name}.{member}"
        elif member.startswith("_"):
            continue
        elif inspect.isfunction(value):
            yield from _function(f"{name}.{member}", value, spell, skipped=1)
        elif isinstance(value, staticmethod | classmethod):
            yield from _function(f"{name}.{member}", getattr(kind, member), spell)
        else:
            yield f"{name}.{member}"
            if isinstance(value, property) and value.fset:
                yield f"{name}.{member} can be set"


def _function(name, function, spell, skipped=0):
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    made = {f.name: f.default_factory() for f in fields if callable(f.default_factory)}
    parameters = [
        each.replace(
            annotation=each.empty,
            default=each.empty
            if each.default is each.empty
            else _Spelled(spell(made.get(each.name, each.default))),
        )
        for each in list(inspect.signature(function).parameters.values())[skipped:]
    ]
    yield f"{name}{inspect.Signature(parameters)}"
    if hasattr(function, "__wrapped__"):
        aliases = inspect.getclosurevars(function).nonlocals.get("own_names", {})
        yield from (f"{name} takes {alias} for {own}" for alias, own in aliases.items())


class _Spelled(str):
    __repr__ = str.__str__
