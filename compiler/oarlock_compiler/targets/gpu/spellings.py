"""What differs between the languages of the C family, as format strings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Spellings:
    """The language must also name `bool`, `float`, `double`, `u8` to `u64` and `i8` to `i64`."""

    # Takes name, threads and parameters.
    kernel: str
    # By address space. Takes type.
    pointer: Mapping[int, str]
    # The parameter for a buffer takes pointer and name. That for a tensor map takes name.
    buffer_parameter: str
    tensor_map_parameter: str
    # Comes before a loop that must be unrolled.
    unroll: str
    # Takes type, from_type and value.
    bit_cast: str
    # Of global and shared memory. Each takes address; the stores and `load_vector` take value.
    load: str
    store: str
    load_vector: str
    store_vector: str
    # The head of a lambda, for a target that has templates. Takes the parameters.
    function_value: str
    # By the name of the op, and for a float op also with the C type: "math.sqrt float". Each takes
    # the operands by position.
    ops: Mapping[str, str]
