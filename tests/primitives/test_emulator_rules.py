"""Each mistake in faulty_kernels.cu is reported, or spoils the result, whatever the seed."""

import dataclasses
import functools
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from emulated import DEVICE, Violation, library_of, primitive_kernels
from primitive_checks import Check, Launch, TensorMap, mma, random_bits, sums_by_thread

SOURCE = Path(__file__).with_name("faulty_kernels.cu").read_text()
FAULTS = re.findall(r"(\w+),", re.search(r"enum Fault \{(.*?)\}", SOURCE, re.DOTALL)[1])
SEEDS = range(8)
MAP = TensorMap(0, 2, 128, box=(64, 64, 1, 1), extents=(384, 64, 1, 1), strides=(768, 0, 0))


@functools.cache
def kernels(plain=()):
    return library_of((DEVICE / "tiles.cuh").read_text() + SOURCE, plain=plain)


def exchange(fault="no_fault"):
    values = np.arange(256, dtype=np.float32).reshape(2, 128)
    buffers = [values, np.zeros_like(values)]
    launch = Launch("exchange", 128, buffers, (FAULTS.index(fault),), shared_bytes=1024)
    return Check(launch, {1: values[:, ::-1]})


def stage(fault="no_fault"):
    values = random_bits(512)
    buffers = [values, np.zeros_like(values)]
    launch = Launch("stage", 64, buffers, (FAULTS.index(fault),), shared_bytes=2048)
    return Check(launch, {1: values})


def multiply(fault="no_fault", tensor_map=MAP):
    values = random_bits((64, 384)) % 16
    sums = np.repeat(values.sum(axis=1, keepdims=True), 64, axis=1).astype(np.float32)
    buffers = [values.astype(ml_dtypes.bfloat16), np.zeros((128, 32), np.float32)]
    launch = Launch("multiply", 256, buffers, (FAULTS.index(fault),), (tensor_map,), 26 * 1024)
    return Check(launch, {1: sums_by_thread(sums)})


REPORTED = {
    exchange: {
        "exit_before_barrier": r"a block barrier needs thread 96, which has exited",
        "exit_before_shuffle": r"a shuffle needs thread 70, which has exited",
        "divergent_warp": r"it comes to .* while others of its warp wait at",
        "crossed_barriers": r"deadlock: only 1 of 32 threads come to a warp barrier",
        "wide_shuffle": r"a shuffle by 32 reaches outside a warp of 32 lanes",
        "load_past_buffer": r"a load of 4 bytes is outside .* at byte 1024 of a region of 1024",
        "store_before_buffer": r"a store of 4 bytes is outside the launch's memory",
        "null_load": r"a load of 4 bytes is outside the launch's memory: at 0x0",
        "swap_past_buffer": r"a store of 8 bytes is outside .* at byte 8 of a region of 8",
        "load_past_shared": r"a load of 4 bytes is outside shared memory: at byte 1024 of 1024",
        "store_before_shared": r"a store of 4 bytes is outside shared memory: at byte -4 of",
        "misaligned_global_vector": r"a load of 16 bytes is misaligned: its address is 8 past",
        "misaligned_shared_vector": r"a load of 16 bytes is misaligned: its address is 8 past",
    },
    stage: {
        "no_copy_wait": r"ldmatrix reads shared byte \d+, to which a copy is still in flight",
        "short_copy_wait": r"ldmatrix reads shared byte (1\d\d\d|20\d\d), .* still in flight",
        "no_copy_commit": r"ldmatrix reads .* still in flight",
        "exit_with_copy": r"it exits with a cp.async pending",
        "misaligned_copy_source": r"a cp.async of 16 bytes is misaligned",
        "misaligned_copy_destination": r"a cp.async of 16 bytes is misaligned",
        "copy_past_buffer": r"a cp.async of 16 bytes is outside the launch's memory",
        "copy_to_global": r"a cp.async of 16 bytes is outside shared memory",
        "store_over_copy": r"a store overwrites .*, to which a copy is still in flight",
        "misaligned_ldmatrix": r"an ldmatrix row of 16 bytes is misaligned",
        "exit_before_ldmatrix": r"ldmatrix needs thread 9, which has exited",
    },
    multiply: {
        "no_initialization": r"the mbarrier at shared byte \d+ is not initialized",
        "overwritten_mbarrier": r"the mbarrier at .* was overwritten",
        "no_fence_after_initialization": r"a proxy fence is missing: TMA, after mbarrier_init,",
        "no_fence_after_stores": r"a proxy fence is missing: wgmma uses",
        "no_fence_before_tma": r"a proxy fence is missing: a TMA copy uses .* thread 0 wrote",
        "too_few_bytes_expected": r"deadlock: .* lacks 0 of 1 arrivals and -16 bytes",
        "too_many_bytes_expected": r"deadlock: .* lacks 0 of 1 arrivals and 16 bytes",
        "extra_arrival": r"the mbarrier .* gets more than its 1 arrivals in one phase",
        "wrong_parity": r"deadlock: it waits on the mbarrier",
        "no_full_wait": r"wgmma reads shared byte \d+, to which a copy is still in flight",
        "no_empty_wait": r"the mbarrier .* gets more than its 1 arrivals in one phase",
        "early_release": r"a TMA copy overwrites shared byte \d+, which a pending wgmma reads",
        "store_over_wgmma": r"a store overwrites shared byte \d+, which a pending wgmma reads",
        "unaligned_tiles": r"a TMA copy of 8192 bytes is misaligned: .* multiple of 128",
        "misaligned_corner": r"a TMA copy is misaligned: it starts at element 1 of a row",
        "exit_with_tma": r"the block exits with this thread's TMA copy pending",
        "no_wgmma_fence": r"a wgmma fence is missing",
        "no_second_wgmma_fence": r"a wgmma fence is missing",
        "no_wgmma_commit": r"a TMA copy overwrites .* which a pending wgmma reads",
        "no_wgmma_wait": r"it exits with a wgmma pending",
        "sums_written_early": r"it wrote to the sums of a pending wgmma",
        "idle_warp": r"wgmma and setmaxnreg need a whole warpgroup, but warps 4 and 7 did not",
        "lanes_disagree": r"its wgmma differs from that of the first lane",
        "descriptor_past_shared": r"a wgmma operand is outside shared memory",
        "descriptor_base_offset": r"a wgmma descriptor sets reserved bits, or a base offset",
        "greedy_claim": r"deadlock: setmaxnreg claims more registers than",
        "claim_lowers": r"setmaxnreg cannot raise a thread's registers from 128 to 120",
        "odd_register_count": r"setmaxnreg takes a multiple of 8 from 24 to 256, not 204",
    },
}
# These break no rule that the emulator can see. The schedule and the poison expose them.
SPOILED = {
    exchange: [
        "no_block_barrier",
        "no_second_block_barrier",
        "no_warp_barrier",
        "unwritten_shared_memory",
    ],
    stage: ["no_barrier_after_copies"],
    multiply: ["sums_read_early"],
}


def cases(table):
    return [pytest.param(kernel, fault, id=fault) for kernel in table for fault in table[kernel]]


def test_every_fault_is_tried():
    tried = [case.id for case in cases(REPORTED) + cases(SPOILED)]
    assert sorted(["no_fault", *tried]) == sorted(FAULTS)


@pytest.mark.parametrize(("kernel", "fault"), cases(REPORTED))
def test_a_broken_rule_is_reported(kernel, fault):
    message = rf"^kernel {kernel.__name__}, block 0, thread \d+: {REPORTED[kernel][fault]}"
    for seed in SEEDS:
        with pytest.raises(Violation, match=message):
            kernels().run(kernel(fault).launch, seed)
        # The correct kernel passes, with the state that the broken one abandoned.
        kernels().check(kernel(), seed)


@pytest.mark.parametrize(("kernel", "fault"), cases(SPOILED))
def test_a_race_spoils_the_result(kernel, fault):
    check = kernel(fault)
    for seed in SEEDS:
        assert not np.array_equal(kernels().run(check.launch, seed)[1], check.expected[1])


def test_fresh_shared_memory_is_poison_even_after_another_launch():
    kernels().check(exchange())
    out = kernels().run(exchange("unwritten_shared_memory").launch)[1]
    assert (out.view(np.uint32)[:, 127 - 5] == 0xFFFFFFFF).all()


def test_the_message_names_the_block_and_the_thread():
    launch = dataclasses.replace(exchange("load_past_buffer").launch, blocks=9)
    with pytest.raises(Violation, match=r"^kernel exchange, block 7, thread 127: "):
        kernels().run_blocks(launch, kernels().run(exchange().launch), 7, 9)


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"element_bytes": 3}, "elements have 1, 2, 4 or 8 bytes"),
        ({"swizzle_bytes": 256}, "a swizzle spans 32, 64 or 128 bytes"),
        ({"offset": 8}, "the address is a multiple of 16"),
        ({"extents": (384, 64, 0, 1)}, "each extent is from 1"),
        ({"extents": (2**32 + 1, 64, 1, 1)}, "each extent is from 1"),
        ({"strides": (776, 0, 0)}, "each stride is a multiple of 16"),
        ({"strides": (768, 0, 2**40)}, "each stride is a multiple of 16 below"),
        ({"box": (64, 257, 1, 1)}, "each side of the box is from 1 to 256"),
        ({"box": (64, 64, 1, 0)}, "each side of the box is from 1 to 256"),
        ({"box": (60, 64, 1, 1)}, "a row of the box is a multiple of 16 bytes"),
        ({"box": (128, 32, 1, 1)}, "a row of the box fits in the span of the swizzle"),
        ({"box": (32, 128, 1, 1)}, "no layout for a box whose rows are shorter than its swizzle"),
        ({"box": (64, 256, 1, 1)}, "a TMA copy of 32768 bytes is outside shared memory"),
        ({"strides": (784, 0, 0)}, "a TMA read of 128 bytes is outside the launch's memory"),
    ],
)
def test_a_bad_tensor_map_is_reported(change, rule):
    with pytest.raises(Violation, match=rule):
        kernels().run(multiply(tensor_map=dataclasses.replace(MAP, **change)).launch)


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"threads": 0}, "a block has from 1 to 1024 threads"),
        ({"threads": 160}, "more threads than its launch bounds allow"),
        ({"shared_bytes": 227 * 1024 + 1}, "at most 227 KB of shared memory"),
        ({"blocks": 2**31}, "a grid has from 1 to"),
        ({"threads": 120}, "a warp barrier needs thread 120, which the block does not have"),
    ],
)
def test_a_bad_launch_is_reported(change, rule):
    with pytest.raises(Violation, match=rule):
        kernels().run(dataclasses.replace(exchange().launch, **change))


def test_wgmma_needs_a_whole_warpgroup():
    kernels().run(Launch("fence_only", 128, []))
    with pytest.raises(Violation, match="needs a whole warpgroup of 128 threads"):
        kernels().run(Launch("fence_only", 96, []))


def test_factors_in_registers_must_last_until_the_wait():
    kernels().run(Launch("reuse_factors", 128, [], (0,), shared_bytes=9216))
    with pytest.raises(Violation, match="it wrote to the factors of a pending wgmma"):
        kernels().run(Launch("reuse_factors", 128, [], (1,), shared_bytes=9216))


def test_tensor_cores_need_narrow_warps():
    with pytest.raises(Violation, match=r"mma\.sync needs warps of 32 lanes"):
        primitive_kernels(64).run(mma("bf16").launch)


def test_a_plain_kernel_may_not_wait():
    with pytest.raises(Violation, match="was built as a kernel that never does"):
        kernels(("exchange", "note_order")).run(exchange().launch)


@pytest.mark.parametrize("plain", [(), ("exchange", "note_order")], ids=["fibers", "plain"])
def test_the_order_of_threads_turns_with_the_seed_and_the_block(plain):
    buffers = [np.zeros((8, 128), np.uint32), np.zeros(1, np.uint64)]
    launch = Launch("note_order", 128, buffers, blocks=8)
    first, second = (kernels(plain).run(launch, seed)[0] for seed in (0, 1))
    assert (np.sort(first) == np.arange(128)).all()
    assert sorted(first[:, 0]) == [0, 31, 32, 63, 64, 95, 96, 127]
    np.testing.assert_array_equal(first[1], first[0, ::-1])
    np.testing.assert_array_equal(second[:-1], first[1:])
