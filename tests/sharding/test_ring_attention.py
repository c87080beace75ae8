"""Attention whose keys go round a ring, under column-range masks."""

import numpy as np
import pytest
import torch
from mpi_jobs import shared_job

import oarlock
from oarlock import masks
from oarlock.importing.tracing import trace
from oarlock_compiler.driver import pipeline
from oarlock_compiler.passes.kernels.tile_attention import TileAttention
from oarlock_compiler.passes.sharding.request import ShardingRequest
from oarlock_dialects.interpreter import Interpreter
from oarlock_dialects.ops.attending import HIDDEN, TILE, operand_names
from oarlock_dialects.ranks import simulate

RANDOM = np.random.default_rng(0)
BY_SEQUENCE = {"[qkv]": (None, "cp", None, None)}


def attend(q, k, v, ranges):
    return oarlock.flashmask_attention(q, k, v, ranges, causal=True)


def factors(length):
    return [RANDOM.standard_normal((1, length, heads, 16), np.float32) for heads in (4, 2, 2)]


@pytest.mark.parametrize("ranks", [3, pytest.param(2, marks=pytest.mark.slow)])
def test_documents_match_pytorch_with_no_mask_sent_or_stored(ranks, tmp_path):
    length = 2000
    inputs = [*factors(length), masks.causal_document([700, 3, 1297]).startend_row_indices]
    artifact = oarlock.compile(attend, inputs, mesh={"cp": ranks}, sharding=BY_SEQUENCE)
    summary, share = artifact.summary(), 2 * -(-length // (2 * ranks))
    assert [(c["kind"], c["bytes"]) for c in summary["collectives"]] == [
        ("permute", 2 * share * inputs[1][0, 0].nbytes)
    ] * (ranks - 1)
    assert summary["arena_bytes"] < 4 * share * share * 4 / 2
    artifact.save(path := tmp_path / "model.oar")
    expected = attend(*map(torch.from_numpy, inputs))
    np.testing.assert_allclose(shared_job(ranks).run(path, *inputs), expected, atol=1e-5)


def test_causal_work_is_even(monkeypatch):
    ranks, tiles = 4, 16
    inputs = [*factors(tiles * TILE), masks.causal(tiles * TILE).startend_row_indices]
    program = trace(attend, tuple(inputs), {}, None)
    ShardingRequest.checked({"cp": ranks}, BY_SEQUENCE).record(program)
    pipeline.emit(program, "cpu", "graph")
    TileAttention().apply(program)
    live, evaluate = [0] * ranks, Interpreter.evaluate

    def counting(self, op, operands, dimensions):
        if op.name == "oar.flash":
            states = operands[operand_names(op).index("tiles")]
            live[dimensions["rank.cp"]] += np.count_nonzero(states[0, 0] != HIDDEN)
        return evaluate(self, op, operands, dimensions)

    monkeypatch.setattr(Interpreter, "evaluate", counting)
    simulate(program, *inputs)
    assert live == [tiles * (tiles + 1) // 2 // ranks] * ranks
