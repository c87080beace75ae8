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
    # Takes pointer, restrict and name.
    buffer_parameter: str
    # Comes before a loop that must be unrolled.
    unroll: str
    # Takes type, from_type and value.
    bit_cast: str
    # Of global and shared memory. Each takes address; the stores and `load_vector` take value.
    load: str
    store: str
    load_vector: str
    store_vector: str
    # By the name of the op, and for a float op also with the C type: "math.sqrt float". Each takes
    # the operands by position.
    ops: Mapping[str, str]
    # A statement for each buffer, if its parameter is not yet the pointer. Takes the same.
    buffer_prologue: str = ""
    # Fills `{restrict}` for each buffer that shares no memory with one that the kernel writes.
    restrict: str = ""
    # Makes an integer literal one of 64 bits.
    long_suffix: str = "ll"
    # For loops and branches with a barrier inside, which all threads take together: the test of a
    # loop, and the head of a branch. Each takes the condition.
    uniform_test: str = "{}"
    uniform_branch: str = "if ({})"
    # For a target that has templates: the parameter for a tensor map, which takes name, and the
    # head of a lambda, which takes the parameters.
    tensor_map_parameter: str = ""
    function_value: str = ""
