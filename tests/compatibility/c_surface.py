"""Describes the installed C headers and library. x86-64 and AArch64 have the same layouts."""

import re
import subprocess
import tempfile
from pathlib import Path

import oarlock_runtime

PREFIX = Path(oarlock_runtime.get_prefix())
_LINKAGE = r'OAR_API|static inline|__attribute__\(\(visibility\("default"\)\)\)'
# A later release may raise them.
_COUNTERS = ("OAR_DEVICE_ABI_MINOR", "OAR_GPU_IMAGE_VERSION")


def describe_c():
    for header in sorted((PREFIX / "include").iterdir()):
        text = re.sub(r"/\*.*?\*/", "", header.read_text(), flags=re.S)
        lines = [*_declarations(text), *_layouts(header, text)]
        yield from (f"{header.name}: {' '.join(line.split())}" for line in lines)
    library = PREFIX / "lib" / "liboarlock.so"
    for symbol in _output_of("nm", "-D", "--defined-only", "-j", library).split():
        yield f"{library.name} exports {symbol}"
    config = (PREFIX / "lib/cmake/oarlock/oarlock-config.cmake").read_text()
    yield from (f"CMake target {name}" for name in re.findall(r"add_library\((\S+)", config))


def _is_public(name):
    return not name.endswith("_")


def _declarations(text):
    for name, value in re.findall(r"^#define (OAR_\w+) (.*)", text, re.M):
        yield f"#define {name} {'...' if name in (*_COUNTERS, 'OAR_API') else value}"
    for kind, body in re.findall(r"\b(enum[\w ]*?) \{(.*?)\}", text, re.S):
        yield from (f"{kind} {{{item.strip()}}}" for item in body.split(",") if item.strip())
    yield from re.findall(r"^typedef [^{;]*;", text, re.M)
    for start, name, rest in re.findall(rf"^(?:{_LINKAGE}) ([^(]*?)(\w+)(\([^;{{]*)", text, re.M):
        if _is_public(name):
            yield f"{start}{name}{rest.rstrip()};"


def _layouts(header, text):
    """A struct that says its own size may grow, but not into padding, where the size would hide it.

    Of any other struct the size is recorded, so that growth shows as a change.
    """
    structs = {
        name: {_field_name(field): field for field in body.split(";")[:-1]}
        for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", text, re.S)
        if _is_public(name)
    }
    numbers = iter(_measure(header, structs))
    for name, fields in structs.items():
        size = next(numbers)
        places = [(next(numbers), next(numbers)) for _ in fields]
        following = [offset for offset, _ in places[1:]] + [size]
        for field, (offset, width), end in zip(fields, places, following, strict=True):
            if _is_public(field):
                yield f"struct {name}, at {offset:03}: {fields[field]};"
            if end > offset + width:
                yield f"struct {name}, at {offset + width:03}: {end - offset - width} bytes unused"
        if next(iter(fields)) not in ("struct_size", "extension"):
            yield f"struct {name}, of {size} bytes"


def _field_name(declaration):
    pointer = re.search(r"\(\*(\w+)\)", declaration)
    return (pointer or re.search(r"(\w+)(\[.*\])?$", declaration))[1]


def _measure(header, structs):
    """For each struct its size, and then each field's offset and size."""
    terms = []
    for name, fields in structs.items():
        terms.append(f"sizeof({name})")
        for field in fields:
            terms += [f"offsetof({name}, {field})", f"sizeof((({name} *)0)->{field})"]
    statements = "".join(f'printf("%zu ", {term});' for term in terms)
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "layouts.c"), Path(folder, "layouts")
        includes = f"#include <stdio.h>\n#include <{header.name}>\n"
        source.write_text(f"{includes}int main(void) {{ {statements} }}")
        _output_of("cc", "-I", header.parent, source, "-o", program)
        return list(map(int, _output_of(program).split()))


def _output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
