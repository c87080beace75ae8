"""`oarlock run`."""

from __future__ import annotations

import argparse
import warnings

from oarlock.cli.call import prepare_call
from oarlock.cli.destinations import check_output_file
from oarlock.cli.formatting import format_shape
from oarlock.cli.ranks import is_first_rank
from oarlock.cli.results import describe_results
from oarlock.files.npz import write_npz
from oarlock_runtime import Error


def execute(options: argparse.Namespace) -> None:
    if options.outputs and is_first_rank(options):
        check_output_file(options.outputs, options.artifact)
    call = prepare_call(options)
    required = [tensor for tensor in call.model.inputs if not tensor.optional]
    if required and not call.inputs:
        needs = ", ".join(f"{t.name} ({t.dtype} {format_shape(t.shape)})" for t in required)
        raise Error(f"the model needs {needs}\nGive --inputs FILE.npz, --text or --image.")
    outputs = call.model._run(call.inputs)
    if not is_first_rank(options):
        return
    if options.outputs:
        write_npz(options.outputs, outputs)
    if call.model._training:
        warnings.warn("the step's update is not kept; oarlock train keeps it", stacklevel=1)
    print("\n".join(describe_results(call, outputs)))
