"""How the time and the memory of compiling grow with a model's layers. costs.py runs it."""

from __future__ import annotations

import resource
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

MODELS = {"llama": "LlamaForCausalLM", "bert": "BertModel"}
_LAYERS = (8, 80)
# Narrow, so that the weights do not hide the passes.
_CONFIG = {
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
VARIANTS: Mapping[str, dict[str, Any]] = {
    "f32": {},
    "fp8": {"precision": "fp8"},
    "tensor on tp=2": {"mesh": {"tp": 2}, "sharding": "tensor"},
}


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def print_growth(models: Sequence[str], folder: Path) -> None:
    print(f"\nCPU seconds and peak MB for {_LAYERS[0]} and {_LAYERS[1]} layers, and their ratio.\n")
    print("| model | what is measured | seconds | ratio | MB | ratio |")
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    for model in models:
        folders = {count: folder / f"{model}{count}" for count in _LAYERS}
        rows = {"all, in f32": [_apart(_compile_model, model, *each) for each in folders.items()]}
        for name, options in VARIANTS.items():
            rows[f"from IR, {name}"] = [_apart(_compile_ir, f, options) for f in folders.values()]
        for name, (few, many) in rows.items():
            cells = (f"{a:.1f}, {b:.1f} | {b / a:.1f}" for a, b in zip(few, many, strict=True))
            print(f"| {model} | {name} | {' | '.join(cells)} |", flush=True)


def _apart(function: Callable[..., Cost], *arguments: object) -> Cost:
    with ProcessPoolExecutor(max_workers=1) as process:
        return process.submit(function, *arguments).result()


def _so_far() -> Cost:
    return Cost(cpu_seconds(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)


def _since(start: Cost) -> Cost:
    return Cost(*(now - then for now, then in zip(_so_far(), start, strict=True)))


def _compile_model(model: str, layers: int, folder: Path) -> Cost:
    """All but Python's imports. It leaves the imported IR and its weights in the folder."""
    import transformers

    import oarlock.hub.importer  # noqa: F401
    from oarlock.api import compile_source
    from oarlock.importing.request import Examples, Trust
    from oarlock.importing.sources import import_model
    from oarlock_compiler.driver import pipeline

    kind = getattr(transformers, MODELS[model])
    start = _so_far()
    kind(kind.config_class(**_CONFIG, num_hidden_layers=layers)).save_pretrained(folder)
    start = Cost(cpu_seconds(), start.megabytes)
    source = import_model(folder, Examples(), Trust())
    imported = source.program.copy()
    compile_source(source, "cpu", None, inspection=True).save(folder / "model.oar")
    cost = _since(start)
    pipeline.emit(imported, "cpu", "import", dump_dir=folder)
    return cost


def _compile_ir(folder: Path, options: dict[str, Any]) -> Cost:
    import oarlock.api

    start = _so_far()
    oarlock.compile(folder / "0-import.mlir", **options).save(folder / "model.oar")
    return _since(start)
