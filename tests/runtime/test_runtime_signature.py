"""Nested arguments and results, as the "signature" section describes them."""

import json
from dataclasses import replace

import hand_built
import numpy as np
import pytest

from oarlock_runtime import Error

X = np.ones((2, 3), np.float32)
SIGNATURE = {
    "parameters": [
        {"name": "pair", "positional": True, "tree": {"tuple": [{"tensor": "x"}, {"constant": 1}]}},
        {"name": "sizes", "positional": True, "tree": {"constant": [2, float("nan")]}},
        {"name": "self", "positional": False, "tree": {"dict": [["shift", {"tensor": "shift"}]]}},
    ],
    "result": {"dict": [["z", {"list": [{"tensor": "y"}]}], [0, {"tuple": [{"constant": []}]}]]},
}


@pytest.fixture
def model(load):
    sections = {"signature": json.dumps(SIGNATURE).encode()}
    return load(replace(hand_built.affine(), sections=sections))


def test_the_result_is_nested_in_order(model):
    model((X, 1))[0][0].append("a change to an earlier result")
    result = model((X, 1))
    assert list(result) == ["z", 0]
    assert result[0] == ([],)
    assert isinstance(result["z"], list) and result["z"][0][0].tolist() == [24, 44, 64]


def test_arguments_go_by_position_or_by_name(model):
    assert model([X, 1], (2, float("nan")), self={"shift": 3 * X})["z"][0][0, 0] == 28
    assert model(self={"shift": None}, pair=(X, 1))["z"][0][0, 0] == 24
    assert model(self={}, pair=(X, 1))["z"][0][0, 0] == 24


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "input 'x' is missing"),
        ((X,), {}, "pair must be a tuple of length 2, not a value of type ndarray"),
        (((X,),), {}, "pair must be a tuple of length 2, not a tuple of length 1"),
        (((X, 2),), {}, r"pair\[1\] was fixed to 1 .* to pass 2"),
        (((X, X),), {}, r"pair\[1\] was fixed to 1"),
        (((X, 1), [2, 0.0]), {}, r"sizes was fixed to \[2, nan\]"),
        (((X, 1), None, {}), {}, "takes 2 positional arguments, not 3"),
        (((X, 1),), {"pair": (X, 1)}, "'pair' is given both by position and by name"),
        (((X, 1),), {"other": X}, "no parameter 'other'; its parameters are: pair, sizes, self"),
        (((X, 1),), {"self": X}, "self must be a dict"),
        (((X, 1),), {"self": {"shaft": X}}, "unexpected key 'shaft'"),
    ],
)
def test_wrong_arguments(model, args, kwargs, message):
    with pytest.raises(Error, match=message):
        model(*args, **kwargs)


@pytest.mark.parametrize(
    "section",
    [
        b"\xff",
        b"[]",
        b'{"parameters": [], "result": {"tensor": "absent"}}',
        b'{"parameters": [], "result": 3}',
    ],
)
def test_a_damaged_signature_is_refused(load, section):
    with pytest.raises(Error, match="signature is damaged"):
        load(replace(hand_built.affine(), sections={"signature": section}))
