"""The options of `oarlock checkpoint`."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from oarlock.cli.argument_parsing import Commands, positive

_DTYPES = {"f64": "float64", "f32": "float32", "bf16": "bfloat16", "f16": "float16"}
_CHANGES = """\
They apply in the order given. Each * of a pattern stands for any text, which the *s of the new
names receive. A JOINT is any of :axis=A (default 0), :groups=G to alternate the parts by key and
value head, and for --split :sizes=4,1,1 in proportion (default: equal)."""


class Change(NamedTuple):
    """A call of the function of this name in `oarlock.files.checkpoint_edits`."""

    kind: str
    text: str
    arguments: tuple[Any, ...]
    joint: dict[str, Any] | None = None


def add_checkpoint(commands: Commands) -> None:
    actions = Commands(commands.add("checkpoint", "work on a model's checkpoint"), "action")
    summary = "write a copy of a checkpoint in another form, a tensor at a time"
    convert = actions.add("convert", summary, _check_convert_options)
    convert.add_argument(
        "source",
        metavar="SRC",
        help="a Hub id, a model folder, a safetensors file, or a folder of training checkpoints",
    )
    convert.add_argument(
        "destination", metavar="DST", type=Path, help="the folder or .safetensors file to create"
    )
    convert.add_argument(
        "--precision",
        choices=("fp8",),
        help="fp8: linear layers in FP8, in blocks of 128 by 128, as transformers reads them",
    )
    group = convert.add_argument_group("changes", _CHANGES)
    changes: dict[str, tuple[str, Callable[[str], Change], str]] = {
        "rename": ("OLD=NEW", _rename, "such as 'h.*=layers.*'"),
        "drop": ("PATTERN", lambda text: Change("drop", text, (text,)), "leave tensors out"),
        "transpose": ("PATTERN", lambda t: Change("transpose", t, (t,)), "swap the last two axes"),
        "cast": ("[PATTERN=]DTYPE", _cast, f"round floats to {', '.join(_DTYPES)}"),
        "split": ("WHOLE=A,B,...[JOINT]", _split, "such as '*.qkv=*.q,*.k,*.v:axis=1'"),
        "fuse": ("A,B,...=WHOLE[JOINT]", _fuse, "such as '*.q,*.k,*.v=*.qkv:groups=8'"),
    }
    for kind, (metavar, parse, text) in changes.items():
        group.add_argument(
            f"--{kind}", metavar=metavar, type=parse, dest="changes", action="append", help=text
        )
    group = convert.add_argument_group("training checkpoints")
    group.add_argument(
        "--export",
        metavar="STEP.oar",
        type=Path,
        dest="step",
        help="write a model folder, with the frozen weights and the settings of this training step",
    )
    group.add_argument(
        "--weights", metavar="PATH", help="with --export, the --weights that training was given"
    )
    group.add_argument(
        "--shards", metavar="N", type=positive, help="cut each tensor into N, one for each file"
    )
    group.add_argument(
        "--cut",
        metavar="PATTERN=AXIS",
        type=_cut,
        action="append",
        default=[],
        help="with --shards, the axis on which to cut these tensors (default: 0); repeat it",
    )


def _check_convert_options(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if options.precision and (options.changes or options.step or options.shards):
        parser.error("--precision goes with no other option; convert twice")
    if options.weights and not options.step:
        parser.error("--weights needs --export")
    if options.cut and not options.shards:
        parser.error("--cut needs --shards")
    if options.shards and (options.step or options.destination.suffix == ".safetensors"):
        parser.error("--shards is for a training checkpoint, and this writes only weights")


def _sides(text: str, example: str) -> tuple[str, str]:
    left, _, right = text.partition("=")
    if not (left and right):
        raise argparse.ArgumentTypeError(f"{text!r} is not like {example}")
    return left, right


def _rename(text: str) -> Change:
    return Change("rename", text, _sides(text, "OLD=NEW"))


def _cast(text: str) -> Change:
    pattern, _, dtype = text.rpartition("=")
    if (name := _DTYPES.get(dtype, dtype)) not in _DTYPES.values():
        raise argparse.ArgumentTypeError(f"{dtype!r} is none of {', '.join(_DTYPES)}")
    return Change("cast", text, (pattern or "*", name))


def _split(text: str) -> Change:
    names, *settings = text.split(":")
    whole, parts = _sides(names, "WHOLE=A,B")
    return Change("split", text, (whole, parts.split(",")), _joint(settings, takes_sizes=True))


def _fuse(text: str) -> Change:
    names, *settings = text.split(":")
    parts, whole = _sides(names, "A,B=WHOLE")
    return Change("fuse", text, (parts.split(","), whole), _joint(settings, takes_sizes=False))


def _joint(settings: list[str], takes_sizes: bool) -> dict[str, Any]:
    joint: dict[str, Any] = {}
    for setting in settings:
        key, _, value = setting.partition("=")
        counts = [int(each) if each.isdecimal() else 0 for each in value.split(",")]
        if key == "axis" and value.removeprefix("-").isdecimal():
            joint[key] = int(value)
        elif key == "groups" and len(counts) == 1 and all(counts):
            joint[key] = counts[0]
        elif key == "sizes" and takes_sizes and all(counts):
            joint[key] = counts
        else:
            known = "axis=1, groups=8 or sizes=4,1,1" if takes_sizes else "axis=1 or groups=8"
            raise argparse.ArgumentTypeError(f"{setting!r} is not like {known}")
    return joint


def _cut(text: str) -> tuple[str, int]:
    pattern, axis = _sides(text, "PATTERN=1")
    if not axis.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not like PATTERN=1")
    return pattern, int(axis)
