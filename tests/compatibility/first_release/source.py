"""The program that made the files beside it. It must run on every later release, as it is."""

import subprocess
import sys
import tempfile

import numpy as np

import oarlock as ok


def wave(*shape, phase):
    return np.sin(phase + 1.7 * np.arange(np.prod(shape))).reshape(shape).astype(np.float32)


TABLE, HEAD, BIAS = wave(11, 8, phase=0), wave(8, 5, phase=1), wave(5, phase=2)
FROZEN, SLOPE, OFFSET = wave(4, 6, phase=3), wave(6, 3, phase=4), wave(3, phase=5)
RATE, SAVED_STEPS = 0.05, 3


def classify(ids, scale):
    hidden = ok.take(TABLE, ids, axis=0) * scale
    return {"hidden": hidden, "scores": hidden @ HEAD + BIAS}


def loss(x, y):
    return ok.square(ok.tanh(x @ FROZEN) @ SLOPE + OFFSET - y).mean()


def batch(number):
    return {"x": wave(8, 4, phase=0.3 * number), "y": wave(8, 3, phase=-number)}


def compile_model(target):
    examples = np.array([3, 0]), np.ones(8, np.float32)
    sizes = [{0: ok.Dim("batch", max=100)}, None]
    return ok.compile(classify, examples, dynamic_shapes=sizes, target=target)


def compile_step(target):
    optimizer = ok.optim.AdamW(RATE, frozen=["FROZEN"])
    return ok.compile(loss, kwargs=batch(0), target=target, optimizer=optimizer, inspection=False)


if __name__ == "__main__":
    step_artifact = compile_step("cpu:x86-64-v3")
    with tempfile.TemporaryDirectory() as folder:
        step_artifact.save(f"{folder}/step.oar")
        step = ok.load(f"{folder}/step.oar")
        for number in range(SAVED_STEPS):
            step(**batch(number))
        step.save_state(f"{folder}/run")
        # As two ranks would have saved it. This fails if the folder `run` exists.
        convert = ["checkpoint", "convert", f"{folder}/run", "run", "--shards", "2"]
        subprocess.run([sys.executable, "-m", "oarlock", *convert], check=True)
    step_artifact.save("step.oar")
    compile_model("cpu:x86-64-v3").save("model.oar")
