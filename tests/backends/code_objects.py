"""What LLVM's tools find in the code that the hip backend builds."""

import re
import subprocess


def _output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def check_code_object(folder):
    """Of a `--dump-dir`. Returns the set of instructions of each kernel, by its symbol."""
    path = folder / "kernels.hsaco"
    notes = _output("llvm-readelf-22", "--notes", path)
    assert "amdgcn-amd-amdhsa--gfx942" in notes
    records = [
        dict(re.findall(r"^    \.(\w+): +(\S+)$", record, re.MULTILINE))
        for record in re.split(r"^  - (?=\.)", notes, flags=re.MULTILINE)[1:]
    ]
    (lowered,) = (dump.read_text() for dump in folder.glob("*-gpu.mlir"))
    needed = dict(re.findall(r"gpu\.func @(\w+).*oar\.shared_bytes = (\d+)", lowered))
    assert {record["name"] for record in records} == set(needed)
    assert set(re.findall(r'symbol = "(\w+)"', lowered)) == set(needed)
    assert not re.search(r"\bUND +\w", _output("llvm-readelf-22", "--dyn-syms", path))

    _, *pieces = re.split(r"\n\w+ <(\w+)>:", _output("llvm-objdump-22", "-d", path))
    bodies = dict(zip(pieces[::2], pieces[1::2], strict=True))
    instructions = {name: set(re.findall(r"\n\t(\w+)", bodies[name])) for name in needed}
    for record in records:
        name = record["name"]
        assert record["wavefront_size"] == "64", name
        assert int(record["group_segment_fixed_size"]) + int(needed[name]) <= 64 << 10, name
        has_mfma = any(word.startswith("v_mfma") for word in instructions[name])
        assert has_mfma == ("_matrix_" in name), name
        if has_mfma:
            assert record["private_segment_fixed_size"] == "0", name
            assert not any(word.startswith("scratch_") for word in instructions[name]), name
    return instructions
