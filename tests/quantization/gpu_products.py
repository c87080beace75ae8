"""A program compiled for an emulated GPU, and the kernels that it multiplies codes with."""

import json
import re

import oarlock_runtime
from oarlock_compiler.artifact.writer import write_artifact
from oarlock_compiler.driver import pipeline

# Over the sum of the products' magnitudes. Each of a step's four FP8 wgmmas keeps 14 bits.
F32_SUMS, HOPPER_SUMS = 2e-6, 4 * 2.0**-13


class Built:
    def __init__(self, program, target, precision, folder):
        contents = pipeline.compile_program(program, target, precision=precision)
        write_artifact(contents, folder / "model.oar")
        self.run = oarlock_runtime.load(folder / "model.oar")
        self.weights = [weight.data for weight in contents.weights]
        summary = json.loads(contents.sections["summary"])
        self.remarks = {remark["message"] for remark in summary["remarks"]}
        text = pipeline.check_target(target).listing(program).replace("Factor::", "")
        self.variants = set(re.findall(r"\) scaled_matmul_\d+_(\w+)\(", text))
        # Each template, with the type that it multiplies.
        self.templates = set(re.findall(r"(\w+)_gemm<(?:Codes<)?(\w+)", text))
        self.tolerance = HOPPER_SUMS if ("wgmma_fp8", "e4m3") in self.templates else F32_SUMS
