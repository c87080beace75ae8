"""A small bundle for simt, run away from the checkout by a Python that cannot import MLIR."""

import dataclasses
import json
import logging
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bundle_maker import assembly, primitives, programs
from gpu_bundle.cases import all_cases
from gpu_bundle.installation import Failure
from gpu_bundle.primitives import case_names
from oarlock_compiler.artifact.writer import write_artifact

STAND_IN = Path(__file__).parents[1] / "devices" / "stand_in.py"
CASES = {case.name: case for case in all_cases(is_small=True)}
HIDDEN = ("mlir", "llvm", "oarlock", "oarlock_compiler", "oarlock_dialects", "nanobind", "pytest")
# It insists on the options that the real one needs, and then runs the program.
SANITIZER = """#!/bin/sh
[ "$1 $3" = "--tool --error-exitcode" ] || exit 64
tool=$2 status=$4
shift 4
"$@" || exit
case $tool in
  memcheck) echo "========= ERROR SUMMARY: 0 errors" ;;
  racecheck) echo "========= Error: Race reported"; exit "$status" ;;
esac
"""


@dataclasses.dataclass
class Machine:
    folder: Path

    def run(self, *options, **environment):
        """Returns the ended process, and the results by name."""
        out = self.folder / "out"
        shutil.rmtree(out, ignore_errors=True)
        command = [sys.executable, "bundle/run.py", "--out", out, "--build", "build"]
        command += ["--seed", "0", "--patience", "10", "--deadline", "3000"]
        # Optimizing the runtime, or compiling with Inductor, would take most of the test's time.
        cheap = {"CMAKE_BUILD_TYPE": "None", "TORCH_COMPILE_DISABLE": "1"}
        environment = os.environ | cheap | {"PYTHONPATH": str(self.folder / "site")} | environment
        done = subprocess.run(
            [*command, *options], cwd=self.folder, env=environment, capture_output=True, text=True
        )
        assert (out / "results.json").exists(), done.stderr
        results = json.loads((out / "results.json").read_text())["results"]
        return done, {result["name"]: result for result in results}


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("machine")
    (folder / "site").mkdir()
    hiding = f"import sys\nsys.modules.update(dict.fromkeys({HIDDEN}))\n"
    (folder / "site" / "sitecustomize.py").write_text(hiding)
    return Machine(folder)


def problems(results):
    return {name: r["message"] for name, r in results.items() if r["status"] != "passed"}


def save_for_cuda(contents, path):
    """Only the stand-in driver runs this, since the module is still for the host."""
    plan = dataclasses.replace(contents.plan, device="cuda", architecture="sm_90a", features=())
    write_artifact(dataclasses.replace(contents, plan=plan), path)


@pytest.mark.slow
def test_the_whole_script(machine, monkeypatch):
    """It is one test, since the parts share a bundle and a build."""
    # Given pytest's handler, PyTorch takes a stack trace at each step of an export.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
    for_cuda = machine.folder / "for-cuda"
    for_cuda.mkdir()

    def save_for_both(contents, path):
        write_artifact(contents, path)
        save_for_cuda(contents, for_cuda / path.name)

    with monkeypatch.context() as patch:
        for module in (primitives, programs):
            patch.setattr(module, "write_artifact", save_for_both)
        assembly.make_bundle(machine.folder / "made", "simt", is_small=True)
    bundle = (machine.folder / "made").rename(machine.folder / "bundle")
    for case in CASES.values():
        assert "OAR_KERNEL" in (bundle / "artifacts" / f"{case.program.name}.cu").read_text()

    all_passes_on_simt(machine)
    shutil.copytree(for_cuda, bundle / "artifacts", dirs_exist_ok=True)
    plant_one_wrong_element(bundle / "artifacts", monkeypatch)
    manifest = json.loads((bundle / "manifest.json").read_text())
    (bundle / "manifest.json").write_text(json.dumps(manifest | {"device": "cuda"}))
    faults_are_reported_on_the_cuda_device(machine)


def all_passes_on_simt(machine):
    done, results = machine.run("--workers", "1")
    assert not problems(results)
    assert done.returncode == 0
    assert results.keys() == {"build/c", "build/python", "machine", *case_names(), *CASES}
    assert Path(results["build/python"]["figures"]["prefix"]).is_relative_to(machine.folder)
    assert done.stdout.endswith((machine.folder / "out" / "table.txt").read_text())
    assert done.stdout.splitlines()[-1].startswith(f"PASSED: {len(results)} of {len(results)}")
    assert "These times say nothing of a GPU" in done.stdout

    figures = results["timing/memory/add-f32"]["figures"]
    assert list(figures["seconds"]) == ["Oarlock", "copy", "torch.compile"]
    assert figures["speed"] == figures["seconds"]["copy"] / figures["seconds"]["Oarlock"]
    assert figures["bytes"] == 3 * 8 * 4096 * 4

    alone, whole = (results[f"timing/quantized/fp8-512{x}"]["figures"] for x in ("-alone", ""))
    assert list(alone["seconds"]) == ["Oarlock", "torch._scaled_mm", "Oarlock in bf16"]
    assert whole["speed"] == whole["seconds"]["Oarlock in bf16"] / whole["seconds"]["Oarlock"]
    assert re.search(r"fp8-512-alone .* 1250 TFLOP/s MISSED", done.stdout)
    assert re.search(r"fp8-512 .* 1\.40 (met|MISSED)", done.stdout)


def plant_one_wrong_element(artifacts, monkeypatch):
    def wrong(a, b):
        row, column = torch.arange(a.shape[0])[:, None], torch.arange(b.shape[1])
        return a @ b + ((row == 16) & (column == 64)) / 100

    program = dataclasses.replace(CASES["matmul/simt/f32-ragged"].program, source=wrong)
    monkeypatch.setattr(programs, "write_artifact", save_for_cuda)
    programs.compile_program(program, "simt", True, artifacts)


def faults_are_reported_on_the_cuda_device(machine):
    tools = machine.folder / "tools"
    tools.mkdir()
    subprocess.run([sys.executable, STAND_IN, tools], check=True)
    (tools / "compute-sanitizer").write_text(SANITIZER)
    (tools / "compute-sanitizer").chmod(0o755)
    chosen = ["primitive/*", "matmul/*-ragged", "matmul/wgmma/bf16*", "errors/*", "replay/host"]
    chosen += ["runtime/*", "sanitizer/*/rows-bf16", "timing/matmul/wgmma-bf16-4096"]
    done, results = machine.run(
        *["--workers", "2", "--torch-device", "cpu", "--only", *chosen],
        LD_LIBRARY_PATH=str(tools),
        PATH=f"{tools}:{os.environ['PATH']}",
    )
    failures = problems(results)
    assert failures.pop("matmul/simt/f32-ragged").startswith(
        "output0[17, 65]: 1 wrong; at [16, 64]"
    )
    assert "status 3: Error: Race reported" in failures.pop("sanitizer/racecheck/rows-bf16")
    assert "did not say that it found nothing" in failures.pop("sanitizer/synccheck/rows-bf16")
    assert not failures
    assert results["sanitizer/memcheck/rows-bf16"]["figures"]["sanitizer"] == "memcheck"
    assert list(results)[-1] == "timing/matmul/wgmma-bf16-4096"
    assert done.returncode == 1
    assert "\nmatmul/simt/f32-ragged failed: output0" in done.stdout
    assert done.stdout.splitlines()[-1].startswith(f"FAILED: {len(results) - 3} of {len(results)}")
    assert "artifacts/ragged-f32.cu: matmul_" in (machine.folder / "out" / "log.txt").read_text()


def test_a_case_that_misses_its_kernel_leaves_no_bundle(tmp_path, monkeypatch):
    case = dataclasses.replace(CASES["timing/memory/add-f32"], launches=["wgmma_64x64"])
    monkeypatch.setattr(assembly, "all_cases", lambda is_small: [case])
    with pytest.raises(Failure, match="add-f32 is to check wgmma_64x64, but launches only"):
        assembly.make_bundle(tmp_path / "bundle", "cuda", True, ["timing/*"])
    assert not list(tmp_path.iterdir())


def test_only_a_bundle_is_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(Failure, match="is no bundle"):
        assembly.make_bundle(tmp_path, "cuda", True)
    for name in ("add-f32", "row-sum-f32"):
        assembly.make_bundle(tmp_path / "bundle", "cuda", True, [f"timing/memory/{name}"])
    kept = {path.name for path in (tmp_path / "bundle" / "artifacts").iterdir()}
    assert kept == {"row-sum-f32.oar", "row-sum-f32.cu", "row-sum-f32.ptxas.log"}
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.slow
def test_the_full_bundle_is_small_enough(tmp_path):
    assert assembly.make_bundle(tmp_path / "bundle", "cuda", is_small=False) < 50e6
