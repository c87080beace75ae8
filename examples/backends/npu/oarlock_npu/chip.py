"""The chip, as the compiler sees it. device/chip.h is the other side."""

from oarlock_compiler.backend import Chip
from oarlock_dialects.dtypes import F32

# Every unit works on tiles of this many rows and columns.
TILE = 32
CHIP = Chip(dtypes={F32}, memories={"scratchpad": 64 * 1024}, alignment=64)
