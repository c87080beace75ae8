"""The options that make a training step, and those of `oarlock train`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from oarlock.cli.argument_parsing import Commands, amount, count, positive
from oarlock.cli.run_arguments import add_load_options

# By the name of the optimizer's setting: the option, and the one optimizer that has it, if any.
_SETTINGS = {
    "lr": ("--lr", None),
    "weight_decay": ("--weight-decay", None),
    "betas": ("--betas", "adamw"),
    "eps": ("--eps", "adamw"),
    "momentum": ("--momentum", "sgd"),
    "max_grad_norm": ("--max-grad-norm", None),
    "accumulation_steps": ("--accumulation-steps", None),
    "frozen": ("--freeze", None),
    "no_decay": ("--no-decay", None),
}
_SAVE_EVERY, _KEEP = 500, 3


def add_optimizer_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("training")
    group.add_argument(
        "--optimizer",
        choices=("adamw", "sgd"),
        help="compile a training step, with PyTorch's defaults; a Hub model then takes labels",
    )

    def setting(name: str, metavar: str, text: str, **details: Any) -> None:
        details = {"type": amount} | details
        group.add_argument(_SETTINGS[name][0], dest=name, metavar=metavar, help=text, **details)

    setting("lr", "RATE", "the learning rate, which train can change (default: 0.001)")
    setting("weight_decay", "D", "default: 0.01 for adamw, 0 for sgd")
    setting("betas", "B1,B2", "adamw's (default: 0.9,0.999)", type=_pair)
    setting("eps", "E", "adamw's (default: 1e-8)")
    setting("momentum", "M", "sgd's (default: 0)")
    setting("max_grad_norm", "NORM", "scale the gradients down to this joint norm")
    setting("accumulation_steps", "N", "update once in N steps, by their mean", type=positive)
    patterns = {"type": str, "action": "append"}
    setting("frozen", "PATTERN", "do not train the parameters that match; repeat it", **patterns)
    setting("no_decay", "PATTERN", "do not decay the parameters that match; repeat it", **patterns)
    group.add_argument(
        "--no-dropout", dest="dropout", action="store_false", help="train without dropout"
    )


def optimizer_settings(options: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in _SETTINGS if (value := getattr(options, name)) is not None}


def check_optimizer_options(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    for option, owner in map(_SETTINGS.__getitem__, optimizer_settings(options)):
        if options.optimizer is None or owner not in (None, options.optimizer):
            parser.error(f"{option} needs --optimizer {owner or 'adamw or sgd'}")
    if options.optimizer is None and not options.dropout:
        parser.error("--no-dropout needs --optimizer adamw or sgd")


def add_train(commands: Commands) -> None:
    summary = "train with an artifact that was compiled with an optimizer"
    parser = commands.add("train", summary, _check_train_options)
    add_load_options(parser)
    parser.add_argument(
        "--data",
        metavar="FILE",
        type=Path,
        help="a safetensors file with one [steps, ...] tensor for each input",
    )
    parser.add_argument(
        "--steps",
        metavar="N",
        type=positive,
        required=True,
        help="train until this many steps have been made, those of a checkpoint included",
    )
    parser.add_argument(
        "--repeat", action="store_true", help="start the data over when it runs out"
    )
    parser.add_argument(
        "--lr", metavar="RATE", type=amount, help="the learning rate (default: the artifact's)"
    )
    parser.add_argument(
        "--warmup",
        metavar="N",
        type=count,
        default=0,
        help="raise the rate over the first N steps",
    )
    parser.add_argument(
        "--decay", choices=("linear", "cosine"), help="after that, lower it toward 0 at the end"
    )
    parser.add_argument("--seed", metavar="N", type=count, help="for dropout (default: 0)")
    parser.add_argument(
        "--log-every",
        metavar="N",
        type=positive,
        help="print the mean loss of each N steps (default: so as to print at most 100 lines)",
    )
    parser.add_argument(
        "--export",
        metavar="DIR",
        type=Path,
        help="write the trained weights here, as a model folder or a .safetensors file",
    )
    parser.add_argument(
        "--checkpoint",
        metavar="DIR",
        type=Path,
        help="resume from this folder's newest whole checkpoint, and save new ones in it",
    )
    parser.add_argument(
        "--save-every",
        metavar="N",
        type=positive,
        help=f"steps between checkpoints (default: {_SAVE_EVERY}); the last step is saved too",
    )
    parser.add_argument(
        "--keep", metavar="N", type=positive, help=f"checkpoints to keep (default: {_KEEP})"
    )
    parser.add_argument(
        "--restarts",
        metavar="N",
        type=count,
        help="resume up to N times after a crash, or a step that takes longer than --timeout",
    )
    parser.add_argument(
        "--rollbacks",
        metavar="N",
        type=count,
        default=3,
        help="go back up to N times after corruption is detected (default: 3)",
    )
    # What the process that restarts this one listens on.
    parser.add_argument("--heartbeat", help=argparse.SUPPRESS)


def _check_train_options(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    for name in ("save_every", "keep", "restarts"):
        if getattr(options, name) and not options.checkpoint:
            parser.error(f"--{name.replace('_', '-')} needs --checkpoint DIR")
    if options.warmup > options.steps:
        parser.error(f"--warmup {options.warmup} is more than --steps {options.steps}")
    options.save_every, options.keep = options.save_every or _SAVE_EVERY, options.keep or _KEEP


def _pair(text: str) -> tuple[float, ...]:
    if text.count(",") != 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not two numbers, such as 0.9,0.95")
    return tuple(map(amount, text.split(",")))
