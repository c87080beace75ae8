"""`oarlock backend new`, and `oarlock backend test` on sound backends and on planted faults."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import stand_in
from plugin_packages import install, oarlock, run

import oarlock_runtime
from oarlock.cli.main import main

PROGRAMS = Path(sys.executable).parent
SOME = ("ops/add.f32", "ops/matmul.f32", "ops/gather.wrapping")


def only(*patterns):
    return [word for pattern in patterns for word in ("-k", pattern)]


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("new")
    assert oarlock("backend", "new", "my_chip2", folder=folder).returncode == 0
    assert os.listdir(folder) == ["my_chip2"]
    return folder / "my_chip2"


@pytest.fixture(scope="module")
def site(package):
    flags = ["--no-build-isolation", "--no-deps", "--no-index", "--target", package.parent / "site"]
    result = run(sys.executable, "-m", "pip", "install", *flags, package, CFLAGS="-Werror")
    assert result.returncode == 0, result.stdout + result.stderr
    return package.parent / "site"


@pytest.fixture
def planted(package, site, tmp_path):
    """Runs some cases on the generated device library, with text in its source replaced."""

    def test(changes, *arguments):
        source = shutil.copytree(package / "device", tmp_path / "device")
        for old, new in changes.items():
            (path,) = (path for path in source.glob("*.c") if old in path.read_text())
            path.write_text(path.read_text().replace(old, new))
        library, headers = tmp_path / "faulty.so", Path(oarlock_runtime.get_prefix(), "include")
        command = ["cc", "-shared", "-fPIC", "-I", headers, *source.glob("*.c"), "-o", library]
        subprocess.run(command, check=True)
        result = oarlock("backend", "test", "my_chip2", "--device", library, *arguments, site=site)
        assert (result.returncode, result.stderr) == (1, ""), result.stdout
        return dict(re.findall(r"^FAILED (\S+)\n((?:  .*\n)+)", result.stdout, re.MULTILINE))

    return test


def statuses(junit):
    return {
        f"{case.get('classname')}/{case.get('name')}": next((c.tag for c in case), "passed")
        for case in ElementTree.parse(junit).iter("testcase")
    }


def test_a_new_backend_passes_and_says_what_it_leaves_to_the_cpu(site, tmp_path):
    patterns = only("abi/", "fusion.", "ops/exp.f32", "broadcast.into_add", "models/state")
    junit = tmp_path / "results.xml"
    result = oarlock("backend", "test", "my_chip2", *patterns, "-v", "--junit", junit, site=site)
    assert result.returncode == 0, result.stdout
    found = statuses(junit)
    for name in ("abi/launch.buffers", "abi/leaks.launches", "ops/fusion.dynamic"):
        assert found[name] == "passed"
    for name in ("abi/launch.timed", "ops/exp.f32", "ops/broadcast.into_add", "models/state"):
        assert found[name] == "skipped"
    assert "unsupported ops/exp.f32: oar.exp: the chip has no instruction for it" in result.stdout
    counts = [list(found.values()).count(status) for status in ("passed", "skipped")]
    assert "my_chip2: {} passed, 0 failed, {} unsupported".format(*counts) in result.stdout


def test_its_lit_test_passes(package, site):
    result = run(PROGRAMS / "lit", "-v", "lit_tests", site=site, folder=package)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *((bad, "cannot name") for bad in ("", "Chip", "2d", "a-b", "a_", "../a", "a\n", "a" * 33)),
        ("cpu", "taken by a backend of oarlock"),
        ("runtime", "oarlock_runtime is a package of Oarlock's own"),
        ("there", "it exists"),
    ],
)
def test_a_bad_name_is_refused(name, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    os.mkdir("there")
    assert main(["backend", "new", name]) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.rglob("*")] == ["there"]


def test_a_failure_to_write_leaves_no_folder(tmp_path):
    command = f"ulimit -f 1; exec {shlex.quote(sys.executable)} -B -m oarlock backend new chip"
    result = run("sh", "-c", command, folder=tmp_path)
    assert result.stderr == "error: cannot create the folder chip: File too large\n"
    assert not os.listdir(tmp_path)


def test_a_wrong_tail_fails(planted, site):
    tail = "launch->work - start < LANES ? launch->work - start : LANES"
    failures = planted({tail: f"({tail}) / 4 * 4"}, *only("ops/add.f32", "ops/exp.f32"))
    ((name, message),) = failures.items()
    assert name == "ops/add.f32"
    assert "length=67, in output0: 3 of 67 elements of float32 [67] differ" in message
    assert "all in [64:67], the tail of axis 0\n  at [64] got " in message
    again = oarlock(*shlex.split(message.partition("rerun: oarlock")[2]), site=site)
    assert "FAILED ops/add.f32" in again.stdout
    assert "0 passed, 1 failed, 0 unsupported" in again.stdout


def test_a_short_copy_a_leak_and_other_broken_rules_each_fail_their_own_check(planted):
    copied = "memmove(address_of(destination), address_of(source), source->size"
    changes = {
        copied: f"{copied} / 4 * 4",
        "{ free(memory); }": "{}",
        "{ free(queue); }": "{}",
        "{ free(program); }": "{}",
        "(size_t)lanes * sizeof(float)": "LANES * sizeof(float)",
        '"cannot allocate %zu bytes", size': '""',
    }
    checks = ("copy.offsets", "load.offsets", "leaks.[mqdp]", "launch.buffers", "exhausted")
    failures = planted(changes, *only(*checks))
    expected = {
        "abi/copy.offsets": r"a `copy` of 1 bytes .* it stops short",
        "abi/leaks.memory": r"`deallocate` of 10000 bytes leaks about 10\d\d\d bytes of the heap",
        "abi/leaks.queues": r"`destroy_queue` leaks about \d\d bytes of the heap",
        "abi/leaks.programs": r"`unload_program` leaks about \d+ bytes of the heap",
        "abi/launch.buffers": r"given output 0, a `launch` .* changed \d+ bytes outside it",
        "abi/memory.exhausted": "must fail with a message",
    }
    assert failures.keys() == expected.keys()
    for name, pattern in expected.items():
        assert re.search(pattern, failures[name])


def test_commands_out_of_order_fail(planted):
    changes = {
        "oar_device_fault fault;": "oar_device_fault fault; int count; void *late[64][3];",
        "memcpy(destination, address_of(source), source->size);": "void **entry = "
        "queue->late[queue->count++]; entry[0] = destination; entry[1] = address_of(source); "
        "entry[2] = (void *)source->size;",
        "*fault = queue->fault;": "*fault = queue->fault; while (queue->count) { void **entry = "
        "queue->late[--queue->count]; memcpy(entry[0], entry[1], (size_t)entry[2]); }",
        "memmove(address_of(destination), address_of(source), source->size);": "for (size_t i = 0; "
        "i < source->size; ++i) ((char *)address_of(destination))[i] = "
        "((char *)address_of(source))[i];",
        "strcmp(code->architecture, ARCHITECTURE) != 0": "0",
    }
    failures = planted(changes, *only("abi/ordering", "abi/copy", "abi/errors.architecture"))
    assert list(failures) == [
        "abi/ordering.launches",
        "abi/errors.architecture",
        "abi/copy.overlap",
        "abi/ordering.transfers",
    ]
    assert "turn 0 of `upload`, `copy` and `download`" in failures["abi/ordering.transfers"]


def test_exit_first_stops_at_a_failure(planted):
    assert len(planted({"run_kernel(launch);": "abort();"}, "-x", "-j1", "-k", "abi/*launch")) == 1


def test_a_crash_and_a_hang_are_put_down_to_their_cases(planted, tmp_path):
    changes = {
        "return left * right;": r'fputs("<\x01&\xff]]>", stderr); return *(volatile float *)0;',
        "memmove(": "for (;;) ; memmove(",
    }
    cases = only("ops/add.f32", "ops/mul.f32", "ops/sub.f32", "copy.overlap", "ordering.queues")
    failures = planted(changes, *cases, "--timeout", 3, "--junit", tmp_path / "results.xml")
    assert "crashed (Segmentation fault) while running at n=19" in failures["ops/mul.f32"]
    assert "hung for 3 s while in the device's `copy`" in failures["abi/copy.overlap"]
    assert statuses(tmp_path / "results.xml") == {
        "abi/copy.overlap": "failure",
        "abi/ordering.queues": "passed",
        "ops/add.f32": "passed",
        "ops/sub.f32": "passed",
        "ops/mul.f32": "failure",
    }
    texts = [
        failure.text for failure in ElementTree.parse(tmp_path / "results.xml").iter("failure")
    ]
    assert "<\\x01&\ufffd]]>" in texts[1]


def test_a_failure_that_no_case_has_alone_is_not_lost(planted):
    changes = {
        "loaded->kernel_count = ": "if (code->symbol_count > 1) abort();\nloaded->kernel_count = "
    }
    (message,) = planted(changes, *only("ops/add.f32", "ops/sub.f32")).values()
    assert "only together with 1 more in one artifact: the process crashed (Aborted)" in message
    assert message.endswith("-k ops/add.f32 -k ops/sub.f32\n")


def test_an_unusable_backend_fails_at_once(tmp_path):
    install(tmp_path, "broken")
    result = oarlock("backend", "test", "broken", "--junit", tmp_path / "r.xml", site=tmp_path)
    assert result.returncode == 1
    assert "cannot compile: the backend broken, from oarlock_broken 1.2, cannot" in result.stdout
    assert statuses(tmp_path / "r.xml") == {"setup/setup": "failure"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["none"], "no backend 'none' is installed; there are cpu, "),
        (["cpu", "-k", "add.f32", "-k", "nothing"], "no case matches 'nothing'"),
        (["cpu", "--junit", "/none/r.xml"], "there is no folder /none"),
    ],
)
def test_wrong_arguments_are_refused(arguments, message, capsys):
    assert main(["backend", "test", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_help_imports_no_compiler():
    result = run(sys.executable, "-X", "importtime", "-m", "oarlock", "backend", "test", "--help")
    assert "--junit" in result.stdout
    assert not re.search(r"\| +(mlir|numpy)$", result.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("target", "patterns"),
    [("cpu", ("abi/", *SOME, "models/generation")), ("simt:warp64", ("abi/copy", *SOME))],
)
def test_a_built_in_backend_passes_some_cases(target, patterns):
    result = oarlock("backend", "test", target, *only(*patterns))
    assert result.returncode == 0, result.stdout
    assert re.search(r"\nops +3 +0 +0\n", result.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "simt", "my_chip2"])
def test_a_backend_passes_the_whole_suite(target, site):
    result = oarlock("backend", "test", target, site=site)
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
def test_the_extensions_of_cuda_pass_on_the_stand_ins(tmp_path):
    stand_in.build_with_nccl(tmp_path)
    patterns = only("abi/collectives", "abi/borrowing", "abi/open", "abi/copy.overlap")
    places = {"LD_LIBRARY_PATH": str(tmp_path), "NCCL_STAND_IN_FOLDER": str(tmp_path)}
    result = oarlock("backend", "test", "cuda:sm_90", *patterns, "-v", **places)
    assert "cuda:sm_90: 9 passed, 0 failed, 0 unsupported" in result.stdout
