"""No release breaks a program that was written against an earlier one."""

import json

import pytest
from api_snapshot import RECORD, breaks, current


def test_nothing_recorded_is_broken():
    assert breaks(json.loads(RECORD.read_text()), current()) == []


def test_everything_is_recorded():
    assert current() == json.loads(RECORD.read_text()), "run `ci/nox -s docs`"


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("a; b=1; *; c=2", True),
        ("a=0; b=1; d=3; c=2; **more", True),
        ("a; b=1; *; d=3; c=2", True),
        ("a; b=2; *; c=2", False),
        ("a; b; *; c=2", False),
        ("x; b=1; *; c=2", False),
        ("a; d=3; b=1; *; c=2", False),
        ("a; *; b=1; c=2", False),
        ("a; b=1", False),
        ("a; b=1; *; c=2; d", False),
    ],
)
def test_changes_to_a_signature(new, fits):
    assert (breaks({"f": "a; b=1; *; c=2"}, {"f": new}) == []) == fits


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("(Tensor a, int b=1, bool c=False) -> Tensor", True),
        ("(Tensor a, int? b=1) -> Tensor", True),
        ("(Tensor a, int b=2) -> Tensor", False),
        ("(Tensor x, int b=1) -> Tensor", False),
        ("(Tensor a, float b=1) -> Tensor", False),
        ("(Tensor(a!) a, int b=1) -> Tensor", False),
        ("(Tensor a, int b=1) -> Tensor[]", False),
        ("(Tensor a, Tensor c, int b=1) -> Tensor", False),
    ],
)
def test_changes_to_a_schema(new, fits):
    old = {"oprack::f": "oprack::f(Tensor a, int b=1) -> Tensor"}
    assert (breaks(old, {"oprack::f": f"oprack::f{new}"}) == []) == fits


def test_a_lost_name_or_a_renumbered_member_is_a_break():
    assert breaks({"f": "", "E.A": "value=1"}, {"E.A": "value=2"}) == [
        "f is gone",
        "E.A was (value=1) and is (value=2)",
    ]
