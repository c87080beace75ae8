"""Reads the input, runs the passes on each part of it, and reports."""

from __future__ import annotations

import argparse
import contextlib
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from oarlock_compiler.artifact.atomic_file import replace_atomically
from oarlock_compiler.driver.edited_ir import exiting_on_crash, explaining_faults
from oarlock_compiler.opt.expectations import Diagnostic, unmet_expectations
from oarlock_compiler.opt.options import SEPARATOR, parse_options
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.remarks import remarks_of
from oarlock_dialects.context import CONTEXT
from oarlock_dialects.decoding import decode_text
from oarlock_dialects.errors import CompileError
from oarlock_dialects.parsing import ParseError, parse_text, read_ir
from oarlock_dialects.program import Program

# How `operations.where` names a line of the input itself.
_INPUT_LINE = re.compile(r"\(-:(\d+)\)")


def main(argv: Sequence[str]) -> int:
    options, passes = parse_options(argv)
    try:
        is_piped = options.file == "-"
        text = (
            decode_text(sys.stdin.buffer.read(), "-") if is_piped else read_ir(Path(options.file))
        )
    except CompileError as error:
        print(f"oarlock opt: {error}", file=sys.stderr)
        return 1

    run, outputs, failed = _Run(options, passes), [], False
    for piece in _pieces(text) if options.split_input_file else [text]:
        output, diagnostics = run.process(piece)
        if options.verify_diagnostics:
            diagnostics = unmet_expectations(piece, diagnostics)
        for line, message, severity in diagnostics:
            place = f"{options.file}:{line}" if line else options.file
            print(f"{place}: {severity}: {message}", file=sys.stderr)
            failed |= severity == "error"
        outputs.append(output)
    result = f"{SEPARATOR}\n".join(outputs)
    if options.output in (None, Path("-")):
        sys.stdout.write(result)
    elif options.output.is_char_device():
        options.output.write_text(result, encoding="utf-8")
    elif not failed:
        with replace_atomically(options.output) as file:
            file.write(result.encode())
    if options.mlir_timing:
        print(run.timing_report(), file=sys.stderr)
    return int(failed)


def _pieces(text: str) -> Iterator[str]:
    lines = 0
    for piece in text.split(SEPARATOR):
        # Blank lines keep the line numbers those of the file.
        yield "\n" * lines + piece
        lines += piece.count("\n")


class _Run:
    def __init__(self, options: argparse.Namespace, passes: Sequence[Pass]) -> None:
        self._options, self._passes = options, passes
        # By the place in the pipeline, and the name.
        self._nanoseconds: Counter[tuple[int, str]] = Counter()

    def process(self, text: str) -> tuple[str, list[Diagnostic]]:
        CONTEXT.allow_unregistered_dialects = self._options.allow_unregistered_dialect
        try:
            with exiting_on_crash(self._options.file), explaining_faults():
                return self._process(text)
        except CompileError as error:
            return "", [Diagnostic(_line_in(str(error)), str(error), "error")]
        finally:
            CONTEXT.allow_unregistered_dialects = False

    def timing_report(self) -> str:
        total = self._nanoseconds.total()
        rows = [(name, time) for (_, name), time in sorted(self._nanoseconds.items())]
        rule = f"==={'-' * 73}==="
        return "\n".join(
            [
                f"{rule}\n{'... Execution time report ...':^79}\n{rule}",
                f"  Total Execution Time: {total / 1e9:.4f} seconds\n",
                "  ----Wall Time----  ----Name----",
                *(
                    f"  {t / 1e9:8.4f} ({t / total:6.1%})  {n}"
                    for n, t in [*rows, ("Total", total)]
                ),
            ]
        )

    def _process(self, text: str) -> tuple[str, list[Diagnostic]]:
        try:
            with self._timing(-1, "Parser"):
                program = Program(parse_text(text, self._options.file))
        except ParseError as error:
            return "", [Diagnostic(line, message) for line, message in error.diagnostics]
        known = len(remarks_of(program))
        for place, step in enumerate(self._passes):
            self._apply(place, step, program)
        with self._timing(len(self._passes), "Output"):
            output = self._text(program)
        remarks = remarks_of(program)[known:]
        return output, [Diagnostic(_line_in(r["where"]), r["message"], "remark") for r in remarks]

    def _apply(self, place: int, step: Pass, program: Program) -> None:
        options = self._options
        if options.mlir_print_ir_before_all or str(step) in options.mlir_print_ir_before:
            self._dump(f"Before {step}", program)
        before = program.text() if options.mlir_print_ir_after_change else None
        try:
            with self._timing(place, str(step)):
                step.apply(program)
        except CompileError:
            if options.mlir_print_ir_after_failure or options.mlir_print_ir_after_all:
                self._dump(f"After {step} Failed", program)
            raise
        is_named = str(step) in options.mlir_print_ir_after
        is_any = options.mlir_print_ir_after_all or (before and not options.mlir_print_ir_after)
        is_wanted = (is_named or is_any) and not options.mlir_print_ir_after_failure
        if is_wanted and (before is None or before != program.text()):
            self._dump(f"After {step}", program)

    def _dump(self, title: str, program: Program) -> None:
        print(f"// -----// IR Dump {title} //----- //\n{self._text(program)}", file=sys.stderr)

    def _text(self, program: Program) -> str:
        return str(
            program.module.operation.get_asm(
                enable_debug_info=self._options.mlir_print_debuginfo,
                print_generic_op_form=self._options.mlir_print_op_generic,
            )
        )

    @contextlib.contextmanager
    def _timing(self, place: int, name: str) -> Iterator[None]:
        start = time.perf_counter_ns()
        try:
            yield
        finally:
            self._nanoseconds[place, name] += time.perf_counter_ns() - start


def _line_in(message: str) -> int | None:
    found = _INPUT_LINE.search(message)
    return int(found[1]) if found else None
