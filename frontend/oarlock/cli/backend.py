"""`oarlock backend`. The module named after an action carries it out."""

import argparse
import importlib


def execute(options: argparse.Namespace) -> int:
    action = importlib.import_module(f"oarlock.cli.backend_{options.action}")
    return action.execute(options) or 0
