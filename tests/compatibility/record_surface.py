"""Compares the public surface with the files in surface/. As a script, it records additions.

Each line of a file is one promise, so a line that has gone is a break, and a new one is an
addition. The exception is a signature that has been replaced by one which takes all of its calls.
"""

import ast
import re
import sys
from pathlib import Path
from typing import NamedTuple

from c_surface import describe_c
from command_surface import describe_commands, describe_values
from python_surface import describe_api, describe_backend_api
from stored_surface import describe_states, describe_summary

FOLDER = Path(__file__).with_name("surface")
PARTS = {
    "python": describe_api,
    "commands": describe_commands,
    "values": describe_values,
    "summary_keys": describe_summary,
    "checkpoint_states": describe_states,
    "c": describe_c,
    "backend_api": describe_backend_api,
}
_SIGNATURE = re.compile(r"(oarlock[\w.]+)(\(.*\))")
_BROKEN = """\
BROKEN: programs or files of an earlier release rely on the lines with a minus. Bring them back,
perhaps beside their successors. Only what no release has had may be deleted from the file."""
_BROKEN_BACKENDS = """\
BROKEN: backends of this API_VERSION rely on the lines with a minus. Bring them back, or raise
API_VERSION and run `make surface`."""
_ADDED = """\
ADDED: from the next release on, the lines with a plus can never change. Make private what users do
not need, document the rest, and run `make surface`."""


class Difference(NamedTuple):
    part: str
    broken: list[str]
    added: list[str]

    @staticmethod
    def between(part, recorded, present):
        gone, added = sorted({*recorded} - {*present}), sorted({*present} - {*recorded})
        if any(".API_VERSION = " in line for line in added):
            return Difference(part, [], added)
        broken = [old for old in gone if not any(_extends(old, new) for new in added)]
        return Difference(part, broken, added)

    def __str__(self):
        lines = [*(f"- {line}" for line in self.broken), *(f"+ {line}" for line in self.added)]
        lines.sort(key=lambda line: line[2:])
        broken = _BROKEN_BACKENDS if self.part == "backend_api" else _BROKEN
        title = f"The public surface differs from surface/{self.part}.txt:"
        return "\n".join([title, *lines, broken if self.broken else _ADDED])


def recorded_lines(part):
    return (FOLDER / f"{part}.txt").read_text(encoding="utf-8").splitlines()


def _extends(old, new):
    before, after = _SIGNATURE.fullmatch(old), _SIGNATURE.fullmatch(new)
    if not (before and after and before[1] == after[1]):
        return False
    (offered, required), (offers, requires) = _terms(before[2]), _terms(after[2])
    return offered <= offers and requires <= required


def _terms(signature):
    """The ways in which a call may pass each argument or leave it out, and those that it needs."""
    given = ast.parse(f"def function{signature}: ...").body[0].args
    positional = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    offers = {(kind,) for kind in ("vararg", "kwarg") if getattr(given, kind)}
    if given.vararg:
        offers.add(("vararg", len(positional)))
    requires = set()
    pairs = zip([*positional, *given.kwonlyargs], [*defaults, *given.kw_defaults], strict=True)
    for position, (parameter, default) in enumerate(pairs):
        name = parameter.arg
        offers |= {(name, position)} if parameter in positional else set()
        offers |= set() if parameter in given.posonlyargs else {(name, "keyword")}
        if default is None:
            requires.add(name)
        else:
            offers.add((name, "default", ast.unparse(default)))
    return offers, requires


def main():
    refusals = []
    for part, describe in PARTS.items():
        present, path = sorted(set(describe())), FOLDER / f"{part}.txt"
        difference = Difference.between(
            part, recorded_lines(part) if path.exists() else [], present
        )
        if difference.broken:
            refusals.append(str(difference))
        elif difference.added:
            path.write_text("".join(f"{line}\n" for line in present), encoding="utf-8")
            print(f"{path.name}: {len(difference.added)} new lines")
    sys.exit("\n\n".join(refusals) or None)


if __name__ == "__main__":
    main()
