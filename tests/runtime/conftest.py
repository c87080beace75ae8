from collections.abc import Callable
from pathlib import Path

import pytest

import oarlock_runtime
from oarlock_compiler.artifact.plan import Contents


@pytest.fixture
def load(save: Callable[[Contents], Path]) -> Callable[..., oarlock_runtime.Model]:
    return lambda contents, **options: oarlock_runtime.load(save(contents), **options)
