"""The commands and their options. The module named after a command carries it out."""

from __future__ import annotations

import argparse
from pathlib import Path

from oarlock.cli.backend_arguments import add_backend_actions
from oarlock.cli.checkpoint_arguments import add_checkpoint_actions, check_convert_options
from oarlock.cli.training_arguments import (
    add_optimizer_options,
    add_train_options,
    check_optimizer_options,
    check_train_options,
)

_EXAMPLE = """\
example:
  oarlock compile sentence-transformers/all-MiniLM-L6-v2 -o minilm.oar
  oarlock run minilm.oar --text "An oar needs a lock"
"""
# The pipeline's stages, repeated here so that --help does not wait for MLIR.
SHARED_STAGES = ("import", "graph", "kernels", "plan")
CPU_STAGES = ("vector", "llvm", "assembly")
GPU_STAGES = ("gpu", "source")
_STAGES = {
    "cpu": (*SHARED_STAGES, *CPU_STAGES),
    **dict.fromkeys(("cuda", "simt"), (*SHARED_STAGES, *GPU_STAGES)),
}


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    # The options of `opt` are the compiler's passes, so the compiler parses them.
    if argv[:1] == ["opt"]:
        return argparse.Namespace(command="opt", arguments=argv[1:])

    parser = argparse.ArgumentParser(
        prog="oarlock",
        description="Compile a neural network ahead of time into one file, and run it.",
        epilog=_EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        return commands.add_parser(name, help=summary, description=description, allow_abbrev=False)

    compile_parser = command("compile", "compile a model into an artifact")
    _add_compile_options(compile_parser)
    _add_destinations(compile_parser)
    _add_run_options(command("run", "run an artifact once, and show the result"))
    _add_generate_options(command("generate", "continue a text with a language model"))
    train_parser = command("train", "train with an artifact that was compiled with an optimizer")
    _add_load_options(train_parser)
    add_train_options(train_parser, _positive)
    bench_parser = command("bench", "time an artifact, on made-up inputs unless given any")
    _add_bench_options(bench_parser)
    inspect_parser = command("inspect", "describe an artifact or a stage's IR")
    _add_inspect_options(inspect_parser)
    convert_parser = add_checkpoint_actions(
        command("checkpoint", "work on a model's checkpoint"), _positive
    )
    add_backend_actions(command("backend", "list, start or test a chip's backend"), _positive)
    verify_parser = command("verify", "find where a compiled model departs from PyTorch")
    _add_verify_options(verify_parser)
    command("opt", "run passes on a stage's IR")

    options = parser.parse_args(argv)
    if options.command is None:
        parser.error(f"choose a command: {', '.join(commands.choices)}")
    if options.command == "compile":
        _check_compile_options(compile_parser, options)
    if options.command == "verify":
        _check_precision_options(verify_parser, options)
    if options.command in ("compile", "verify"):
        check_optimizer_options(commands.choices[options.command], options)
    if options.command == "train":
        check_train_options(train_parser, options)
    if options.command == "checkpoint":
        check_convert_options(convert_parser, options)
    if options.command == "bench":
        _check_bench_options(bench_parser, options)
    if options.command == "inspect":
        _check_inspect_options(inspect_parser, options)
    return options


def _check_compile_options(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if not (options.output or options.emit):
        parser.error("give -o FILE for the artifact, or --emit STAGE to print the IR")
    stages = _STAGES.get(options.target.partition(":")[0])
    if options.emit and stages and options.emit not in (*SHARED_STAGES, *CPU_STAGES, *GPU_STAGES):
        parser.error(f"--emit: invalid choice {options.emit!r}; choose from {', '.join(stages)}")
    if options.emit and options.calibrate:
        parser.error("--calibrate reports on an artifact, so it does not go with --emit")
    if options.emit and options.save_plan:
        parser.error("--save-plan saves an artifact's plan, so it does not go with --emit")
    _check_precision_options(parser, options)


def _check_precision_options(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    for name in ("override", "wide", "attention"):
        if getattr(options, name) and not options.precision:
            parser.error(f"--{name} changes a precision, so it needs --precision")


def _check_bench_options(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    of_the_model = ("inputs", "text", "image", "weights", "device", "runs", "profile", "trace")
    for name in of_the_model if options.gemms else ("rows", "precision"):
        if getattr(options, name):
            parser.error(f"--{name} {'does not go with' if options.gemms else 'needs'} --gemms")


def _check_inspect_options(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if options.profile and not options.html:
        parser.error("--profile needs --html; oarlock bench --profile prints one")
    if options.layer is not None and (options.json or options.html):
        parser.error(f"--layer does not go with --{'json' if options.json else 'html'}")
    if options.target is not None and options.file.suffix != ".mlir":
        parser.error("--target is for a .mlir file; an artifact has its own")


def _add_compile_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a Hub id, a model folder, a .pt2 file or a .mlir file"
    )
    parser.add_argument(
        "--target",
        default="cpu",
        help="cpu (this machine, the default), cpu:x86-64-v3, cpu:x86-64-v4 or cpu:aarch64; "
        "cuda:sm_80, cuda:sm_90, cuda:sm_100 or cuda:sm_120; or simt, simt:sm_80, simt:sm_120 or "
        "simt:warp64, which run the CUDA source on this machine; or a vendor's backend",
    )
    parser.add_argument(
        "--kernels",
        type=Path,
        metavar="FILE.py",
        help="run this file, and use the custom kernels in its list KERNELS",
    )
    parser.add_argument(
        "--detect-corruption",
        metavar="N",
        type=_positive,
        nargs="?",
        const=True,
        default=False,
        help="test one matmul in N (default: 16) in each call, and on a mesh the collectives and "
        "the replicas' weights, for hardware that miscomputes",
    )
    parser.add_argument(
        "--strict",
        action="store_true",
        help="refuse if the target does not take every op, instead of running those on the CPU",
    )
    parser.add_argument(
        "--precision",
        metavar="P",
        help="f32, tf32, bf16 or f16; or a recipe: fp8, fp8-tensor, fp8-delayed, mxfp8, nvfp4, "
        "int8, fp8-weights, int8-weights or nvfp4-weights "
        "(default: f32 for a Hub model, else its own)",
    )
    parser.add_argument(
        "--override",
        metavar="PATTERN=RECIPE",
        type=_override,
        action="append",
        default=[],
        help="another recipe, or wide, for the layers that match; repeat it, and the last wins",
    )
    parser.add_argument(
        "--wide", metavar="P", help="f32 (the default), tf32, bf16 or f16, for all not quantized"
    )
    parser.add_argument("--attention", metavar="P", help="fp8, to quantize inside attention too")
    parser.add_argument(
        "--calibrate",
        metavar="DATA",
        type=Path,
        help="report the error against f32 on a text file, or on a .npz file of inputs",
    )
    parser.add_argument(
        "--max-error",
        metavar="E",
        type=float,
        help="keep the most sensitive layers wide until that error, a relative RMS, is at most E",
    )
    parser.add_argument(
        "--mesh", metavar="AXES", type=_mesh, help="named axes of devices, such as dp=2,tp=2"
    )
    parser.add_argument(
        "--sharding",
        metavar="S",
        help="auto, a plan.json, or a strategy for each axis, such as data,tensor+vocabulary",
    )
    parser.add_argument(
        "--schedule",
        metavar="S",
        help="for the pipeline on the axis pp: gpipe, 1f1b (default), interleaved or zero-bubble",
    )
    parser.add_argument(
        "--micro-batches",
        metavar="N",
        type=_positive,
        help="the parts that the pipeline cuts the batch into (default: at most 2 for each stage)",
    )
    parser.add_argument(
        "--chunks",
        metavar="N",
        type=_positive,
        help="the stages on each rank, for the schedule interleaved (default: 2)",
    )
    parser.add_argument(
        "--stage-starts",
        metavar="MODULES",
        type=lambda text: [name.strip() for name in text.split(",")],
        help="where each stage but the first starts, such as model.layers.8 (default: balanced)",
    )
    parser.add_argument(
        "--memory-limit",
        metavar="BYTES",
        help="the most that each device holds, such as 16GiB; a training step recomputes and "
        "offloads to fit",
    )
    parser.add_argument(
        "--plan-sizes",
        metavar="SIZES",
        type=_sizes,
        help="predict time and memory at these, such as batch=8,sequence=512 (default: examples)",
    )
    parser.add_argument(
        "--max-length",
        metavar="N",
        type=_positive,
        help="the most tokens that generate holds, the prompt's included (default: the model's)",
    )
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument(
        "--weights", metavar="PATH", help="a safetensors file or folder to use for the model's own"
    )
    weights.add_argument(
        "--no-weights",
        dest="weights",
        action="store_const",
        const=False,
        help="leave the weights out, to be given at load; a Hub model then needs only its config",
    )
    parser.add_argument(
        "--dump-dir", metavar="DIR", type=Path, help="keep each stage's text, and the weights, here"
    )
    parser.add_argument(
        "--no-inspection",
        dest="inspection",
        action="store_false",
        help="leave out the IR that inspect shows, which holds paths and lines of the model's code",
    )
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run Python code that comes with the model"
    )
    parser.add_argument(
        "--allow-pickle", action="store_true", help="read pickled weights, which can run code"
    )
    add_optimizer_options(parser, _positive)


def _add_destinations(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help="the file to write")
    parser.add_argument(
        "--emit",
        metavar="STAGE",
        help=f"stop after a stage, and print its text: {', '.join(SHARED_STAGES)}; then for cpu "
        f"{', '.join(CPU_STAGES)}; for cuda and simt {', '.join(GPU_STAGES)}",
    )
    parser.add_argument(
        "--save-plan",
        metavar="FILE",
        type=Path,
        help="where to write the plan that auto chooses (default: NAME.plan.json, beside NAME.oar)",
    )


def _add_verify_options(parser: argparse.ArgumentParser) -> None:
    _add_compile_options(parser)
    _add_input_options(parser)
    parser.add_argument(
        "--sizes", type=_sizes, help="of the inputs that are made up, such as batch=1,sequence=300"
    )
    parser.add_argument(
        "--tolerance",
        metavar="E",
        type=float,
        help="allow at least this relative error in the outputs (default: by the model's dtypes)",
    )
    parser.add_argument(
        "--reproducer",
        metavar="DIR",
        type=Path,
        help="the new folder for a reproducer, if anything diverges (default: ./reproducer)",
    )


def _add_load_options(parser: argparse.ArgumentParser) -> None:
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
        "--threads", metavar="N", type=_positive, help="how many to use (default: one a core)"
    )
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=_positive,
        help="the longest that a rank of a sharded artifact waits for the others (default: 60)",
    )


def _add_call_options(parser: argparse.ArgumentParser) -> None:
    _add_load_options(parser)
    _add_input_options(parser)


def _add_input_options(parser: argparse.ArgumentParser) -> None:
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


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    _add_call_options(parser)
    parser.add_argument("--outputs", metavar="FILE.npz", type=Path, help="save every output here")


def _add_generate_options(parser: argparse.ArgumentParser) -> None:
    _add_load_options(parser)
    parser.add_argument(
        "--prompt",
        metavar="TEXT",
        type=_text,
        required=True,
        help="the text to continue, or a chat's message",
    )
    parser.add_argument(
        "--max-new-tokens", metavar="N", type=_positive, help="default: 128, or as many as fit"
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


def _add_bench_options(parser: argparse.ArgumentParser) -> None:
    _add_call_options(parser)
    parser.add_argument(
        "--runs", metavar="N", type=_positive, help="calls to time (default: 2 seconds' worth)"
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
        type=_positive,
        action="append",
        help="with --gemms, the rows to time; repeat it (default: the example's, 1 for decoding)",
    )
    parser.add_argument(
        "--precision",
        metavar="P",
        action="append",
        help="with --gemms, a precision to time beside f32; repeat it (default: all)",
    )


def _add_inspect_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", type=Path, help="an artifact or a .mlir file")
    view = parser.add_mutually_exclusive_group()
    view.add_argument("--json", action="store_true", help="print the whole summary, as JSON")
    view.add_argument("--stage", help="print a stage's IR or code, such as graph or assembly")
    view.add_argument("--diff", metavar="PASS", help="show what a pass changed")
    view.add_argument(
        "--remarks", action="store_true", help="say why the passes decided as they did"
    )
    view.add_argument("--html", metavar="FILE", type=Path, help="write a page that shows it all")
    parser.add_argument(
        "--layer",
        metavar="NAME",
        help="follow a module down to its kernels' code, or narrow --stage, --diff or --remarks",
    )
    parser.add_argument(
        "--profile", metavar="FILE", type=Path, help="with --html, a trace from bench --trace"
    )
    parser.add_argument(
        "--target", help="what to lower a .mlir file for (default: its own, or cpu)"
    )


def _text(text: str) -> str:
    """`$(cat FILE)` keeps a byte order mark and carriage returns, which would become tokens."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\r")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _mesh(text: str) -> dict[str, int]:
    return _named_counts(text, "axis", "dp=2,tp=2")


def _sizes(text: str) -> dict[str, int]:
    return _named_counts(text, "dimension", "batch=8,sequence=512")


def _named_counts(text: str, noun: str, example: str) -> dict[str, int]:
    counts: dict[str, int] = {}
    for entry in text.split(","):
        name, sign, size = (part.strip() for part in entry.partition("="))
        if not sign or name in counts:
            problem = f"has the {noun} {name} twice" if sign else f"is not like {example}"
            raise argparse.ArgumentTypeError(f"{text!r} {problem}")
        counts[name] = _positive(size)
    return counts


def _override(text: str) -> tuple[str, str]:
    pattern, _, recipe = text.rpartition("=")
    if not (pattern and recipe):
        raise argparse.ArgumentTypeError(f"{text!r} is not PATTERN=RECIPE, such as 'lm_head=wide'")
    return pattern, recipe


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"oarlock {version('oarlock')}")
        parser.exit()
