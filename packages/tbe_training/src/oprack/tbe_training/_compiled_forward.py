"""The forward of cached tables under torch.compile, as one op that runs the cache's Python."""

from typing import Any

import torch
from torch import Tensor

from ._arguments import Batch, ForwardOptions, Tables
from ._fakes import forward_results, split_groups
from ._fused import by_handle
from ._runtime import library, ops
from ._runtime.torch_internals import schema_of


def _forward(handle: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    _, batch, options = split_groups(arguments, Tables, Batch, ForwardOptions)
    module: Any = by_handle[int(handle)].module()
    return module._checked_cache().lookup(module._tables(), batch, options)


_plain_arguments = str(schema_of(ops._tbe_forward.default)).partition("(")[2]
library.define(
    f"_tbe_compiled_cached_forward(Tensor handle, {_plain_arguments}",
    tags=[torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe],
)
library.impl("_tbe_compiled_cached_forward", _forward, "CompositeExplicitAutograd")
torch.library.register_fake(
    "oprack::_tbe_compiled_cached_forward",
    lambda handle, *arguments: forward_results(*arguments),
    lib=library,
)
compiled_cached_forward = ops._tbe_compiled_cached_forward.default
