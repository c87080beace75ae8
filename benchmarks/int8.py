"""Times BERT with the int8 recipe against ONNX Runtime's dynamic INT8, interleaved in one run."""

from __future__ import annotations

import argparse
import functools
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from compiling import ImportedModel
from engines import Run, cached_export, start_onnxruntime
from latency import silence_libraries
from pytorch_model import Reference
from timing import interleaved_medians, print_row, processor_name
from workloads import Workload

import oarlock

# Whether ONNX Runtime's optimizer for transformers runs first, and the type of the weights. Which
# is fastest depends on the processor.
_PEER_SETTINGS = {
    "fused, signed weights": (True, "QInt8"),
    "fused, unsigned weights": (True, "QUInt8"),
    "signed weights": (False, "QInt8"),
}
_AXES = {0: "batch", 1: "sequence"}
# A broken model is further from f32 than this.
_LARGEST_ERROR = 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=("bert", "minilm"), default="bert")
    parser.add_argument("--precisions", nargs="+", default=["f32", "int8"], metavar="P")
    parser.add_argument("--batch", type=int, default=1, metavar="N")
    parser.add_argument("--sequence", type=int, default=128, metavar="N")
    parser.add_argument("--threads", type=int, default=2, metavar="N")
    parser.add_argument("--rounds", type=int, default=8, metavar="N", help="turns for each engine")
    options = parser.parse_args()
    silence_libraries()

    workload = Workload(options.model, options.batch, options.sequence)
    reference, imported = Reference(workload), ImportedModel(workload.hub_id)
    ours = {
        ("Oarlock", precision): _prepare_oarlock(imported, workload, precision, options.threads)
        for precision in options.precisions
    }
    # ONNX Runtime quantizes the output head too, which the recipe by itself leaves wide.
    every_layer = oarlock.Recipe("int8", {"cls.predictions.decoder": "int8"})
    if options.model == "bert":
        run = _prepare_oarlock(imported, workload, every_layer, options.threads)
        ours["Oarlock", "int8, the head too"] = run
    peers = {
        ("ONNX Runtime", title): _prepare_peer(workload, reference, options.threads, *settings)
        for title, settings in _PEER_SETTINGS.items()
    }
    with torch.no_grad():
        expected = reference(*reference.example)[0].numpy()
    errors = {
        key: np.linalg.norm(run()[0] - expected) / np.linalg.norm(expected)
        for key, run in (ours | peers).items()
    }
    for key, error in errors.items():
        if not error <= _LARGEST_ERROR:
            sys.exit(f"{', '.join(key)} is off by {error:.2g}")
    medians = interleaved_medians(ours | peers, options.rounds)
    best = min(medians[key] for key in peers)

    print(
        f"{workload.model} at {workload.size} on {options.threads} threads of {processor_name()}, "
        f"against the dynamic INT8 of ONNX Runtime {version('onnxruntime')}.\n"
    )
    print_row(["engine", "setting", "median ms", "over the best peer", "relative RMS error"])
    print_row(["---", "---", *["---:"] * 3])
    for key, seconds in medians.items():
        print_row([*key, f"{1000 * seconds:.1f}", f"{seconds / best:.2f}", f"{errors[key]:.2g}"])


def _prepare_oarlock(
    imported: ImportedModel, workload: Workload, precision: str | oarlock.Recipe, threads: int
) -> Run:
    model, _ = imported.load(precision, threads)
    inputs = workload.inputs()
    return lambda: list(model(**inputs).values())


def _prepare_peer(
    workload: Workload, reference: Reference, threads: int, fused: bool, weights: str
) -> Run:
    form = "fused" if fused else "plain"
    export = functools.partial(_export_wide, reference, fused)

    def quantize(path: Path) -> None:
        _quantize(cached_export(workload, "onnxruntime", "model.onnx", export, form), weights, path)

    path = cached_export(workload, "onnxruntime", "model.onnx", quantize, f"{form}-{weights}")
    return start_onnxruntime(path, workload, threads)


def _export_wide(reference: Reference, fused: bool, wide: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    # The optimizer finds attention only in this exporter's graphs, and only with dynamic sizes.
    reference.model.set_attn_implementation("eager")
    torch.onnx.export(
        reference,
        reference.example,
        wide,
        input_names=reference.input_names,
        opset_version=17,
        dynamo=False,
        dynamic_axes=dict.fromkeys(reference.input_names, _AXES) if fused else None,
    )
    if fused:
        config = reference.model.config
        optimized = optimize_model(
            str(wide), "bert", config.num_attention_heads, config.hidden_size, opt_level=0
        )
        if optimized.get_fused_operator_statistics()["Attention"] != config.num_hidden_layers:
            sys.exit("ONNX Runtime's optimizer left attention unfused, which is no fair peer")
        optimized.save_model_to_file(str(wide))


def _quantize(wide: Path, weights: str, path: Path) -> None:
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    quantize_dynamic(
        wide,
        path,
        weight_type=QuantType[weights],
        per_channel=True,
        # Without VNNI, its signed kernel overflows on weights of more than 7 bits.
        reduce_range=weights == "QInt8",
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )


if __name__ == "__main__":
    main()
