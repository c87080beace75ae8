"""Describes the command lines, the environment variables, and the values that options take."""

import argparse
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from oarlock.cli.arguments import make_parser
from oarlock_compiler.driver.pipeline import stages_of
from oarlock_compiler.features.pipelining import PIPELINE, SCHEDULES
from oarlock_compiler.features.recipes import PRECISIONS
from oarlock_compiler.opt import options as opt_options
from oarlock_compiler.passes.sharding.strategies import AUTO, PRESETS
from oarlock_compiler.targets.cpu.processor import PROCESSORS
from oarlock_compiler.targets.cuda.architectures import ARCHITECTURES

ROOT = Path(__file__).parents[2]
_SOURCES = ("compiler", "dialects", "frontend", "runtime/devices", "runtime/python", "runtime/src")
_REPEATED = (argparse._AppendAction, argparse._ExtendAction)


def describe_commands():
    yield from _command("oarlock", make_parser()[0])
    yield from _command("oarlock opt", opt_options._parser([]))
    yield from _oar_run()
    yield from _variables()
    for entry in metadata.distribution("oarlock").entry_points:
        yield f"entry point {entry.name} in {entry.group}"
    for extra in metadata.metadata("oarlock").get_all("Provides-Extra"):
        yield f"pip install oarlock[{extra}]"


def describe_values():
    variants = {"cpu": PROCESSORS, "cuda": ARCHITECTURES, "simt": [*ARCHITECTURES, "warp64"]}
    targets = [f"{name}:{variant}" for name in variants for variant in variants[name]]
    for target in ("cpu", "simt", *targets):
        yield f"target {target}"
        yield from (f"stage {name} of {target.partition(':')[0]}" for name in stages_of(target))
    yield from (f"precision {name}" for name in PRECISIONS)
    yield from (f"schedule {name}" for name in SCHEDULES)
    yield from (f"sharding {name}" for name in (*PRESETS, AUTO, PIPELINE))


def _command(name, parser):
    """The first line has all that is required, so that requiring more changes it."""
    actions = [action for action in parser._actions if action.help != argparse.SUPPRESS]
    words = [name]
    for action in actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                if command != "opt":
                    yield from _command(f"{name} {command}", inner)
        elif action.option_strings:
            words += action.option_strings[-1:] if action.required else []
            yield from _option(name, action)
        else:
            operand = action.metavar or action.dest.upper()
            words.append(f"[{operand}]" if action.nargs == "?" else operand)
    yield f"usage: {' '.join(words)}"


def _option(command, action):
    *short, flag = action.option_strings
    yield from (f"{command} {each} is {flag}" for each in short)
    value = {0: "", "?": " [VALUE]"}.get(action.nargs, " VALUE")
    notes = ", repeatable" if isinstance(action, _REPEATED) else ""
    if action.nargs != 0 and type(action.default) in (int, float, str):
        notes += f", by default {action.default}"
    yield f"{command} {flag}{value}{notes}"
    yield from (f"{command} {flag} {choice}" for choice in action.choices or ())


def _oar_run():
    program = Path(sys.executable).with_name("oar-run")
    text = subprocess.run([program, "--help"], capture_output=True, text=True, check=True).stdout
    for short, flag, value in re.findall(r"^  (?:(-\w), )?(--[\w-]+)( [A-Z]+\b)?", text, re.M):
        yield f"oar-run {flag}{' VALUE' if value else ''}"
        if short:
            yield f"oar-run {short} is {flag}"


def _variables():
    for folder in _SOURCES:
        for path in (ROOT / folder).rglob("*"):
            if path.suffix in (".py", ".c", ".cpp", ".h"):
                names = re.findall(r'"(OARLOCK_\w+)"', path.read_text(encoding="utf-8"))
                yield from (f"environment variable {name}" for name in names)
