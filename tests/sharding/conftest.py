import functools

import pytest
from tiny_models import save_tiny

from oarlock.importing.request import Examples, Trust
from oarlock.importing.sources import import_model


@pytest.fixture(scope="module")
def imported(tmp_path_factory, request):
    """By its name in the test module's `MODELS`: the PyTorch model, its import and its folder."""

    @functools.cache
    def load(name):
        folder = tmp_path_factory.mktemp(name)
        model = save_tiny(request.module.MODELS[name], folder)
        return model, import_model(folder, Examples(), Trust()), folder

    return load
