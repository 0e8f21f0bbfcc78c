"""What a quantized layer gives to code that reads or writes its `weight`."""

import operator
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


def _whole(weight: Tensor) -> Tensor:
    return weight


class LazyWeight(Tensor):
    """A layer's float weight, or a view of it, which is computed only when an op needs its values.

    Many models read no more than its dtype, shape or device, on every call. A write first makes the
    layer a float layer, since codes would round a small change away.
    """

    _layer: Any
    _like: Tensor  # On the meta device.
    _view: Callable[[Tensor], Tensor]
    _is_hf_initialized = True  # Or transformers would try to fill it with random values.
    __torch_function__ = no_torch_function

    @staticmethod
    def __new__(
        cls: Any,
        layer: Any,
        like: Tensor,
        device: torch.device,
        view: Callable[[Tensor], Tensor] = _whole,
    ) -> Any:
        layout = like.shape, like.stride(), like.storage_offset()
        weight: Any = make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=device)
        weight._layer, weight._like, weight._view = layer, like, view
        return weight

    def _values(self, writable: bool = False) -> Tensor:
        layer = self._layer
        if writable and "weight" not in layer._parameters:
            layer._thaw()
        thawed = "weight" in layer._parameters
        return self._view(layer.weight.detach() if thawed else layer._float_weight())

    def _viewed(self, op: Callable[[Tensor], Any]) -> Any:
        def lazy(like: Tensor, pick: Callable[[Any], Tensor]) -> Tensor:
            return LazyWeight(self._layer, like, self.device, lambda w: pick(op(self._view(w))))

        if isinstance(found := op(self._like), Tensor):
            return lazy(found, _whole)
        return [lazy(like, operator.itemgetter(i)) for i, like in enumerate(found)]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, arguments: tuple[Any, ...] = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if op.is_view and isinstance(arguments[0], cls):
            # In inference mode, ops such as `to` arrive whole, and only their parts show a copy.
            if (parts := op.decompose(*arguments, **keywords)) is not NotImplemented:
                return parts
            return arguments[0]._viewed(lambda weight: op(weight, *arguments[1:], **keywords))
        schema = schema_of(op).arguments
        given = dict(zip((each.name for each in schema), arguments, strict=False)) | keywords
        written = [
            given.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write
        ]
        ours = [each for each in tree_leaves(written) if isinstance(each, cls)]
        for weight in ours:
            weight._values(writable=True)
        arguments, keywords = tree_map_only(cls, cls._values, (arguments, keywords))
        result = op(*arguments, **keywords)
        return ours[0] if ours and isinstance(result, Tensor) else result

    # These do not go through the dispatcher.

    def _replace(self, values: Tensor) -> None:
        self._values(writable=True)
        self._layer.weight.data = values._values() if isinstance(values, LazyWeight) else values

    data = property(Tensor.detach, _replace)

    def data_ptr(self) -> NoReturn:
        raise RuntimeError(
            "the weight of a quantized layer has no memory of its own; leave this layer out with "
            "the `filter` of quantize_model"
        )

    def tolist(self) -> Any:
        return self._values().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._values().numpy(force=force)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._values())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._values().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._values().clone()
