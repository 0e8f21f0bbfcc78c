"""The checks of hostile conditions can fail."""

import ctypes
import types

import pytest
import torch

from oprack.testing.hostile import Hostile, is_refused
from oprack.testing.memory import assert_no_growth
from oprack.testing.tensors import finite_parts, poisoned_allocations


@pytest.mark.parametrize("count", [1, 100, 10**7])
def test_a_tensor_that_a_kernel_leaves_unwritten_is_poisoned(count):
    abi = ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so")
    one, size = ctypes.c_int64(1), ctypes.c_int64(count)
    handle, data = ctypes.c_void_p(), ctypes.c_void_p()
    kind = abi.aoti_torch_dtype_float32(), abi.aoti_torch_device_type_cpu(), -1
    with poisoned_allocations():
        shape = one, ctypes.byref(size), ctypes.byref(one)
        assert abi.aoti_torch_empty_strided(*shape, *kind, ctypes.byref(handle)) == 0
    abi.aoti_torch_get_data_ptr(handle, ctypes.byref(data))
    values = bytearray(ctypes.string_at(data, 4 * count))
    abi.aoti_torch_delete_tensor_object(handle)
    assert torch.frombuffer(values, dtype=torch.float32).isnan().all()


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


class Halving(Hostile):
    """Its "op" overlooks the sign of its input."""

    __test__ = False
    package = types.SimpleNamespace(check_errors=lambda: None)

    def call(self, x):
        return [x.abs() / 2]

    def reference(self, x):
        return x / 2


def test_a_damaged_call_that_is_accepted_must_match_the_reference():
    Halving().check_accepted((torch.tensor([1.0, torch.nan, torch.inf]),))
    with pytest.raises(AssertionError, match="not close"):
        Halving().check_accepted((torch.tensor([-1.0, torch.nan]),))


def test_what_is_not_finite_must_be_in_the_same_places():
    with pytest.raises(AssertionError, match="other places"):
        finite_parts([torch.tensor([1.0, torch.nan])], [torch.tensor([1.0, 0.0])])
