"""Rules and fixtures for the whole suite, and the tables of errors that it prints at the end."""

import dataclasses
import itertools
import os

import pytest

# By the name of a test's property.
TABLES = {
    "relative_error": ("largest error against PyTorch, over the largest output", "{:8.1e}".format),
    "bf16_ratios": (
        "error in bf16, over that of PyTorch in bf16",
        lambda ratios: "  ".join(f"{target} {ratio:.2f}" for target, ratio in ratios.items()),
    ),
}


@pytest.fixture
def save(tmp_path):
    """A function that writes an artifact's contents to a new file, and gives its path."""
    from oarlock_compiler.artifact.writer import write_artifact

    numbers = itertools.count()

    def write(contents):
        path = tmp_path / f"model{next(numbers)}.oar"
        write_artifact(contents, path)
        return path

    return write


@pytest.fixture
def few_multiprocessors(monkeypatch):
    """So that small problems get the large tiles, and a block has several work items."""
    from oarlock_compiler.targets.cuda.architectures import ARCHITECTURES

    for name, chip in ARCHITECTURES.items():
        monkeypatch.setitem(ARCHITECTURES, name, dataclasses.replace(chip, multiprocessors=4))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if not hasattr(report, "wasxfail") and not item.get_closest_marker("hardware"):
        _refuse_skip_in_ci(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    _refuse_skip_in_ci(report)
    return report


def _refuse_skip_in_ci(report):
    """A dependency that CI lacks must not turn its tests off unnoticed."""
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"Only tests marked `hardware` may skip in CI. {report.longrepr[2]}"


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    for key, (title, describe) in TABLES.items():
        rows = {
            report.head_line: value
            for report in reports
            for name, value in getattr(report, "user_properties", ())
            if name == key
        }
        if rows:
            terminalreporter.section(title)
            for test, value in sorted(rows.items()):
                terminalreporter.line(f"{describe(value)}  {test}")
