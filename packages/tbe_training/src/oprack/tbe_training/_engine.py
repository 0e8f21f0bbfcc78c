"""What torch's autograd engine can tell of the backward that is running."""

import enum
from typing import Any

from ._runtime.torch_internals import will_execute


class Request(enum.Enum):
    """What the caller of the backward wants done with a leaf's gradient."""

    NOTHING = enum.auto()
    ACCUMULATE = enum.auto()
    RETURN = enum.auto()  # From `torch.autograd.grad`.


def request_for(node: Any) -> Request:
    try:
        return Request.ACCUMULATE if will_execute(node) else Request.NOTHING
    except RuntimeError:  # The engine's answer for a leaf that `torch.autograd.grad` was asked for.
        return Request.RETURN
