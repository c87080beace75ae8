"""`oarlock opt`."""

import argparse

from oarlock.api import public_errors
from oarlock_compiler.opt import driver


def execute(options: argparse.Namespace) -> int:
    with public_errors():
        return driver.main(options.arguments)
