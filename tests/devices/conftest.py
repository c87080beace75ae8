"""A test that takes `driver` runs in its own process. It must break no rule and leak nothing."""

import inspect

import pytest
import stand_in
from isolation import Loader, run_isolated


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    return stand_in.Driver(stand_in.build(tmp_path_factory.mktemp("driver")))


@pytest.fixture
def load(tmp_path):
    return Loader(tmp_path / "model.oar")


def pytest_pyfunc_call(pyfuncitem):
    names = inspect.signature(pyfuncitem.obj).parameters
    if "driver" not in names:
        return None
    if problem := run_isolated(pyfuncitem.obj, {name: pyfuncitem.funcargs[name] for name in names}):
        pytest.fail(problem, pytrace=False)
    return True
