"""Prepares each engine to run a workload in f32.

Oarlock runs the artifact that `oarlock compile` makes, which takes any batch and length. The peers
get a graph exported for the one size that is measured, which is their best case.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from compiling import load
from numpy.typing import NDArray
from pytorch_model import Reference
from workloads import MODULES, Workload

import oarlock

# Runs the workload once, and returns its outputs.
Run = Callable[[], Sequence[NDArray[Any]]]

CACHE = Path(__file__).resolve().parent.parent / "build" / "bench"

# Before anything imports ONNX Runtime.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def prepare_oarlock(workload: Workload, reference: Reference, threads: int) -> Run:
    if workload.model in MODULES:
        return prepare_static_oarlock(workload, reference, threads)
    model, inputs = load(_compile_from_hub(workload.hub_id), threads), workload.inputs()
    return lambda: list(model(**inputs).values())


@functools.lru_cache(maxsize=1)
def _compile_from_hub(name: str) -> oarlock.Artifact:
    return oarlock.compile(name)


def prepare_static_oarlock(workload: Workload, reference: Reference, threads: int) -> Run:
    model = load(oarlock.compile(reference, reference.example), threads)
    inputs = workload.inputs().values()
    return lambda: model(*inputs)


def prepare_onnxruntime(workload: Workload, reference: Reference, threads: int) -> Run:
    def export(path: Path) -> None:
        torch.onnx.export(
            reference,
            reference.example,
            path,
            input_names=reference.input_names,
            # The first with fused attention, RMS norm and rotary embedding.
            opset_version=23,
            verbose=False,
        )

    path = cached_export(workload, "onnxscript", "model.onnx", export)
    return start_onnxruntime(path, workload, threads)


def start_onnxruntime(path: Path, workload: Workload, threads: int) -> Run:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    inputs = workload.inputs()
    return lambda: session.run(None, inputs)


def prepare_openvino(workload: Workload, reference: Reference, threads: int) -> Run:
    # Importing OpenVINO reports usage, unless this package seems to be absent.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    def export(path: Path) -> None:
        exported = torch.export.export(reference, reference.example)
        shapes = [list(tensor.shape) for tensor in reference.example]
        model = openvino.convert_model(exported, input=shapes)
        openvino.save_model(model, path, compress_to_fp16=False)

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        # Some processors default to bf16.
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
    }
    path = cached_export(workload, "openvino", "model.xml", export)
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    inputs = list(workload.inputs().values())
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()


def prepare_pytorch(workload: Workload, reference: Reference, threads: int) -> Run:
    torch.set_num_threads(threads)
    model, inputs = reference, reference.example
    if inputs[0].ndim == 4:
        # oneDNN's convolutions are fastest in this layout.
        model = copy.deepcopy(reference).to(memory_format=torch.channels_last)

    def run() -> list[NDArray[Any]]:
        with torch.inference_mode():
            return [output.numpy() for output in model(*inputs)]

    return run


def prepare_aotinductor(workload: Workload, reference: Reference, threads: int) -> Run:
    # Its code is generated for this many.
    torch.set_num_threads(threads)

    def export(path: Path) -> None:
        torch._inductor.aoti_compile_and_package(
            torch.export.export(reference, reference.example),
            package_path=str(path),
            inductor_configs={"freezing": True},
        )

    path = cached_export(workload, "torch", "model.pt2", export, f"f32-{threads}-{_processor()}")
    model = torch._inductor.aoti_load_package(str(path))
    return lambda: [output.numpy() for output in model(*reference.example)]


def prepare_iree(workload: Workload, reference: Reference, threads: int) -> Run:
    import iree.runtime

    def export(path: Path) -> None:
        source, script = path.with_suffix(".pt2"), Path(__file__).with_name("iree_compile.py")
        # Its importer finds only the buffers of the state dict.
        for module in reference.modules():
            module._non_persistent_buffers_set.clear()
        torch.export.save(torch.export.export(reference, reference.example), source)
        subprocess.run([sys.executable, "-W", "ignore", script, source, path], check=True)
        source.unlink()

    path = cached_export(workload, "iree-base-compiler", "model.vmfb", export, _processor())
    iree.runtime.flags.parse_flags(
        f"--task_topology_group_count={threads}", "--task_worker_stack_size=2097152"
    )
    model = iree.runtime.load_vm_flatbuffer_file(str(path), driver="local-task")
    inputs = workload.inputs().values()

    def run() -> list[NDArray[Any]]:
        outputs = model.main(*inputs)
        return [each.to_host() for each in (outputs if type(outputs) is tuple else [outputs])]

    return run


def _processor() -> str:
    """Names what was compiled for this one."""
    return str(torch.backends.cpu.get_cpu_capability()).lower()


@dataclass(frozen=True)
class Engine:
    title: str
    package: str
    prepare: Callable[[Workload, Reference, int], Run]


ENGINES = {
    "oarlock": Engine("Oarlock", "oarlock", prepare_oarlock),
    "oarlock-static": Engine("Oarlock, static", "oarlock", prepare_static_oarlock),
    "onnxruntime": Engine("ONNX Runtime", "onnxruntime", prepare_onnxruntime),
    "openvino": Engine("OpenVINO", "openvino", prepare_openvino),
    "torch": Engine("PyTorch", "torch", prepare_pytorch),
    "aotinductor": Engine("AOTInductor", "torch", prepare_aotinductor),
    "iree": Engine("IREE", "iree-base-compiler", prepare_iree),
}
DEFAULT_ENGINES = ("oarlock", "onnxruntime", "openvino", "torch")


def cached_export(
    workload: Workload, exporter: str, name: str, export: Callable[[Path], None], form: str = "f32"
) -> Path:
    tools = "-".join(f"{tool}{version(tool)}" for tool in (exporter, "torch", "transformers"))
    folder = CACHE / tools / f"{workload.model}-{workload.size}-{form}"
    if not folder.exists():
        with _appearing_whole(folder) as draft, torch.no_grad():
            export(draft / name)
    return folder / name


@contextlib.contextmanager
def _appearing_whole(folder: Path) -> Iterator[Path]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=folder.parent))
    try:
        yield draft
        # Another run may have made it meanwhile.
        if not folder.exists():
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
