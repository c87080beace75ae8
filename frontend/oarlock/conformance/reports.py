"""Outcomes as text, and as JUnit XML."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from xml.etree import ElementTree

from oarlock.conformance.outcomes import Outcome, Status, Subject

# What XML 1.0 cannot hold, and what a terminal would obey.
_UNPRINTABLE = re.compile("[^\t\n\x20-\x7e\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
# The outcome that stands for all, when the backend cannot be used.
SETUP = "setup"


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def describe_failure(subject: Subject, outcome: Outcome) -> str:
    command = ["oarlock", "backend", "test", subject.target]
    command += ["--device", subject.device] if subject.device else []
    for name in (outcome.name, *outcome.companions):
        command += ["-k", name] if name != SETUP else []
    return printable(f"{outcome.message}\nrerun: {shlex.join(command)}")


def junit_xml(subject: Subject, outcomes: Sequence[Outcome], seconds: float) -> bytes:
    """An unsupported case is a skipped one."""
    counts = Counter(outcome.status for outcome in outcomes)
    totals = {
        "name": printable(subject.target),
        "tests": str(len(outcomes)),
        "failures": str(counts[Status.FAILED]),
        "errors": "0",
        "skipped": str(counts[Status.UNSUPPORTED]),
        "time": f"{seconds:.3f}",
    }
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", totals)
    for outcome in outcomes:
        group, _, name = outcome.name.rpartition("/")
        fields = {"classname": group or name, "name": name, "time": f"{outcome.seconds:.3f}"}
        case = ElementTree.SubElement(suite, "testcase", fields)
        message = printable(outcome.message)
        if outcome.status == Status.FAILED:
            failure = ElementTree.SubElement(case, "failure", message=message.partition("\n")[0])
            failure.text = describe_failure(subject, outcome)
        elif outcome.status == Status.UNSUPPORTED:
            ElementTree.SubElement(case, "skipped", message=message)
    ElementTree.indent(root)
    text: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return text + b"\n"
