"""The options of `oarlock compile` and `oarlock verify`."""

from __future__ import annotations

import argparse
from pathlib import Path

from oarlock.cli.argument_parsing import Commands, positive
from oarlock.cli.run_arguments import add_input_options
from oarlock.cli.training_arguments import add_optimizer_options, check_optimizer_options

# The pipeline's stages, repeated here so that --help does not wait for MLIR.
SHARED_STAGES = ("import", "graph", "kernels", "plan")
CPU_STAGES = ("vector", "llvm", "assembly")
GPU_STAGES = ("gpu", "source")
_STAGES = {
    "cpu": (*SHARED_STAGES, *CPU_STAGES),
    **dict.fromkeys(("cuda", "simt"), (*SHARED_STAGES, *GPU_STAGES)),
}


def add_compile(commands: Commands) -> None:
    parser = commands.add("compile", "compile a model into an artifact", _check_destinations)
    _add_compile_options(parser)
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


def add_verify(commands: Commands) -> None:
    summary = "find where a compiled model departs from PyTorch"
    parser = commands.add("verify", summary, _check_compile_options)
    _add_compile_options(parser)
    add_input_options(parser)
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
        type=positive,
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
        type=positive,
        help="the parts that the pipeline cuts the batch into (default: at most 2 for each stage)",
    )
    parser.add_argument(
        "--chunks",
        metavar="N",
        type=positive,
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
        type=positive,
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
    add_optimizer_options(parser)


def _check_destinations(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if not (options.output or options.emit):
        parser.error("give -o FILE for the artifact, or --emit STAGE to print the IR")
    stages = _STAGES.get(options.target.partition(":")[0])
    if options.emit and stages and options.emit not in (*SHARED_STAGES, *CPU_STAGES, *GPU_STAGES):
        parser.error(f"--emit: invalid choice {options.emit!r}; choose from {', '.join(stages)}")
    if options.emit and options.calibrate:
        parser.error("--calibrate reports on an artifact, so it does not go with --emit")
    if options.emit and options.save_plan:
        parser.error("--save-plan saves an artifact's plan, so it does not go with --emit")
    _check_compile_options(parser, options)


def _check_compile_options(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    for name in ("override", "wide", "attention"):
        if getattr(options, name) and not options.precision:
            parser.error(f"--{name} changes a precision, so it needs --precision")
    check_optimizer_options(parser, options)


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
        counts[name] = positive(size)
    return counts


def _override(text: str) -> tuple[str, str]:
    pattern, _, recipe = text.rpartition("=")
    if not (pattern and recipe):
        raise argparse.ArgumentTypeError(f"{text!r} is not PATTERN=RECIPE, such as 'lm_head=wide'")
    return pattern, recipe
