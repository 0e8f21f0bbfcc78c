"""What a quantized layer gives to code that reads its `weight`."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from ._runtime.torch_internals import (
    make_wrapper_subclass,
    no_torch_function,
    schema_of,
    tree_leaves,
    tree_map_only,
)


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError(
        "the weight of a quantized layer can be read, but it cannot be changed and has no memory "
        "of its own; leave this layer out with the `filter` of quantize_model"
    )


class LazyWeight(Tensor):
    """A read-only float tensor that is computed only when an op needs its values.

    Many models read no more than its dtype, shape or device, on every call.
    """

    _compute: Callable[[], Tensor]
    _is_hf_initialized = True  # Or transformers would try to fill it with random values.
    __torch_function__ = no_torch_function

    @staticmethod
    def __new__(
        cls: Any,
        compute: Callable[[], Tensor],
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
    ) -> Any:
        weight: Any = make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        weight._compute = compute
        return weight

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, arguments: tuple[Any, ...] = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if op is torch.ops.aten.detach.default:
            (weight,) = arguments
            return cls(weight._compute, weight.shape, weight.dtype, weight.device)
        schema = schema_of(op).arguments
        given = dict(zip((each.name for each in schema), arguments, strict=False)) | keywords
        written = [
            given.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write
        ]
        if any(isinstance(each, cls) for each in tree_leaves(written)):
            _refuse()
        arguments, keywords = tree_map_only(
            cls, lambda weight: weight._compute(), (arguments, keywords)
        )
        return op(*arguments, **keywords)

    # These do not go through the dispatcher.
    data = property(Tensor.detach, _refuse)
    __setitem__ = data_ptr = _refuse

    def tolist(self) -> Any:
        return self._compute().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._compute().numpy(force=force)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._compute())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._compute().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._compute()
