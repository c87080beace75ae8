"""The commands. The module named after a command carries it out."""

from __future__ import annotations

import argparse

from oarlock.cli.argument_parsing import Commands
from oarlock.cli.backend_arguments import add_backend
from oarlock.cli.checkpoint_arguments import add_checkpoint
from oarlock.cli.compile_arguments import add_compile, add_verify
from oarlock.cli.inspect_arguments import add_inspect
from oarlock.cli.run_arguments import add_bench, add_generate, add_run
from oarlock.cli.training_arguments import add_train

_EXAMPLE = """\
example:
  oarlock compile sentence-transformers/all-MiniLM-L6-v2 -o minilm.oar
  oarlock run minilm.oar --text "An oar needs a lock"
"""


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    # The options of `opt` are the compiler's passes, so the compiler parses them.
    if argv[:1] == ["opt"]:
        return argparse.Namespace(command="opt", arguments=argv[1:])
    parser, commands = make_parser()
    options = parser.parse_args(argv)
    if options.command is None:
        parser.error(f"choose a command: {', '.join(commands.names)}")
    if check := vars(options).pop("check", None):
        check(options)
    return options


def make_parser() -> tuple[argparse.ArgumentParser, Commands]:
    parser = argparse.ArgumentParser(
        prog="oarlock",
        description="Compile a neural network ahead of time into one file, and run it.",
        epilog=_EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="print the version")
    commands = Commands(parser, "command", required=False)
    add_compile(commands)
    add_run(commands)
    add_generate(commands)
    add_train(commands)
    add_bench(commands)
    add_inspect(commands)
    add_checkpoint(commands)
    add_backend(commands)
    add_verify(commands)
    commands.add("opt", "run passes on a stage's IR")
    return parser, commands


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"oarlock {version('oarlock')}")
        parser.exit()
