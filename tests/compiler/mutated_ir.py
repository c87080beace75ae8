"""Dumps of every stage of a small program, and seeded damage to their text."""

import random
import re

import numpy as np
from compiled import finish

from oarlock_compiler.driver import pipeline
from oarlock_dialects import dtypes, ops
from oarlock_dialects.locations import Source
from oarlock_dialects.program import ProgramBuilder

_NUMBERS = ("0", "-1", "3", "65537", "4294967296", "9223372036854775807", "1" + "0" * 30, "1.5")
_VALUES = ('"x"', '"\\FF"', '"{}"', "7", "2.5", "unit", "[]", "[1]", "[{}]", "{}", "{a = 1}")
_VALUES += ("array<i64: -1>", "#oar.sizes<>", "#oar.sizes<q>", "@forward", "f32")
_TYPES = ("f32", "f64", "f80", "i1", "i7", "i64", "index", "complex<f32>")
_STAGES = ("import", "graph", "kernels", "plan", "vector", "llvm", "gpu", "assembly", "other")
_VALUE = r'(?:"[^"]*"|#oar\.\w+<[^>]*>|array<[^>]*>|\[[^][]*\]|\{[^{}]*\}|-?\d+(?: : \w+)?)'
# Each is a pattern, and what may stand in its place.
_CHANGES = (
    (r"(?<![\w%#.^])\d+", _NUMBERS),
    (rf"(?<== ){_VALUE}(?=[,}}])", _VALUES),
    (rf"(?<== ){_VALUE}(?=[,}}])", _VALUES),
    (rf"(?<=[{{ ])[\w.]+ = {_VALUE}(?:, )?", ("",)),
    (r"(?<=[{ ])[\w.]+(?= = )", ("other",)),
    (r'(?<=oar.stage = ")\w+', _STAGES),
    (r"(?m)^ .*\n", ("",)),
    (r"(?<![a-wyz])[fi](?:32|64)\b", _TYPES),
    (r"%\d+", ("%0", "%1", "%arg0", "%arg1")),
    (r"\bn\b", ("q", "-n", "n*n", "floordiv(1, n)")),
    (r"@\w+", ("@forward", "@prepare", "@step", "@bind", "@other")),
    (r"\S", ("", "(", "}", '"', "\udcff", "\0", "é")),
)


def small_program():
    with ProgramBuilder() as builder, Source("layer", "aten.op", "model.py", 7).location():
        rows = builder.dimension("n", 1, 9, 2)
        x, ids = builder.input("x", [rows, 4], dtypes.F32), builder.input("ids", [3], dtypes.I64)
        weight = builder.weight("w", np.arange(16, dtype=np.float32).reshape(4, 4))
        product = ops.elementwise("abs", ops.matmul(x, ops.transpose(weight, [1, 0])))
        return finish(builder, [ops.gather(ops.reduce("max", product, [0]), [ids])])


def dump_stages(folder, target):
    """The files, beside their weights."""
    pipeline.emit(small_program(), target, pipeline.stages_of(target)[-2], dump_dir=folder)
    return sorted(folder.glob("*.mlir"))


def mutate(text, seed):
    """The bytes of a file with one change, made in one place or wherever the same text stands."""
    generator, places = random.Random(seed), []
    while not places:
        pattern, choices = generator.choice(_CHANGES)
        places = list(re.finditer(pattern, text))
    place, new = generator.choice(places), generator.choice(choices)
    if generator.random() < 0.3:
        text = re.sub(pattern, lambda other: new if other[0] == place[0] else other[0], text)
    else:
        text = text[: place.start()] + new + text[place.end() :]
    return text.encode(errors="surrogateescape")
