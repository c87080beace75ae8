"""The public surface is what surface/ records. `make surface` records additions."""

import re

import pytest
from c_surface import PREFIX
from record_surface import PARTS, Difference, recorded_lines

import oarlock
import oarlock_runtime
from oarlock_compiler import backend


@pytest.mark.parametrize("part", PARTS)
def test_the_surface_is_as_recorded(part):
    difference = Difference.between(part, recorded_lines(part), list(PARTS[part]()))
    if difference.broken or difference.added:
        pytest.fail(str(difference), pytrace=False)


def test_the_record_misses_no_name_in_a_header():
    public = re.compile(r"\b(?:oar|OAR)_\w*[^\W_]\b")
    declared = {
        name for path in PREFIX.glob("include/*") for name in public.findall(path.read_text())
    }
    assert declared == set(public.findall("\n".join(recorded_lines("c"))))


@pytest.mark.parametrize(
    "module", [oarlock, oarlock.fft, oarlock.masks, oarlock.optim, oarlock_runtime, backend]
)
def test_a_module_shows_only_its_public_names(module):
    assert {name for name in dir(module) if not name.startswith("_")} == set(module.__all__)


def test_an_object_has_no_attribute_that_the_record_misses():
    """The record is made from classes, which do not show what `__init__` sets."""
    x = oarlock.ones(3)
    artifact = oarlock.compile(oarlock.exp, (x,), inspection=False)
    artifact.save("model.oar")
    for item in (x, artifact, oarlock.load("model.oar"), oarlock.Pattern(abs), oarlock.jit(abs)):
        assert [name for name in vars(item) if not name.startswith("_")] == []


@pytest.mark.parametrize(
    ("kind", "maker"),
    [(oarlock.Artifact, "compile"), (oarlock.Model, "load"), (oarlock.Tensor, "asarray")],
)
def test_a_private_constructor_names_the_public_way(kind, maker):
    with pytest.raises(oarlock.Error, match=f"oarlock.{maker}"):
        kind("model.oar")


@pytest.mark.parametrize(
    ("old", "new", "breaks"),
    [
        ("(x, y=1)", "(x, y=1, z=2)", False),
        ("(x, *, y=1)", "(x, *, z=2, y=1)", False),
        ("(x, /, *, y=1)", "(x, y=1)", False),
        ("(x, y)", "(x, y=1)", False),
        ("(*x)", "(*x, y=1)", False),
        ("(x, y=1)", "(x)", True),
        ("(x, y=1)", "(x, y=2)", True),
        ("(x, y=1)", "(x, y)", True),
        ("(x, y=1)", "(x, z=1)", True),
        ("(x, y=1)", "(x, z=2, y=1)", True),
        ("(x, y=1)", "(x, *, y=1)", True),
        ("(x, y=1)", "(x, /, y=1)", True),
        ("(x, y=1)", "(x, y=1, *, z)", True),
        ("(x, *y)", "(x, z=1, *y)", True),
        ("(x)", "2(x)", True),
    ],
)
def test_a_signature_may_only_grow(old, new, breaks):
    difference = Difference.between("python", [f"oarlock.f{old}"], [f"oarlock.f{new}"])
    assert difference.broken == [f"oarlock.f{old}"] * breaks
    assert f"+ oarlock.f{new}" in str(difference)
    assert ("BROKEN" if breaks else "ADDED") in str(difference)


def test_only_a_new_api_version_lets_the_backend_api_lose_a_name():
    first, second = (f"oarlock_compiler.backend.API_VERSION = {number}" for number in (1, 2))
    assert "raise\nAPI_VERSION" in str(Difference.between("backend_api", [first, "x"], [first]))
    assert Difference.between("backend_api", [first, "x"], [second]).broken == []
