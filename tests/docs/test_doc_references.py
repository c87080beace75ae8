"""What the manual refers to exists: pages, anchors, commands, flags, names and files."""

import fnmatch
import functools
import inspect
import os
import pkgutil
import re
import shlex

import pytest
from manual_pages import CHECKOUT, PAGES, read_page
from shell_commands import (
    FLAG_SOURCES,
    NEVER_RUN,
    all_commands,
    check_command,
    flags_in,
    flags_of,
    flags_of_source,
)

import oarlock

READMES = [read_page(path) for path in sorted(CHECKOUT.glob("examples/backends/*/README.md"))]
# Of other programs.
FOREIGN_FLAGS = {"--fmad"}
# Entry points' groups, and the C header.
NO_PYTHON_NAMES = {"oarlock.backends", "oarlock.h"}
each_page = pytest.mark.parametrize("page", [*PAGES, *READMES], ids=str)


@functools.cache
def source_paths():
    """Of files and folders, from the checkout's root."""
    paths = []
    for folder, folders, files in os.walk(CHECKOUT):
        folders[:] = [n for n in folders if n[0] != "." and n not in ("build", "__pycache__")]
        paths += [os.path.relpath(f"{folder}/{name}", CHECKOUT) for name in folders + files]
    return paths


@functools.cache
def anchors_of(path):
    return read_page(path).anchors


def is_broken(link, folder, own_path=None):
    target, _, anchor = link.partition("#")
    path = (folder / target).resolve() if target else own_path
    return not path.exists() or (bool(anchor) and anchor not in anchors_of(path))


@each_page
def test_links_lead_somewhere(page):
    path = CHECKOUT / page.name
    local = [link for link in page.links if not link.startswith("https://")]
    assert not [link for link in local if is_broken(link, path.parent, path)]


def test_the_readme_links_to_every_page():
    readme, *pages = PAGES
    assert not {page.name for page in pages} - set(readme.links)


def test_the_pages_that_the_sources_name_exist():
    sources = [path for path in source_paths() if re.search(r"\.(py|c|h|cpp|td|in)$", path)]
    named = {
        (link, path)
        for path in sources
        for link in re.findall(r"\bdocs/[a-z-]+\.md(?:#[\w-]+)?", (CHECKOUT / path).read_text())
    }
    assert named
    assert not [(link, path) for link, path in named if is_broken(link, CHECKOUT)]


@each_page
def test_commands_in_prose_exist(page):
    for span in page.spans:
        if span.partition(" ")[0] in ("oarlock", *FLAG_SOURCES, *NEVER_RUN):
            check_command(shlex.split(span), is_whole=False)


@functools.cache
def known_flags():
    scripts = [*FLAG_SOURCES.values(), "bundle/make_bundle.py", *CHECKOUT.glob("benchmarks/*.py")]
    of_oarlock = (flags_of(*command) for command in all_commands())
    return FOREIGN_FLAGS.union(*of_oarlock, *map(flags_of_source, scripts))


@each_page
def test_flags_in_prose_exist(page):
    commands = {word for command in all_commands() for word in command}
    spans = [s for s in page.spans if s.startswith("-") or s.partition(" ")[0] in commands]
    assert not flags_in(" ".join(spans)) - known_flags()


def test_every_flag_is_on_some_page():
    named = flags_in("".join(page.text for page in PAGES))
    # `opt` takes those of `mlir-opt`, whose table shortens them.
    commands = [command for command in all_commands() if command != ("opt",)]
    assert len(commands) > 10
    assert not {(*command, flag) for command in commands for flag in flags_of(*command) - named}


@each_page
def test_python_names_in_prose_exist(page):
    names = re.findall(r"(?<![\w/.-])oarlock(?:_[a-z]+)?(?:\.\w+)+", " ".join(page.spans))
    for name in sorted(set(names) - NO_PYTHON_NAMES):
        if not name.endswith(".h"):
            pkgutil.resolve_name(name)


@each_page
def test_keywords_in_prose_exist(page):
    homes = (oarlock, oarlock.Model, oarlock.masks)
    for span in page.spans:
        call = re.fullmatch(r"(?:(?:oarlock|ok|model|step)\.)?(\w+)\(([^()]*)\)", span)
        functions = [getattr(home, call[1]) for home in homes if call and hasattr(home, call[1])]
        if functions and (keywords := set(re.findall(r"(?:^|, )(\w+)=", call[2]))):
            assert any(keywords <= set(inspect.signature(f).parameters) for f in functions), span


def test_every_key_of_the_summary_is_described():
    keys = (CHECKOUT / "tests/compatibility/surface/summary_keys.txt").read_text().split()
    page = read_page(CHECKOUT / "docs/command-line.md")
    assert not {key for key in keys if "." not in key} - set(page.spans)


@each_page
def test_source_files_in_prose_exist(page):
    """A path may leave out its first folders."""
    roots = "|".join(path for path in source_paths() if (CHECKOUT / path).parent == CHECKOUT)
    is_source = re.compile(rf"({roots})/[\w/.*-]*|[\w/]+/\w+\.(py|cuh?|cpp|td|h|c)").fullmatch
    paths = [span.rstrip("/") for span in page.spans if is_source(span)]
    found = [f"/{path}" for path in source_paths()]
    assert not [path for path in paths if not fnmatch.filter(found, f"*/{path}")]
