"""Where device libraries are found, where they are not, and which tables are accepted."""

import hashlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hand_built import affine
from plugin_packages import FROZEN, build_old_plugin, install, oarlock, run

from oarlock_compiler.artifact.plan import (
    Buffer,
    Contents,
    Copy,
    EntryPoint,
    Launch,
    Plan,
    TensorSpec,
)
from oarlock_compiler.artifact.writer import write_artifact
from oarlock_runtime import Error, load

RUNTIME = Path(__file__).parents[2] / "runtime"
OAR_RUN = Path(sys.executable).with_name("oar-run")
X = np.array([10, 20, 30], np.uint8)


def save(path, device="old"):
    given, middle, result = (Buffer(space, 0, 0, 3) for space in ("input", "arena", "output"))
    steps = (Launch(0, (given, middle), (1,), 3, 1, 0, "layer"), Copy(middle, result))
    x, y = (TensorSpec(name, "uint8", (3,)) for name in "xy")
    entry = EntryPoint("forward", (), (x,), (y,), 3, steps)
    plan = Plan("old", device, "first", (), ("increase",), (), (), (entry,))
    write_artifact(Contents(plan, b"code", [], {}), path)
    return path


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build_old_plugin(tmp_path_factory.mktemp("a:1") / "libold_device.so")


@pytest.fixture
def artifact(tmp_path):
    return save(tmp_path / "model.oar")


@pytest.fixture
def site(tmp_path, library, monkeypatch):
    shutil.copy(library, install(tmp_path / "site", "old"))
    monkeypatch.syspath_prepend(tmp_path / "site")
    return tmp_path / "site"


def test_the_copy_of_version_1_never_changes():
    digest = hashlib.sha256((FROZEN / "oarlock_device.h").read_bytes()).hexdigest()
    assert digest == "f99f65a05839039f89c25d40beca322387efd4f9019aef0e97810a13bad64fcb"


def test_a_plug_in_for_version_1_loads_and_runs(artifact, library):
    model = load(artifact, str(library))
    assert model(X).tolist() == [11, 21, 31]
    assert model._profile(X) == [("increase", "layer", 0.25)]


def test_a_runtime_whose_tables_have_grown_takes_it_too(tmp_path, library):
    header = (RUNTIME / "include/oarlock_device.h").read_text()
    grown, count = re.subn(r"\} oar_device_(api|timing);", r"void *later[4];\n\g<0>", header)
    assert count == 2
    (tmp_path / "oarlock_device.h").write_text(grown)
    (tmp_path / "main.c").write_text("""
        #include "driver.h"
        const oar_device_api oar_cpu_device, oar_cuda_device, oar_simt_device;
        int main(int count, char **words) {
          oar_driver driver = {0};
          return oar_driver_find(words[1], "old", &driver, NULL) != OAR_OK || !driver.timing;
        }""")
    folders = [
        f"-I{path}" for path in (tmp_path, *(RUNTIME / f for f in ("include", "src", "devices")))
    ]
    sources = [tmp_path / "main.c", RUNTIME / "src/device_tables.c", RUNTIME / "src/error.c"]
    subprocess.run(["cc", *folders, *sources, "-ldl", "-o", tmp_path / "find"], check=True)
    assert run(tmp_path / "find", library).returncode == 0
    assert run(tmp_path / "find", tmp_path / "none.so").returncode == 1


def test_an_installed_backend_is_found_without_importing_it(artifact, site):
    script = f"""
import sys, numpy, oarlock
print(oarlock.load({str(artifact)!r})(numpy.zeros(3, "uint8")))
print([name for name in ("mlir", "oarlock_compiler", "oarlock_old") if name in sys.modules])"""
    result = run(sys.executable, "-c", script, site=site)
    assert (result.stdout, result.stderr) == ("[1 1 1]\n[]\n", "")


def test_a_built_in_device_searches_no_package(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "oarlock_runtime._plugins", raising=False)
    write_artifact(affine(), tmp_path / "cpu.oar")
    load(tmp_path / "cpu.oar")
    assert "oarlock_runtime._plugins" not in sys.modules


def test_a_number_chooses_the_device(artifact, site, library, monkeypatch):
    monkeypatch.chdir(library.parent)
    choices = ("old", "old:2", f"{library}:1", "./libold_device.so:2", Path("libold_device.so"))
    assert [load(artifact, choice)(X)[0] for choice in choices] == [11, 13, 12, 13, 11]
    with pytest.raises(Error, match="the machine has three chips"):
        load(artifact, "old:3")
    with pytest.raises(Error, match="must be 'old', or 'old:' and a number"):
        load(artifact, "old:x")


def test_the_commands_take_a_device(artifact, site, library, tmp_path):
    np.savez(tmp_path / "in.npz", x=X)
    files = [artifact, "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz"]
    assert run(OAR_RUN, *files, "--device", f"{library}:1").returncode == 0
    assert np.load(tmp_path / "out.npz")["y"].tolist() == [12, 22, 32]
    assert oarlock("run", *files, "--device", "old:2", site=site).returncode == 0
    assert np.load(tmp_path / "out.npz")["y"].tolist() == [13, 23, 33]
    refused = run(OAR_RUN, *files, site=site)
    assert refused.returncode == 1
    assert "no device 'old'; give the path of its plug-in" in refused.stderr


def test_nothing_is_loaded_from_the_artifact_the_working_folder_or_a_search_path(tmp_path, library):
    here, trace = tmp_path / "here", tmp_path / "trace"
    shutil.copy(library, install(here, "old", source=""))
    for name in ("libold_device.so", "old"):
        shutil.copy(library, here / name)
    names = ["old", "libold_device.so", "./libold_device.so", str(library), "../here/old", "*"]
    attempts = [(str(save(here / f"{n}.oar", name)), None) for n, name in enumerate(names)]
    attempts.append((attempts[0][0], "libold_device.so"))
    script = f"""
import oarlock_runtime
for path, device in {attempts!r}:
    try:
        oarlock_runtime.load(path, device)
    except oarlock_runtime.Error as error:
        print(error)"""
    places = {"folder": here, "LD_LIBRARY_PATH": str(here), "PLUGIN_TRACE": str(trace)}
    printed = run(sys.executable, "-c", script, site=".", **places).stdout
    assert printed.count("no installed backend has that name") == len(attempts)
    for path, device in attempts:
        result = run(OAR_RUN, path, *(["--device", device] if device else []), **places)
        assert "this runtime has no device" in result.stderr
    assert not trace.exists()
    run(OAR_RUN, attempts[0][0], "--device", "./libold_device.so", **places)
    assert trace.exists()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("-Doar_device_plugin=other", "undefined symbol: oar_device_plugin"),
        ("-DFAULT=api.abi_major = 2", "has ABI version 2, but this runtime has version 1"),
        ("-DFAULT=api.struct_size -= 8", "struct_size is 136, and version 1.0 has 144 bytes"),
        ("-DFAULT=api.download = NULL", "incomplete table: its 'download' is not set"),
        ("-DFAULT=return NULL", "returns no table"),
        ("-DFAULT=timing.timed_launch = NULL", "table of timing: its 'timed_launch' is not set"),
        ("-DFAULT=timing.extension.struct_size = 24", "its 'struct_size' is too small"),
        ("-DFAULT=timing.extension.next = &timing.extension", "extensions .* never end"),
        ("-DFAULT=", "for the device 'bad', not for 'old'"),
        (None, "only compiles: its package, oarlock_bad, has no device library .*libbad_device.so"),
    ],
)
def test_a_faulty_library_is_refused_and_harms_no_other(artifact, site, tmp_path, flag, message):
    place = install(site, "bad")
    if flag:
        build_old_plugin(place, flag.replace("=timing", '=api.name = "bad", timing'))
    with pytest.raises(Error, match=message):
        load(save(tmp_path / "bad.oar", "bad"))
    assert load(artifact)(X).tolist() == [11, 21, 31]


def test_a_longer_table_of_a_newer_minor_version_is_accepted(artifact, tmp_path):
    flag = "-DFAULT=api.abi_minor = 7, api.struct_size += 64"
    assert load(artifact, build_old_plugin(tmp_path / "newer.so", flag))(X)[0] == 11


def test_damaged_metadata_of_another_package_does_no_harm(artifact, site):
    install(site, "other")
    (site / "oarlock_other-1.2.dist-info/entry_points.txt").write_text("[oarlock.backends]\n???")
    assert load(artifact)(X)[0] == 11


def test_two_packages_cannot_share_a_name(artifact, site):
    install(site, "old", package="rival")
    with pytest.raises(Error, match="claimed by oarlock_old and rival"):
        load(artifact)


def test_the_list_says_why_each_backend_is_unusable(site):
    def backend(body):
        return (
            "from oarlock_compiler.backend import Backend, Chip, CompileError\n"
            "class Chosen(Backend):\n"
            "    'A chip.'\n"
            "    api_version = 1\n"
            "    stages = listing = binary = None\n"
            "    def chip(self): return Chip(warp_size=8, memories={'near': 2000})\n"
            f"    {body}\n"
        )

    install(site, "future", backend("api_version = 2"))
    install(site, "toolless", backend("def require_tools(self): raise CompileError('no chipcc')"))
    install(site, "aborts", "import os; os.write(2, b'last words'); os.abort()")
    build_old_plugin(install(site, "crashes", backend("")), "-DFAULT=*(volatile int *)0 = 0")
    result = oarlock("backend", "list", site=site)
    assert (result.returncode, result.stderr) == (0, "")
    blocks = {
        re.match(r"\w+", block)[0]: " ".join(block.split()) for block in result.stdout.split("\n\n")
    }
    for name, parts in {
        "cpu": ["package oarlock ", "compiles yes runs yes"],
        "cuda": ["warps of 32", "compiles yes"],
        "old": ["oarlock_old 1.2", "ImportError: it was imported", "libold_device.so", "runs yes"],
        "future": ["compiles no: ", "has api_version 2"],
        "toolless": ["compiles no: no chipcc", "runs no: ", "has no device library"],
        "aborts": ["crashed (Aborted) while importing the backend", "last words"],
        "crashes": [
            "crashes: A chip.",
            "warps of 8; 2.0 kB of near",
            "compiles yes runs no: the process crashed (Segmentation fault) while loading",
        ],
    }.items():
        for part in parts:
            assert part in blocks[name]
