"""Writes a folder whose run.py checks and times Oarlock on an H100 that has no MLIR."""

import argparse
import sys
import time
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path)
    add("--device", choices=["cuda", "simt"], default="cuda", help="simt runs on this machine")
    add("--small", action="store_true", help="scale the sizes and the models down")
    add("--only", nargs="+", default=["*"], metavar="PATTERN", help="such as 'matmul/wgmma*'")
    arguments = parser.parse_args()

    start = time.monotonic()
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "primitives"))
    from bundle_maker.assembly import make_bundle
    from gpu_bundle.installation import Failure
    from oarlock_dialects.errors import CompileError

    try:
        size = make_bundle(arguments.folder, arguments.device, arguments.small, arguments.only)
    except (CompileError, Failure, OSError) as error:
        sys.exit(f"make_bundle.py: {error}")
    print(f"Wrote {arguments.folder}: {size / 1e6:.1f} MB in {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
