"""`oarlock inspect`. It never runs an artifact's code."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterable

from oarlock.cli.destinations import check_output_file
from oarlock.inspection.decisions import decision_rows, decisions_of
from oarlock.inspection.diff import diff_rows
from oarlock.inspection.highlighting import highlight, language_of
from oarlock.inspection.layer import Layer
from oarlock.inspection.overview import overview_rows
from oarlock.inspection.subject import Subject
from oarlock.inspection.terminal import Row, has_colour, printable, show
from oarlock_runtime import Error


def execute(options: argparse.Namespace) -> None:
    try:
        show(_answer(options))
    except Error as error:
        raise Error("\n".join(map(printable, str(error).split("\n")))) from None


def _answer(options: argparse.Namespace) -> Iterable[Row]:
    if options.html:
        check_output_file(options.html, options.file)
        check_output_file(options.html, options.profile or options.file)
    subject = _open(options)
    layer = None if options.layer is None else Layer(subject, options.layer)
    if options.json:
        return json.dumps(subject.summary, indent=2).split("\n")
    if options.html:
        from oarlock.inspection.page import write_page

        write_page(subject, options.html, options.profile)
        return [f"Wrote {options.html}"]
    if options.remarks:
        decisions = decisions_of(subject.summary, layer.modules if layer else None)
        return decision_rows(decisions) if decisions else ["The passes have nothing to remark."]
    if options.diff is not None:
        return diff_rows(subject, options.diff, layer.owns if layer else None)
    if options.stage is not None:
        return layer.stage_rows(options.stage) if layer else _whole_stage(subject, options.stage)
    return layer.rows() if layer else overview_rows(subject)


def _open(options: argparse.Namespace) -> Subject:
    if options.file.suffix != ".mlir":
        return Subject.of_artifact(options.file)
    questions = (options.stage, options.layer, options.diff, options.html, options.target)
    lowers = options.remarks or any(question is not None for question in questions)
    return Subject.of_ir(options.file, lowers, options.target)


def _whole_stage(subject: Subject, stage: str) -> Iterable[Row]:
    """As `compile --emit` prints it."""
    member = subject.member_of(stage)
    lines = subject.record.text(member).removesuffix("\n").split("\n")
    return (highlight(line, language_of(member)) for line in lines) if has_colour() else lines
