"""A checkpoint is read by boxes, whatever boxes it was written in."""

import itertools
import os

import ml_dtypes
import numpy as np
import pytest

from oarlock_runtime import Error, _checkpoint
from oarlock_runtime._checkpoint import Box, Checkpoint, DamageError
from oarlock_runtime._checkpoint_series import add_checkpoint
from oarlock_runtime._safetensors import Entry

GENERATOR = np.random.default_rng(0)
TENSORS = {
    "cube": GENERATOR.normal(size=(7, 10, 9)).astype(np.float32),
    "narrow": GENERATOR.normal(size=(13, 11)).astype(ml_dtypes.bfloat16),
    "mask": GENERATOR.random(50) < 0.5,
    "#step": np.array(3),
    "empty": np.zeros((0, 4), np.float32),
}
ENTRIES = [Entry(name, data.dtype, data.shape) for name, data in TENSORS.items()]


def part(name, box):
    return TENSORS[name][box.within(Box.whole(TENSORS[name].shape))]


def grid(shape, counts):
    """Uneven boxes, `counts` along the first axes."""
    counts = [*counts, *[1] * len(shape)]
    edges = [
        np.linspace(0, s, c + 1).astype(int).tolist() for s, c in zip(shape, counts, strict=False)
    ]
    for sides in itertools.product(*map(itertools.pairwise, edges)):
        yield Box(tuple(begin for begin, _ in sides), tuple(end - begin for begin, end in sides))


def write(folder, counts, entries=ENTRIES):
    shards = [[] for _ in range(np.prod(counts))]
    for entry in entries:
        for shard, box in zip(shards, grid(entry.shape, counts), strict=False):
            shard.append((entry, box))
    return add_checkpoint(folder, entries, shards, part, 3)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(_checkpoint, "_BLOCK_BYTES", 64)


@pytest.mark.parametrize("written", [(1,), (2, 2), (3, 1, 2)])
def test_any_boxes_are_read_from_any_others(tmp_path, written):
    with Checkpoint(write(tmp_path, written)) as checkpoint:
        checkpoint.verify()
        for counts, (name, data) in itertools.product(
            [(1,), (3,), (1, 3), (8, 2, 4)], TENSORS.items()
        ):
            for box in grid(data.shape, counts):
                np.testing.assert_array_equal(
                    checkpoint.read(name, box), part(name, box), strict=True
                )
        with pytest.raises(Error, match=r"mask has the shape \[50\], so it has no Box"):
            checkpoint.read("mask", Box((45,), (6,)))


def test_a_reader_touches_only_the_blocks_of_its_box(tmp_path):
    folder = write(tmp_path, (2,), ENTRIES[:1])
    (folder / "shard-00001.safetensors").unlink()
    with open(folder / "shard-00000.safetensors", "r+b") as shard:
        shard.seek(-4, os.SEEK_END)
        shard.write(b"oops")
    with Checkpoint(folder) as checkpoint:
        box = Box((0, 2, 0), (2, 5, 9))
        np.testing.assert_array_equal(checkpoint.read("cube", box), part("cube", box))
        with pytest.raises(
            DamageError, match=r"cube in shard-00000\S* does not match its checksum"
        ):
            checkpoint.read("cube", Box((2, 9, 0), (1, 1, 9)))
        with pytest.raises(DamageError, match="cannot read shard-00001"):
            checkpoint.read("cube", Box((5, 0, 0), (1, 1, 1)))


@pytest.mark.parametrize("boxes", [[(0, 30)], [(0, 30), (20, 20)], [(0, 50), (0, 50)]])
def test_pieces_must_make_up_their_tensor(tmp_path, boxes):
    shards = [[(ENTRIES[2], Box((begin,), (size,)))] for begin, size in boxes]
    with pytest.raises(DamageError, match="pieces of mask do not make up the tensor"):
        Checkpoint(add_checkpoint(tmp_path, ENTRIES[2:3], shards, part, 0))
