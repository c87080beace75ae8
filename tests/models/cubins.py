"""Reads what ptxas and the disassembler say of a build for a GPU."""

import importlib.metadata
import os
import re
import subprocess
from pathlib import Path

TOOLS = Path(
    importlib.metadata.distribution("nvidia-cuda-cuobjdump").locate_file("nvidia/cu13/bin")
)
# What the kernels of each tier must contain.
INSTRUCTIONS = {
    # Committing a group that is empty takes an HGMMA of 8 columns.
    "wgmma": (r"[HQI]GMMA.64x\d\d+x", "UTMALDG"),
    "mma": (r"\b[HIQO]MMA", "LDS"),
    "simt": ("FFMA",),
}


def tier_of(symbol):
    found = re.search(r"_(wgmma|mma|simt)_\d+x\d+$", symbol)
    return found and found[1]


def disassemble(cubin):
    """Each kernel's SASS, by symbol."""
    environment = {**os.environ, "PATH": f"{TOOLS}{os.pathsep}{os.environ['PATH']}"}
    command = [TOOLS / "cuobjdump", "--dump-sass", cubin]
    text = subprocess.run(
        command, env=environment, check=True, capture_output=True, text=True
    ).stdout
    pieces = re.split(r"Function : (\w+)", text)
    return dict(zip(pieces[1::2], pieces[2::2], strict=True))


def faults(log, kernels):
    """All that is wrong with a build, from ptxas's log and the kernels' SASS."""
    found = re.findall(r".*C75\d\d.*", log)
    pattern = (
        r"Function properties for (\w+)\n\D*(\d+) bytes stack frame, (\d+) bytes spill stores"
        r".*\n.*Used (\d+) registers"
    )
    usage = {symbol: tuple(map(int, numbers)) for symbol, *numbers in re.findall(pattern, log)}
    for symbol, sass in kernels.items():
        if tier := tier_of(symbol):
            found += [
                f"{symbol} lacks {name}" for name in INSTRUCTIONS[tier] if not re.search(name, sass)
            ]
        # Only codes are read without ldmatrix.
        if tier == "mma" and "scaled" not in symbol and "LDSM" not in sass:
            found.append(f"{symbol} lacks LDSM")
        stack, spilled, registers = usage[symbol]
        if tier in ("wgmma", "mma") and (stack or spilled):
            found.append(f"{symbol} spills: {stack} bytes of stack, {spilled} stored")
        # Its warpgroups trade registers, and would wait for ever for more than the block has.
        if "USETMAXREG" in sass and registers != 168:
            found.append(f"{symbol} starts with {registers} registers")
    return found
