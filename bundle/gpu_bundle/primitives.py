"""Runs the checks of primitive_checks.py, whose launches are steps of hand-made artifacts."""

from __future__ import annotations

from typing import Any

import numpy as np
import primitive_checks

from gpu_bundle.installation import Failure, Installation

# An artifact takes this many buffers of bytes, and writes to them. The length of one more input
# chooses the step that runs.
BUFFER_COUNT = 4
# These kernels do not stride over their blocks, and simt may launch no more than a few.
_MOST_BLOCKS = 16


def piece_count(launch: Any) -> int:
    """A launch of many blocks has a run of each buffer for each thread, and runs in pieces."""
    if launch.blocks <= _MOST_BLOCKS:
        return 1
    assert all(buffer.size % (launch.blocks * launch.threads) == 0 for buffer in launch.buffers)
    assert launch.blocks % _MOST_BLOCKS == 0
    return int(launch.blocks // _MOST_BLOCKS)


def case_names() -> dict[str, str]:
    """The name of each check in the results, and in primitive_checks."""
    return {f"primitive/{name.replace('-', '/', 1)}": name for name in primitive_checks.checks()}


def check_primitive(installation: Installation, case: str) -> dict[str, Any]:
    artifact, step = installation.manifest.primitives[case]
    check = primitive_checks.checks()[case_names()[case]]()
    buffers = [np.array(buffer, order="C") for buffer in check.launch.buffers]
    raw = [buffer.reshape(-1).view(np.uint8) for buffer in buffers]
    raw += [np.zeros(0, np.uint8) for _ in range(BUFFER_COUNT - len(raw))]
    model = installation.runtime().load(installation.artifact(artifact))
    for piece in zip(*(np.split(data, piece_count(check.launch)) for data in raw), strict=True):
        model(*piece, np.zeros(step, np.uint8))
    try:
        check.verify(buffers)
    except AssertionError as error:
        lines = [line for line in str(error).splitlines() if line]
        raise Failure("; ".join(lines[:2]) + "\n" + "\n".join(lines[2:])) from None
    return {}
