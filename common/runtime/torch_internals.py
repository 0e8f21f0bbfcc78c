"""All that oprack uses of torch's private interfaces. test_torch_internals.py tries each.

A name is looked up when it is imported from here, so a torch release that moves one breaks only
the wheels that need it.
"""

import operator
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling

PATHS = {
    # The dispatcher.
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "OpNamespace": "torch._ops:_OpNamespace",
    "all_op_names": "torch._C:_dispatch_get_all_op_names",
    "parse_schema": "torch._C:parse_schema",
    "in_transform": "torch._C:_are_functorch_transforms_active",  # Its tensors hide requires_grad.
    "in_jit_trace": "torch._C:_is_tracing",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    # Tensor subclasses.
    "make_wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    "make_subclass": "torch:Tensor._make_subclass",
    "WithoutPythonDispatch": "torch._C:_DisableTorchDispatch",
    "no_torch_function": "torch._C:_disabled_torch_function_impl",
    # Autograd.
    "BelowAutograd": "torch._C:_AutoDispatchBelowAutograd",
    "any_requires_grad": "torch._C:_any_requires_grad",
    "after_autograd_keys": "torch._C:_after_autograd_keyset",
    "any_autocast": "torch._C:_is_any_autocast_enabled",
    "forward_mode_is_enabled": "torch._C:_is_fwd_grad_enabled",
    # The backward that is running.
    "current_backward": "torch._C:_current_graph_task_id",  # Its number, or -1 outside any.
    "current_node": "torch._C:_current_autograd_node",
    "at_end_of_backward": "torch.autograd:Variable._execution_engine.queue_callback",
    "retains_graph": "torch._C:_autograd._get_current_graph_task_keep_graph",
    "wants_all_gradients": "torch.autograd:_is_checkpoint_valid",
    "will_execute": "torch._C:_will_engine_execute_node",
    # Benchmarks and tests.
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "keep_gpu_busy": "torch.cuda:_sleep",
    "scaled_mm": "torch:_scaled_mm",
    "int4pack_mm": "torch:_weight_int4pack_mm",
    "to_int4pack": "torch:_convert_weight_to_int4pack",
    "aot_autograd_config": "torch._functorch.config",
}


def __getattr__(name: str) -> Any:
    if name not in PATHS:
        raise AttributeError(name)
    try:
        return pkgutil.resolve_name(PATHS[name])
    except (AttributeError, ImportError) as error:
        message = f"oprack needs {PATHS[name]}, which torch {torch.__version__} lacks"
        raise ImportError(message) from error


kernel_of = operator.attrgetter("_op")  # What calling an op comes to, without its Python.
schema_of = operator.attrgetter("_schema")
version_of = operator.attrgetter("_version")  # It counts the writes to a tensor.
loss_scale_of = operator.attrgetter("_scale")  # Of a GradScaler, as a tensor.


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_traced() -> bool:
    """By torch.compile or torch.export, outside Dynamo, or by forward mode."""
    return is_compiling() or forward_ad._current_level >= 0


def shorten_function(function: Any) -> Callable[..., Any]:
    """Spare an autograd function the Python that torch puts before its two methods.

    Returns what its `apply` comes to outside `torch.func`.
    """
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply


def is_exporting() -> bool:
    """torch 2.11 traces `torch.compiler.is_exporting()` as always true, so Dynamo must run this."""
    return torch.compiler.is_exporting()


# As `torch.compiler.assume_constant_result` does, which would import all of Dynamo.
is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def decompose_in_export(op: Any, function: Callable[..., Any]) -> None:
    """torch.export keeps composite ops whole, and then cannot save arguments such as `str[][]`.

    It has no public way to opt out, so this answers its dispatch with the decomposition. Should a
    torch release stop asking, `run_decompositions()` before saving does the same.
    """
    if usual := getattr(op, "_get_dispatch", None):
        op._get_dispatch = lambda key: function if key.name == "PreDispatch" else usual(key)


def add_to_namespace(namespace: Any, name: str, op: Any) -> None:
    setattr(namespace, name, op)
    namespace._dir.append(name)


def overflows_of(scaler: Any, owner: str) -> dict[torch.device, torch.Tensor]:
    """The flags by device that lower a GradScaler's scale at its next `update`."""
    return scaler._per_optimizer_states[owner]["found_inf_per_device"]


def wrap_unscale(scaler_class: Any, wrap: Callable[[Any], Any]) -> None:
    """Replace the method `(self, optimizer, inverse scale, flag, allow_fp16) -> flags`."""
    scaler_class._unscale_grads_ = wrap(scaler_class._unscale_grads_)
