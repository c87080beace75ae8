import itertools
from collections.abc import Callable
from pathlib import Path

import pytest

import oarlock_runtime
from oarlock_compiler.artifact.plan import Contents
from oarlock_compiler.artifact.writer import write_artifact


@pytest.fixture
def save(tmp_path: Path) -> Callable[[Contents], Path]:
    numbers = itertools.count()

    def write(contents: Contents) -> Path:
        path = tmp_path / f"model{next(numbers)}.oar"
        write_artifact(contents, path)
        return path

    return write


@pytest.fixture
def load(save: Callable[[Contents], Path]) -> Callable[..., oarlock_runtime.Model]:
    return lambda contents, **options: oarlock_runtime.load(save(contents), **options)
