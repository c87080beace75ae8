"""Turns the flags of `oarlock opt`, and `--pass-pipeline`, into passes."""

from __future__ import annotations

import dataclasses
import re
import shlex
from collections.abc import Iterator

from mlir.passmanager import PassManager

from oarlock_compiler.passes.base import PASSES, Pass
from oarlock_dialects.context import CONTEXT
from oarlock_dialects.errors import CompileError
from oarlock_dialects.program import Program

_MODULE = "builtin.module"
_PASS = re.compile(r"([\w.-]+)\s*(?:\{(.*)\})?", re.DOTALL)
_NESTED = re.compile(r"([\w.]+)\s*\((.*)\)", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Upstream(Pass):
    """A part of a pipeline that MLIR runs."""

    pipeline: str

    def __post_init__(self) -> None:
        try:
            self._manager()
        except ValueError as error:
            cause = str(error).partition("error: ")[2].partition("\n")[0] or str(error).strip()
            raise CompileError(
                f"--{self} is not a pass of Oarlock or MLIR, or its options are wrong: {cause}"
            ) from None

    def __str__(self) -> str:
        return self.pipeline.partition("{")[0] if _PASS.fullmatch(self.pipeline) else self.pipeline

    def run(self, program: Program) -> None:
        self._manager().run(program.module.operation)

    def _manager(self) -> PassManager:
        """Unlike `run_upstream`, it verifies between its passes, which may be any at all."""
        return PassManager.parse(f"{_MODULE}({self.pipeline})", CONTEXT)


def make_pass(name: str, options: str) -> Pass:
    if name not in PASSES:
        return _upstream(f"{name}{{{options}}}" if options else name)
    fields = dataclasses.fields(PASSES[name])
    known = {f.name.replace("_", "-"): f for f in fields if isinstance(f.default, str | int)}
    values: dict[str, str | int] = {}
    for key, _, value in (option.partition("=") for option in _words(options)):
        if key not in known:
            raise CompileError(
                f"--{name} has no option {key!r}; it has: {', '.join(known) or 'none'}"
            )
        is_number = isinstance(known[key].default, int)
        if is_number and not value.isdecimal():
            raise CompileError(f"the option {key} of --{name} needs a number, not {value!r}")
        values[known[key].name] = int(value) if is_number else value
    try:
        return PASSES[name](**values)
    except CompileError as error:
        raise CompileError(f"--{name}: {error}") from None


def parse_pipeline(text: str) -> list[Pass]:
    """Oarlock's passes take the whole module, so only MLIR's may be nested."""
    anchored = _NESTED.fullmatch(text.strip())
    if not anchored or anchored[1] not in (_MODULE, "any") or len(list(_items(text))) != 1:
        raise CompileError(
            f"--pass-pipeline must have the form {_MODULE}(pass, pass{{option=value}})"
        )
    passes: list[Pass] = []
    for item in _items(anchored[2]):
        if nested := _NESTED.fullmatch(item):
            if own := [name for name in _names(nested[2]) if name in PASSES]:
                raise CompileError(f"{own[0]} runs on {_MODULE}, and not inside {nested[1]}")
            passes.append(Upstream(item))
        elif single := _PASS.fullmatch(item):
            passes.append(make_pass(single[1], single[2] or ""))
        else:
            raise CompileError(f"--pass-pipeline has {item!r}, which is no pass")
    return passes


def _upstream(text: str) -> Pass:
    """As in mlir-opt, a pass for one kind of op is nested by itself."""
    try:
        return Upstream(text)
    except CompileError as error:
        if anchor := re.search(r"restricted to '([\w.]+)'", str(error)):
            return Upstream(f"{anchor[1]}({text})")
        raise


def _words(options: str) -> list[str]:
    try:
        return shlex.split(options)
    except ValueError as error:
        raise CompileError(f"the options {options!r} cannot be read: {error}") from None


def _names(text: str) -> Iterator[str]:
    for item in _items(text):
        nested = _NESTED.fullmatch(item)
        yield from _names(nested[2]) if nested else [item.partition("{")[0].strip()]


def _items(text: str) -> Iterator[str]:
    """Splits at the commas that are outside all brackets."""
    depth = start = 0
    for position, character in enumerate(f"{text},"):
        depth += (character in "({") - (character in ")}")
        if depth < 0:
            break
        if character == "," and depth == 0:
            if item := text[start:position].strip():
                yield item
            start = position + 1
    if depth:
        raise CompileError(f"the brackets of --pass-pipeline do not match in {text!r}")
