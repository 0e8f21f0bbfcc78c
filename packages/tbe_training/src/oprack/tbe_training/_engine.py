"""What torch's autograd engine can tell, or do for, the backward that is running."""

import enum
from collections.abc import Callable
from typing import Any

import torch

current_backward = torch._C._current_graph_task_id  # Its number, or -1 outside any.
at_end_of_backward = torch.autograd.Variable._execution_engine.queue_callback
wants_all_gradients: Callable[[], bool] = torch.autograd._is_checkpoint_valid


class Request(enum.Enum):
    """What the caller of the backward wants done with a leaf's gradient."""

    NOTHING = enum.auto()
    ACCUMULATE = enum.auto()
    RETURN = enum.auto()  # From `torch.autograd.grad`.


def request_for(node: Any) -> Request:
    try:
        return Request.ACCUMULATE if torch._C._will_engine_execute_node(node) else Request.NOTHING
    except RuntimeError:  # The engine's answer for a leaf that `torch.autograd.grad` was asked for.
        return Request.RETURN
