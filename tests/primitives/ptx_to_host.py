"""Translates the PTX of Triton's GEMMs into a kernel over the primitives, line by line.

It knows no layout: addresses and descriptors are whatever the PTX computes.
"""

import re

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_OPERATORS |= {"shl": "<<", "shr": ">>"}
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SPECIAL = {"%tid.x": "thread_index()", "%ctaid.x": "block_index()"}
# Triton relies on shared memory starting at a multiple of 1024, so it is given such a part.
_SPECIAL["global_smem"] = "(shared_address(shared_memory()) + 1023 & ~1023)"
_PARAMETERS = "u8 *a, u8 *b, u8 *c, u8 *scratch, u64 *error, u64 rows, u64 columns, u64 terms"


def translate(ptx: str, symbol: str) -> str:
    threads = re.search(r"\.reqntid (\d+)", ptx)[1]
    counts = dict(re.findall(r"\.reg \S+\s+%(\w+)<(\d+)>", ptx))
    body = re.sub(r"//.*|\.reg .*", "", ptx[ptx.index("{", ptx.index(".reqntid")) + 1 :])
    lines = [line.strip() for line in body[: body.rindex("}")].splitlines()]
    return "\n".join(
        [
            f"OAR_KERNEL({threads}, 1) {symbol}({_PARAMETERS}) {{",
            "const u64 gemm_param[] = {(u64)a, (u64)b, (u64)c, rows, columns, terms};",
            "u8 *const shared_zero = shared_memory() - shared_address(shared_memory());",
            f"u32 r[{counts['r']}]; u64 rd[{counts['rd']}]; bool p[{counts['p']}];",
            *(_line(line) for line in lines if line),
            "}",
        ]
    )


def _line(line):
    if line.endswith(":"):
        return f"{_value(line[:-1])}:;"
    guard, opcode, rest = re.fullmatch(r"(?:@(!?%p\d+)\s+)?([\w.:]+)\s*(.*);", line).groups()
    operands = re.findall(r"\{[^}]*\}|\[[^]]*\]|[^,\s]+", rest)
    values = [
        [_value(part) for part in text[1:-1].split(",")] if text[0] == "{" else _value(text)
        for text in operands
    ]
    parts = opcode.split(".")
    statement = _primitive(parts, values) or f"{values[0]} = {_arithmetic(parts, *values[1:])};"
    return f"if ({_value(guard)}) {{ {statement} }}" if guard else f"{{ {statement} }}"


def _value(text):
    text = text.strip("[] ")
    text = re.sub(r"^0f(\w{8})$", r"0x\1", _SPECIAL.get(text, text))
    text = re.sub(r"gemm_param_(\d)", r"gemm_param[\1]", text)
    return re.sub(r"%([a-z]+)(\d+)", r"\1[\2]", text).replace("$", "")


def _type(name):
    return "bool" if name == "pred" else f"{'i' if name[0] == 's' else 'u'}{name[1:]}"


def _arithmetic(parts, *operands):
    name, kind = parts[0], _type(parts[-1])
    x, y, z = [f"({kind})({operand})" for operand in operands] + [""] * (3 - len(operands))
    if name in ("mul", "mad") and parts[1] in ("lo", "wide"):
        wide = "(u64)" if parts[1] == "wide" else "(u32)"
        return f"{wide}{x} * {wide}{y}" + (f" + {operands[2]}" if name == "mad" else "")
    if name in _OPERATORS and len(parts) == 2 and parts[1][0] != "f":
        return f"{x} {_OPERATORS[name]} {y}"
    match parts:
        case (
            ["mov", _] | ["ld", "param", _] | ["cvt", "u64" | "s64" | "u32", "u32" | "s32" | "u64"]
        ):
            return x
        case ["neg", "s32"]:
            return f"-{x}"
        case ["bfe", "u32" | "s32"]:
            return f"({kind})((u32){x} << (32 - {y} - {z})) >> (32 - {z})"
        case ["setp", relation, "b32" | "s32" | "u32"]:
            return f"{x} {_RELATIONS[relation]} {y}"
        case ["selp", _]:
            return f"{operands[2]} ? {x} : {y}"
    raise NotImplementedError(f"the translator lacks {'.'.join(parts)}")


def _pointer(space, address):
    return (
        f"(u32 *)(shared_zero + (u32)({address}))" if space == "shared" else f"(u32 *)({address})"
    )


def _array(name, registers):
    return f"u32 {name}[] = {{{', '.join(registers)}}};"


def _spread(name, registers):
    return " ".join(f"{register} = {name}[{index}];" for index, register in enumerate(registers))


def _primitive(parts, values):
    match parts, values:
        case ["ret"], []:
            return "return;"
        case ["bra", *_], [label]:
            return f"goto {label};"
        case ["bar", "sync"], ["0"]:
            return "block_barrier();"
        case ["ld", space, "v4", "b32"], [registers, address]:
            loaded = f"u32 w[4]; load_vector(w, {_pointer(space, address)});"
            return loaded + _spread("w", registers)
        case ["st", space, "v2" | "v4", "b32"], [address, registers]:
            return f"{_array('w', registers)} store_vector({_pointer(space, address)}, w);"
        case ["cp", "async", "cg", "shared", "global"], [shared, source, "0x10", size]:
            return f"copy_async({_pointer('shared', shared)}, (u8 *)({source}), {size} != 0);"
        case ["cp", "async", "commit_group"], []:
            return "copy_async_commit();"
        case ["cp", "async", "wait_group"], [pending]:
            # Triton has no proxy fence between cp.async and wgmma. The emulator insists on one.
            return f"copy_async_wait<{pending}>(); async_proxy_fence();"
        case ["ldmatrix", "sync", "aligned", "m8n8", "x4", *rest], [registers, address]:
            transposed, row = int("trans" in rest), _pointer("shared", address)
            return f"u32 w[4]; load_matrices<{transposed}>(w, {row}); {_spread('w', registers)}"
        case ["mma", "sync", "aligned", _, "row", "col", "f32", factor, _, "f32"], [d, a, b, c]:
            call = f"mma<Factor::{factor}>((float(&)[4])sums, left, {b[0]}, {b[1]});"
            return f"{_array('sums', c)} {_array('left', a)} {call} {_spread('sums', d)}"
        case ["wgmma", "fence", *_], []:
            return "wgmma_fence();"
        case ["wgmma", "commit_group", *_], []:
            return "wgmma_commit();"
        case ["wgmma", "wait_group", *_], [pending]:
            return f"wgmma_wait<{pending}>();"
        case ["wgmma", "mma_async", *_, "f32", factor, _], [
            sums,
            a,
            b,
            adds,
            "1",
            "1",
            *transposes,
        ]:
            return _wgmma(factor, sums, transposes or ["0", "0"], f"{a}, {b}, {adds}")
    return None


def _wgmma(factor, sums, transposes, arguments):
    # The sums must stay in place until the wait, so they cannot be copied into an array.
    first = int(sums[0][2:-1])
    assert sums == [f"r[{first + index}]" for index in range(len(sums))]
    a, b = ({"0": "Major::k", "1": "Major::mn"}[flag] for flag in transposes)
    return f"wgmma<Factor::{factor}, {a}, {b}>((float(&)[{len(sums)}]){sums[0]}, {arguments});"
