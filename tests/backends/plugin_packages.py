"""Packages as pip would leave them, and the command line in a process that sees them."""

import os
import subprocess
import sys
from pathlib import Path

FROZEN = Path(__file__).with_name("abi_v1")


def build_old_plugin(library, *flags):
    library.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(
        ["cc", "-shared", "-fPIC", *flags, FROZEN / "plugin.c", "-o", library], check=True
    )
    return library


def install(site, name, source="raise ImportError('it was imported')", package=None):
    """Returns where its device library belongs."""
    package = package or f"oarlock_{name}"
    (folder := site / package).mkdir(parents=True, exist_ok=True)
    (folder / "__init__.py").write_text(source)
    (info := site / f"{package}-1.2.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.2\n")
    (info / "entry_points.txt").write_text(f"[oarlock.backends]\n{name} = {package}:Chosen\n")
    return folder / f"lib{name}_device.so"


def run(*command, site=None, folder=None, **variables):
    environment = os.environ | variables | ({"PYTHONPATH": str(site)} if site else {})
    return subprocess.run(
        list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True
    )


def oarlock(*arguments, **options):
    return run(sys.executable, "-m", "oarlock", *arguments, **options)
