"""Reads the commands of a shell block, and checks one without running it."""

import contextlib
import functools
import io
import re
import shlex
import tomllib
from typing import NamedTuple

from manual_pages import CHECKOUT

from oarlock.cli.arguments import parse_arguments
from oarlock_compiler.opt.options import parse_options
from oarlock_compiler.passes.base import PASSES

# Programs that no test of the docs runs, and why.
NEVER_RUN = {
    "make": "it builds in the checkout, and may start this very test",
    "pip": "it changes the environment; tests/packaging installs into another",
    "pytest": "it runs tests of its own",
}
MAKEFILE = (CHECKOUT / "Makefile").read_text()
# Where each program that is not `oarlock` spells its flags.
FLAG_SOURCES = {"oar-run": "runtime/tools/oar_run.c", "run.py": "bundle/run.py"}


class Command(NamedTuple):
    text: str
    # In a transcript, lines that it must print.
    printed: list[str]

    @property
    def words(self):
        return shlex.split(self.text, comments=True)

    @property
    def program(self):
        return self.words[0].rpartition("/")[2]


def commands_of(block):
    text = block.text.replace("\\\n", "")
    if block.language == "console":
        before, *steps = re.split(r"(?m)^\$ ", text)
        assert not before, f"{block} does not start with a prompt"
        return [Command(first, rest) for first, *rest in map(str.splitlines, steps)]
    # An indented line goes on from the one before, as in a synopsis.
    lines = re.sub(r"\n +", " ", text).splitlines()
    return [Command(line, []) for line in lines if line and not line.startswith("#")]


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", text))


@functools.cache
def usage_of(*command):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        _parse([*command, "--help"])
    return printed.getvalue()


def subcommands_of(*command):
    listing = re.split(r"(?m)^(?:commands|actions):$", usage_of(*command))[1:]
    return re.findall(r"(?m)^    ([a-z]+)", "".join(listing))


def all_commands(*command):
    below = (each for name in subcommands_of(*command) for each in all_commands(*command, name))
    return [command, *below]


def flags_of(*command):
    flags = flags_in(" ".join(re.findall(r"(?m)^  (-.*?)(?:  |$)", usage_of(*command))))
    return flags | {f"--{name}" for name in PASSES} if command == ("opt",) else flags


def flags_of_source(path):
    return flags_in((CHECKOUT / path).read_text())


def check_command(words, is_whole):
    """One that is not whole may have placeholders, and leave out what is required."""
    for place, word in enumerate(words):
        name, rest = word.rpartition("/")[2], words[place + 1 :]
        if word == "oarlock" and "/" not in word:
            return _check_oarlock(rest, is_whole)
        if name in FLAG_SOURCES:
            return _check_flags(rest, flags_of_source(FLAG_SOURCES[name]), name)
        if name in NEVER_RUN:
            return {"make": _check_make, "pip": _check_pip, "pytest": _check_pytest}[name](rest)
    return None


def _parse(arguments):
    options = parse_arguments(arguments)
    if options.command == "opt":
        parse_options(options.arguments)


def _check_flags(words, known, program):
    unknown = flags_in(" ".join(words)) - known
    assert not unknown, f"{program} has no {', '.join(sorted(unknown))}"


def _check_oarlock(words, is_whole):
    end = next((i for i, word in enumerate(words) if word in ("<", ">", "|", "&&")), len(words))
    words, command = words[:end], ()
    while (choices := subcommands_of(*command)) and re.match("[a-z]", "".join(words[:1])):
        assert words[0] in choices, f"there is no command oarlock {' '.join([*command, words[0]])}"
        command, words = (*command, words[0]), words[1:]
    if not is_whole:
        return _check_flags(words, flags_of(*command), " ".join(["oarlock", *command]))
    try:
        return _parse([*command, *words])
    except SystemExit as exit:
        assert exit.code == 0, f"oarlock {shlex.join([*command, *words])} is wrong usage"


def _check_make(words):
    recipes = dict(re.findall(r"(?m)^([a-z0-9-]+):.*\n((?:\t.*\n)*)", MAKEFILE))
    settings = dict(word.split("=", 1) for word in words if "=" in word)
    targets = [word for word in words if "=" not in word]
    for target in targets:
        assert target in recipes, f"the Makefile has no target {target}"
    for name in settings:
        assert f"$({name})" in MAKEFILE, f"the Makefile has no variable {name}"
    if "ARGS" in settings:
        scripts = re.findall(r"(\S+\.py) .*\$\(ARGS\)$", recipes[targets[0]], re.MULTILINE)
        known = {"--help"}.union(*map(flags_of_source, scripts))
        _check_flags([settings["ARGS"]], known, f"make {targets[0]}")


def _check_pip(words):
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    for extras in re.findall(r"(?:\.|oarlock)\[(.*?)\]", " ".join(words)):
        unknown = set(extras.split(",")) - set(project["optional-dependencies"])
        assert not unknown, f"there is no extra {unknown}"


def _check_pytest(words):
    for path in (word for word in words if word.startswith("tests/")):
        assert (CHECKOUT / path).exists(), f"there is no {path}"
