import itertools

import pytest

from oarlock_compiler.artifact.writer import write_artifact


@pytest.fixture
def save(tmp_path):
    numbers = itertools.count()

    def write(contents):
        path = tmp_path / f"model{next(numbers)}.oar"
        write_artifact(contents, path)
        return path

    return write
