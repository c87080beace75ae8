"""`oarlock backend new`."""

from __future__ import annotations

import argparse
import os
import re
import tempfile
from pathlib import Path

from oarlock_compiler.backend.registry import installed_backends, package_of
from oarlock_runtime import Error

_TEMPLATE = Path(__file__).parents[1] / "backend_template"
_NAME = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)*")
_LONGEST_NAME = 32
_OWN_PACKAGES = ("compiler", "dialects", "runtime")


def execute(options: argparse.Namespace) -> None:
    name: str = options.name
    _check_name(name)
    if os.path.lexists(name):
        raise Error(f"cannot create the folder {name}: it exists")
    try:
        with tempfile.TemporaryDirectory(prefix=".oarlock-", dir=".") as private:
            _write_package(name, draft := Path(private, name))
            draft.rename(name)
    except OSError as error:
        raise Error(f"cannot create the folder {name}: {error.strerror}") from None
    print(
        f"Wrote {name}/, whose README.md says where to start. To install and test it:\n"
        "  pip install scikit-build-core\n"
        f"  pip install --no-build-isolation --no-deps --editable ./{name}\n"
        f"  oarlock backend test {name}"
    )


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name) or len(name) > _LONGEST_NAME:
        raise Error(
            f"{name!r:.80} cannot name a backend. Use up to {_LONGEST_NAME} lower-case letters and "
            "digits, a letter first, with single underscores between words, as in my_chip2"
        )
    if name in _OWN_PACKAGES:
        raise Error(f"the name {name} is taken: oarlock_{name} is a package of Oarlock's own")
    if claims := installed_backends().get(name):
        raise Error(f"the name {name} is taken by a backend of {package_of(claims[0])}")


def _write_package(name: str, folder: Path) -> None:
    words = {
        "@NAME@": name,
        "@FLAG@": name.replace("_", "-"),
        "@CLASS@": "".join(map(str.capitalize, name.split("_"))),
    }
    for source in _TEMPLATE.rglob("*.in"):
        first, *rest = source.relative_to(_TEMPLATE).with_suffix("").parts
        destination = folder.joinpath(f"oarlock_{name}" if first == "package" else first, *rest)
        text = source.read_text(encoding="utf-8")
        for placeholder, word in words.items():
            text = text.replace(placeholder, word)
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.write_text(text, encoding="utf-8")
