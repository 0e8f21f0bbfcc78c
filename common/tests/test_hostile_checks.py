"""The checks of hostile conditions can fail."""

import ctypes
import types

import pytest

from oprack.testing.hostile import is_refused
from oprack.testing.memory import assert_no_growth


def test_the_smallest_leak_is_found():
    assert_no_growth(lambda: bytes(1000), "cpu")
    malloc = ctypes.CDLL(None).malloc
    with pytest.raises(AssertionError):
        assert_no_growth(lambda: malloc(1), "cpu")


def test_an_error_must_name_its_op():
    def raising(message):
        raise RuntimeError(message)

    package = types.SimpleNamespace(check_errors=lambda: None, Tables=None)
    assert not is_refused(lambda: None, package, "x")
    assert is_refused(lambda: raising("Tables: x is too long"), package, "x")
    with pytest.raises(AssertionError, match="unclear error"):
        is_refused(lambda: raising("index out of range"), package, "x")
