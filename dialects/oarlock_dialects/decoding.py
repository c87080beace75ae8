"""The text of a file that a person saved."""

from __future__ import annotations

import codecs

from oarlock_dialects.errors import CompileError


def decode_text(data: bytes, name: object, is_whole: bool = True) -> str:
    """From UTF-8, or from UTF-16 after its byte order mark. Lines end in a line feed alone."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    decoder = codecs.getincrementaldecoder("utf-16" if is_wide else "utf-8-sig")
    try:
        text = decoder().decode(data, is_whole)
        if "\0" not in text:
            # Among line feeds, a lone carriage return may be a token of a vocabulary.
            return text.replace("\r\n" if "\n" in text else "\r", "\n")
        line = text.count("\n", 0, text.index("\0")) + 1
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
    raise CompileError(f"{name}:{line}: this is not UTF-8 text; save the file as UTF-8")
