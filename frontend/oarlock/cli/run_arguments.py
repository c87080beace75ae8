"""The options of `oarlock run`, `generate` and `bench`, which load an artifact and call it."""

from __future__ import annotations

import argparse
from pathlib import Path

from oarlock.cli.argument_parsing import Commands, positive


def add_run(commands: Commands) -> None:
    parser = commands.add("run", "run an artifact once, and show the result")
    add_load_options(parser)
    add_input_options(parser)
    parser.add_argument("--outputs", metavar="FILE.npz", type=Path, help="save every output here")


def add_generate(commands: Commands) -> None:
    parser = commands.add("generate", "continue a text with a language model")
    add_load_options(parser)
    parser.add_argument(
        "--prompt",
        metavar="TEXT",
        type=_text,
        required=True,
        help="the text to continue, or a chat's message",
    )
    parser.add_argument(
        "--max-new-tokens", metavar="N", type=positive, help="default: 128, or as many as fit"
    )
    parser.add_argument("--system", metavar="TEXT", type=_text, help="a chat's system message")
    parser.add_argument("--raw", action="store_true", help="leave out the model's chat template")
    parser.add_argument(
        "--temperature",
        metavar="T",
        type=float,
        help="above 0, draw tokens at random (default: 0, or 1 with --top-k or --top-p)",
    )
    parser.add_argument(
        "--top-k", metavar="K", type=int, help="draw only from the K likeliest tokens"
    )
    parser.add_argument(
        "--top-p", metavar="P", type=float, help="draw only from the likeliest that add up to P"
    )
    parser.add_argument("--seed", metavar="N", type=int, help="make the draws repeatable")


def add_bench(commands: Commands) -> None:
    parser = commands.add(
        "bench", "time an artifact, on made-up inputs unless given any", _check_bench_options
    )
    add_load_options(parser)
    add_input_options(parser)
    parser.add_argument(
        "--runs", metavar="N", type=positive, help="calls to time (default: 2 seconds' worth)"
    )
    parser.add_argument(
        "--profile",
        action="store_true",
        help="show each kernel's and layer's time and rates, against this machine's limits",
    )
    parser.add_argument(
        "--trace",
        metavar="FILE",
        type=Path,
        help="profile, and write a trace for Perfetto and for inspect --html",
    )
    parser.add_argument(
        "--gemms", action="store_true", help="instead, time each matmul shape in each precision"
    )
    parser.add_argument(
        "--rows",
        metavar="N",
        type=positive,
        action="append",
        help="with --gemms, the rows to time; repeat it (default: the example's, 1 for decoding)",
    )
    parser.add_argument(
        "--precision",
        metavar="P",
        action="append",
        help="with --gemms, a precision to time beside f32; repeat it (default: all)",
    )


def _check_bench_options(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    of_the_model = ("inputs", "text", "image", "weights", "device", "runs", "profile", "trace")
    for name in of_the_model if options.gemms else ("rows", "precision"):
        if getattr(options, name):
            parser.error(f"--{name} {'does not go with' if options.gemms else 'needs'} --gemms")


def add_load_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifact", metavar="ARTIFACT", type=Path, help="a compiled model")
    parser.add_argument(
        "--weights", metavar="PATH", help="a safetensors file or folder to use for the artifact's"
    )
    parser.add_argument(
        "--device",
        metavar="D",
        help="a device such as cuda:1, or a device library's path (default: the artifact's)",
    )
    parser.add_argument(
        "--threads", metavar="N", type=positive, help="how many to use (default: one a core)"
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=positive,
        help="the longest that a rank of a sharded artifact waits for the others (default: 60)",
    )


def add_input_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--inputs", metavar="FILE.npz", type=Path, help="arrays by input name")
    parser.add_argument(
        "--text",
        action="append",
        default=[],
        type=_text,
        help="text to tokenize; repeat it for a batch",
    )
    parser.add_argument(
        "--image",
        metavar="FILE",
        type=Path,
        action="append",
        default=[],
        help="an image for the model's processor; repeat it for a batch",
    )


def _text(text: str) -> str:
    """`$(cat FILE)` keeps a byte order mark and carriage returns, which would become tokens."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\r")
