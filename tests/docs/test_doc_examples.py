"""Each shell and Python block of the manual runs, or says why not and is checked as it stands."""

import ast
import inspect
import os
import re
import subprocess
import sys
import sysconfig
import types
from operator import attrgetter
from pathlib import Path

import huggingface_hub
import pytest
from givens import GIVENS, save_stand_ins
from manual_pages import (
    BLOCKS,
    CHECKOUT,
    OTHER_LANGUAGES,
    PAGES,
    REASONS,
    SHELLS,
    TESTED_ELSEWHERE,
    TIERS,
    Page,
)
from shell_commands import NEVER_RUN, check_command, commands_of

import oarlock
import oarlock_runtime
from oarlock.cli.main import main

# A Python block that starts so is a file, for a later command.
FILE_NAME = re.compile(r"# (\w+\.py)\n")


def check_block(block):
    if not block.is_code:
        assert block.language in OTHER_LANGUAGES, f"{block} needs a language, such as sh or text"
        hidden = re.search(r"(?m)^(\$ |oarlock |oar-run |make |pip |import ).*", block.text)
        assert block.language != "text" or not hidden, f"{block} hides {hidden[0]!r} as text"
        return
    assert block.word in (*TIERS, *REASONS), f"{block}: {block.word!r} is no tier and no reason"
    if block.language in SHELLS:
        for command in commands_of(block):
            check_command(command.words, is_whole=block.word != "synopsis")
    elif block.word == "signature":
        check_signatures(block.text)
    else:
        ast.parse(block.text)


def check_signatures(text):
    shown = re.findall(r"oarlock\.([\w.]+)(\(.*?\))(?: -> \w+)?\n", text, re.DOTALL)
    assert len(shown) == len(re.findall(r"(?m)^\S", text)), f"not only signatures:\n{text}"
    for name, parameters in shown:
        actual = dict(inspect.signature(attrgetter(name)(oarlock)).parameters)
        actual.pop("self", None)
        written = eval(f"(lambda {parameters[1:-1]}: None)")
        for each in inspect.signature(written).parameters.values():
            assert each.name in actual, f"oarlock.{name} has no parameter {each.name}"
            real = actual.pop(each.name)
            assert each.kind == real.kind, f"oarlock.{name}: {each.name} is {real.kind.description}"
            is_made = repr(real.default) == "<factory>"
            assert is_made or each.default == real.default, f"oarlock.{name} has {real}"
        # The optimizers' common keywords have a table of their own.
        left = [n for n, p in actual.items() if p.kind != p.KEYWORD_ONLY or "optim." not in name]
        assert not left, f"oarlock.{name} also takes {left}"


@pytest.mark.parametrize("page", dict.fromkeys(block.page for block in BLOCKS))
def test_each_block_runs_or_says_why_not(page):
    blocks = [block for block in BLOCKS if block.page == page]
    for place, block in enumerate(blocks):
        check_block(block)
        if block.runs and block.language == "python" and (name := FILE_NAME.match(block.text)):
            later = [each for each in blocks[place:] if each.runs and each.language in SHELLS]
            assert any(name[1] in each.text for each in later), f"no command runs {block}"


@pytest.mark.parametrize(
    ("fence", "text", "cause"),
    [
        ("", "ls", "needs a language"),
        ("bash", "ls", "needs a language"),
        ("text", "oarlock run model.oar", "hides"),
        ("sh someday", "ls", "no tier and no reason"),
        ("sh gpu", "oarlock run model.oar --fast", "wrong usage"),
        ("sh gpu", "mpiexec -n 2 oar-run model.oar --fast", "has no --fast"),
        ("sh synopsis", "oarlock run model.oar [--steps N]", "has no --steps"),
        ("sh synopsis", "oarlock backend old NAME", "no command"),
        ("sh", "make everything", "no target"),
        ("sh", "make test-random ARGS=--fast", "has no --fast"),
        ("sh", "pip install '.[tpu]'", "no extra"),
        ("python signature", "oarlock.load(path, fast=True)", "no parameter fast"),
        ("python signature", "oarlock.load(path, threads=8)", "has threads"),
        ("python signature", "oarlock.load(path)", "also takes"),
    ],
)
def test_a_wrong_block_is_caught(fence, text, cause):
    (block,) = Page("new.md", f"```{fence}\n{text}\n```\n").blocks
    with pytest.raises(AssertionError, match=cause):
        check_block(block)


@pytest.mark.parametrize("page", [p for p in PAGES if p.name in TESTED_ELSEWHERE], ids=str)
def test_the_other_pages_have_tests_of_their_own(page):
    assert Path(page.name).name in (CHECKOUT / TESTED_ELSEWHERE[page.name]).read_text()
    # Those tests would pass over any other.
    kinds = {(block.language, block.word) for block in page.blocks if block.language in SHELLS}
    assert kinds <= {("console", ""), ("console", "slow")}


class Reader:
    """Follows a page in the working directory, with one Python namespace for all of it."""

    def __init__(self, variables, capture):
        self._variables, self._capture = variables, capture

    def follow(self, block):
        if block.language in SHELLS:
            self._run_commands(block)
        elif name := FILE_NAME.match(block.text):
            Path(name[1]).write_text(block.text)
        else:
            source = "\n" * block.line + block.text
            exec(compile(source, CHECKOUT / block.page, "exec"), self._variables)

    def _run_commands(self, block):
        assignments = []
        for command in commands_of(block):
            if re.fullmatch(r"\w+=\$\(.*\)", command.text):
                assignments.append(command.text)
            elif command.program not in NEVER_RUN:
                self._capture.readouterr()
                status = self._status(command, assignments)
                printed = "".join(self._capture.readouterr())
                assert status == 0, f"{block}: {command.text}\n{printed}"
                lines = iter(printed.splitlines())
                for line in command.printed:
                    pattern = ".*".join(map(re.escape, line.rstrip().split("...")))
                    is_found = any(re.fullmatch(pattern, each.rstrip()) for each in lines)
                    assert is_found, f"{block} does not print\n{line}\nbut\n{printed}"

    def _status(self, command, assignments):
        # This process has already paid for the imports, which take longer than most commands.
        if command.program == "oarlock" and not re.search(r"[$<>|&;]", command.text):
            return main(command.words[1:])
        script = "\n".join([*assignments, command.text])
        return subprocess.run(["bash", "-eo", "pipefail", "-c", script]).returncode


def pages_by_tier():
    for page in PAGES:
        words = {block.word for block in BLOCKS if block.page == page.name and block.runs}
        for tier in (tier for tier in TIERS if tier in words):
            marks = [getattr(pytest.mark, tier)] if tier else []
            yield pytest.param(page, tier, marks=marks, id=f"{page}-{tier or 'default'}")


@pytest.mark.parametrize(("page", "tier"), list(pages_by_tier()))
def test_the_examples_run(page, tier, tmp_path, monkeypatch, capfd):
    """A slow block may need what a default one before it has made."""
    words = ("", "slow") if tier == "slow" else (tier,)
    blocks = [block for block in page.blocks if block.runs and block.word in words]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    script = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", script)
    if tier != "all_models":
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr(
            huggingface_hub, "model_info", lambda name, **_: pytest.fail(f"{name} has no stand-in")
        )
        save_stand_ins("".join(block.text for block in blocks))
        vars(script).update(GIVENS.get(page.name, dict)() or {})
    reader = Reader(vars(script), capfd)
    for block in blocks:
        reader.follow(block)


def test_the_statements_in_c_compile():
    """Each is the body of a function, where the names that it takes for granted are declared."""
    bodies = [b.text for b in BLOCKS if b.language == "c" and "&error" in b.text]
    assert bodies
    source = """
        #include <oarlock.h>
        #include <stdlib.h>
        void die(const char *message);
        bool print_token(void *user_data, const int64_t *tokens);
        extern oar_context *context;
        extern oar_error error;
        extern float *pixels;
        extern int64_t *prompt, length;
    """ + "".join(f"void example{n}(void) {{\n{body}}}\n" for n, body in enumerate(bodies))
    include = f"-I{oarlock_runtime.get_prefix()}/include"
    command = ["cc", "-std=c11", "-Wall", "-Werror", "-fsyntax-only", include, "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)
