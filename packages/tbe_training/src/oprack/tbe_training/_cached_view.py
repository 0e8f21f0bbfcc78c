"""Tensors over the host memory of cached tables, which stay right however long they are kept."""

import contextlib
import copy
import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ._cache import RowCache
from ._runtime.torch_internals import (
    WithoutPythonDispatch,
    make_subclass,
    no_torch_function,
    schema_of,
    tree_leaves,
    tree_map_only,
)


class CachedView(Tensor):
    """An op on it first has the cache write back the rows in it. A write also evicts them."""

    __torch_function__ = no_torch_function
    _cache: RowCache
    _stored: Tensor  # The whole buffer.

    @classmethod
    def over(cls, tensor: Tensor, cache: RowCache, stored: Tensor) -> "CachedView":
        with WithoutPythonDispatch():
            view = make_subclass(cls, tensor)
        view._cache, view._stored = cache, stored
        return view

    def _flush(self, evicts: bool) -> None:
        if self.numel() == 0:
            return
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride(), strict=True))
        begin = self.data_ptr() - self._stored.data_ptr()
        end, unit = begin + (last + 1) * self.itemsize, self._stored.itemsize
        self._cache.flush(evicts, begin // unit, -(-end // unit))

    def _as_it_stands(self) -> Tensor:
        self._flush(evicts=False)
        with WithoutPythonDispatch():
            plain = self.detach()
        return nn.Parameter(plain, self.requires_grad) if isinstance(self, nn.Parameter) else plain

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        # In inference mode, ops such as `to` arrive whole, and only their parts show if they copy.
        if op.is_view and (parts := op.decompose(*arguments, **keywords)) is not NotImplemented:
            return parts
        views = _views_in([arguments, keywords])
        with contextlib.ExitStack() as stack:
            if not op.is_view:
                written = {id(view) for view in _written(op, arguments, keywords)}
                for view in views:
                    stack.enter_context(view._cache.order)
                    view._flush(evicts=id(view) in written)
            with WithoutPythonDispatch():
                results = op(*arguments, **keywords)

        def kept_right(result: Tensor) -> Tensor:
            for view in views:
                if type(result) is Tensor and _shares_memory(result, view):
                    return CachedView.over(result, view._cache, view._stored)
            return result

        return tree_map_only(Tensor, kept_right, results)

    def as_subclass(self, cls: Any) -> Any:
        """TorchRec makes the tables' parameters in this way."""
        return _combined(cls).over(self, self._cache, self._stored)

    # These read the memory without an op.

    def tolist(self) -> Any:
        return self._as_it_stands().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_it_stands().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._as_it_stands(), memo)


@functools.cache
def _combined(cls: type) -> Any:
    if issubclass(CachedView, cls):
        return CachedView
    return cls if issubclass(cls, CachedView) else type(cls.__name__, (CachedView, cls), {})


def _views_in(values: Any) -> list[CachedView]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, CachedView)]


def _written(op: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[CachedView]:
    """Outside aten a schema may not say what it writes; those of the collectives do not."""
    given = [*arguments, *(keywords.get(a.name) for a in schema_of(op).arguments[len(arguments) :])]
    return _views_in(
        [
            value
            for value, argument in zip(given, schema_of(op).arguments, strict=True)
            if op.namespace != "aten" or (argument.alias_info and argument.alias_info.is_write)
        ]
    )


def _shares_memory(result: Tensor, view: Tensor) -> bool:
    if result.layout != view.layout or result.device != view.device:
        return False
    return result.untyped_storage().data_ptr() == view.untyped_storage().data_ptr()
