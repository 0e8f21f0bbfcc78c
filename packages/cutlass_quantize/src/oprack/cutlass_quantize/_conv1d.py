"""What transformers' `Conv1D` becomes. Adapters know by that class that a weight is transposed."""

from transformers.pytorch_utils import Conv1D

from ._formats import _Fp8Blocks, _Fp8Rows, _Int4Groups, _Int8Rows


class _Transposed(Conv1D):
    def __repr__(self) -> str:
        return type(self).__name__ + super().__repr__().removeprefix("Conv1D")


class Fp8Conv1D(_Fp8Rows, _Transposed):  # type: ignore[misc]
    _transposed = True


class BlockFp8Conv1D(_Fp8Blocks, _Transposed):  # type: ignore[misc]
    _transposed = True


class Int8Conv1D(_Int8Rows, _Transposed):  # type: ignore[misc]
    _transposed = True


class Int4Conv1D(_Int4Groups, _Transposed):  # type: ignore[misc]
    _transposed = True


CLASSES = {cls.format: cls for cls in (Fp8Conv1D, BlockFp8Conv1D, Int8Conv1D, Int4Conv1D)}
