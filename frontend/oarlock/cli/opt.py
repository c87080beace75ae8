"""`oarlock opt`."""

import argparse

from oarlock.api import public_errors
from oarlock_compiler import opt


def execute(options: argparse.Namespace) -> int:
    with public_errors():
        return opt.main(options.arguments)
