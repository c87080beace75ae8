"""Describes the keys of `inspect --json` and the states in a checkpoint, by compiling examples."""

import functools
import re
import warnings

import numpy as np

import oarlock as ok

# Their keys are the model's own names.
_TABLES = re.compile(
    r"ops|dimensions|(plan\.)?mesh|(plan|prediction|memory)\.sizes|calibration\.(outputs|overrides)"
    r"|plan\.(strategies|shardings|constraints|constraints\.\*)"
)
_SHAPE = (32, 32)
_GENERATOR = np.random.default_rng(0)
WEIGHTS = {
    name: _GENERATOR.normal(size=_SHAPE).astype(np.float32) for name in ("table", "up", "down")
}
X = _GENERATOR.normal(size=(512, 32)).astype(np.float32)


def describe_summary():
    for artifact in _examples():
        yield from _keys(artifact.summary(), "")


def describe_states():
    for artifact in _examples():
        for state in artifact._contents.plan.states:
            owner, mark, role = state.name.rpartition("#")
            shape = ", like the parameter" if state.shape == _SHAPE else list(state.shape)
            if mark:
                yield f"{'PARAMETER' if owner else ''}#{role}: {state.dtype}{shape}"


def _keys(value, path):
    if isinstance(value, list):
        for item in value:
            yield from _keys(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            inner = f"{path}.{'*' if _TABLES.fullmatch(path) else key}".lstrip(".")
            yield inner
            yield from _keys(item, inner)


def _layers(x, weights):
    return ok.tanh(x @ weights["up"]) @ weights["down"]


def _network(x):
    return _layers(x, WEIGHTS)


def _language_model(input_ids):
    hidden = _layers(ok.take(WEIGHTS["table"], input_ids, axis=0), WEIGHTS)
    # A product of two activations earns a remark.
    return {"logits": hidden @ hidden.mT}


def _loss(x):
    hidden = _layers(_layers(x, WEIGHTS), WEIGHTS)
    return ok.square(_layers(ok.dropout(hidden, 0.1), WEIGHTS)).mean()


@functools.cache
def _examples():
    """A feature with keys of its own needs an example here.

    Only a Hub model has a perplexity, whose keys tests/cli/test_recipe_options.py holds instead.
    """
    batch = [{0: ok.Dim("batch")}]
    ids = np.arange(16).reshape(2, 8)
    on_cpu = ok.Kernel(
        "oar.tanh",
        library="libc.so.6",
        function="void memcpy(float *y, const float *x, size_t bytes)",
        arguments=lambda x, y: [y, x, 4 * x.size],
    )
    adamw, sgd = ok.optim.AdamW(accumulation_steps=2), ok.optim.SGD(momentum=0.5)
    split = {"*.up": (None, "tp"), "*.down": (None, "tp")}
    cases = [
        (_language_model, ids, {"precision": "int8", "calibrate": {"input_ids": ids}}),
        (_network, X, {"dynamic_shapes": batch, "mesh": {"tp": 2}}),
        (_network, X, {"mesh": {"tp": 2}, "sharding": split}),
        (_network, X, {"mesh": {"pp": 2}}),
        (_network, X, {"target": "cuda:sm_80", "kernels": [on_cpu]}),
        (_loss, X, {"optimizer": adamw, "precision": "f16", "memory_limit": "1GiB"}),
        (_loss, X, {"optimizer": sgd, "precision": "fp8-delayed"}),
    ]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* on the CPU, not on cuda")
        return [ok.compile(model, (x,), inspection=False, **more) for model, x, more in cases]
