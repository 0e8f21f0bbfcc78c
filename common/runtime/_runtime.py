"""Loads a wheel's kernel library and registers the Python side of its ops.

Every op wheel links this one file into its own package, so wheels share no installed file.
"""

import ctypes
import importlib
import warnings
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn, TypeVar

import torch
from torch._library import autograd as op_autograd
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

_FOLDER = Path(__file__).parent
DISTRIBUTION = "oprack-" + _FOLDER.name.replace("_", "-")

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 11):
    raise ImportError(f"{DISTRIBUTION} needs torch 2.11 or later, not {torch.__version__}")
try:
    _kernels = ctypes.CDLL(str(_FOLDER / "libkernels.so"))
except OSError as error:
    raise ImportError(f"{DISTRIBUTION} cannot load its kernels ({error}); reinstall it") from error
_kernels.oprack_used_gpus.restype = ctypes.c_uint64
_kernels.oprack_take_record.restype = ctypes.c_bool
_kernels.oprack_take_record.argtypes = [ctypes.c_bool, ctypes.c_char_p, ctypes.c_int]

library = torch.library.Library("oprack", "FRAGMENT")
ops = torch.ops.oprack


def native() -> ModuleType:
    """The wheel's pybind11 module, with its build facts and launch planners."""
    return importlib.import_module("._native", __package__)


def build_info() -> dict[str, Any]:
    """Return the wheel's `version`, its `cuda` release (None if CPU-only) and `architectures`."""
    facts = native()
    return {
        "version": metadata.version(DISTRIBUTION),
        "cuda": facts.cuda_version or None,
        "architectures": [f"sm_{name}" for name in facts.architectures.split(",") if name],
    }


def check_errors() -> None:
    """Wait for the GPU, then raise and clear any bad input that this wheel's kernels recorded.

    Ordinary calls raise such a record too, once they find it. CUDA graph replays make no calls,
    so use this after them.
    """
    used = _kernels.oprack_used_gpus()
    for device in range(used.bit_length()):
        if used >> device & 1:
            torch.cuda.synchronize(device)
    text = ctypes.create_string_buffer(1024)
    if _kernels.oprack_take_record(True, text, len(text)):
        warnings.warn(text.value.decode(), stacklevel=2)
    if _kernels.oprack_take_record(False, text, len(text)):
        raise RuntimeError(text.value.decode())


# Looking these up on each call would cost as much as calling them.
_is_compiling = torch.compiler.is_compiling
_in_transform = torch._C._are_functorch_transforms_active  # Its tensors hide `requires_grad`.
_grad_enabled, _any_requires_grad = torch.is_grad_enabled, torch._C._any_requires_grad
_BelowAutograd = torch._C._AutoDispatchBelowAutograd


def refuse_forward_mode(name: str, *arguments: Any) -> None:
    """Raise if an argument carries a tangent, which torch would drop without a word."""
    if forward_ad._current_level < 0:
        return
    for leaf in torch.utils._pytree.tree_leaves(arguments):
        if isinstance(leaf, torch.Tensor) and forward_ad.unpack_dual(leaf).tangent is not None:
            raise NotImplementedError(f"{name} does not support forward-mode differentiation")


def call(op: Any, *arguments: Any) -> Any:
    """Call an op, skipping its autograd kernel when that would have nothing to do.

    That kernel is Python, and costs more host time than all the rest of a call.
    """
    traced = _is_compiling() or _in_transform() or forward_ad._current_level >= 0
    if traced or (_grad_enabled() and _any_requires_grad(*arguments)):
        return op(*arguments)
    with _BelowAutograd():
        return op._op(*arguments)


class _QuickPacket(torch._ops.OpOverloadPacket):
    """Does for callers of `torch.ops.oprack.<name>` what `call` does."""

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        tracks = _grad_enabled() and _any_requires_grad(*arguments, **keywords)
        if tracks or _is_compiling() or _in_transform() or forward_ad._current_level >= 0:
            return self._op(*arguments, **keywords)
        with _BelowAutograd():
            return self._op(*arguments, **keywords)


def fake(name: str) -> Callable[[Function], Function]:
    """Register the decorated function as the op's fake and meta kernel."""

    def register(function: Function) -> Function:
        def checked(*arguments: Any) -> Any:
            # One meta tensor brings a call here, where it would quietly do nothing to the others.
            leaves = torch.utils._pytree.tree_leaves(arguments)
            devices = {str(leaf.device) for leaf in leaves if isinstance(leaf, torch.Tensor)}
            if len(devices) > 1:
                raise RuntimeError(f"{name}: its tensors are on {' and '.join(sorted(devices))}")
            try:
                return function(*arguments)
            except (IndexError, ValueError, ZeroDivisionError) as error:
                raise RuntimeError(f"{name}: the sizes of its arguments do not fit") from error

        torch.library.register_fake(f"oprack::{name}", checked, lib=library)
        return function

    return register


def rows_like(tensor: torch.Tensor, rows: int | None) -> torch.Tensor:
    """For fake kernels: `tensor` with another first size, which depends on the data if None."""
    size = torch.library.get_ctx().new_dynamic_size() if rows is None else rows
    return tensor.new_empty((size, *tensor.shape[1:]))


def gradient(
    name: str, backward: Callable[..., Any], setup: Callable[..., None] | None = None
) -> None:
    """Register the op's gradient, as `torch.library.register_autograd` takes it.

    This builds the same kernel as that function does, and adds a refusal of forward mode.
    """
    kernel = op_autograd.make_autograd_impl(
        getattr(ops, name).default, op_autograd.Info(backward, setup)
    )

    def with_autograd(*arguments: Any, **keywords: Any) -> Any:
        if forward_ad._current_level >= 0:
            refuse_forward_mode(name, arguments)
        return kernel(*arguments, **keywords)

    library.impl(name, with_autograd, "Autograd", with_keyset=True)
    getattr(ops, name).__class__ = _QuickPacket


def by_position(ctx: Any, gradients: dict[int, Any]) -> tuple[Any, ...]:
    """What a backward returns: `gradients` at their arguments' positions, and None elsewhere."""
    return tuple(
        gradients.get(i, [None] * len(needed) if isinstance(needed, list) else None)
        for i, needed in enumerate(ctx.needs_input_grad)
    )


def no_gradient(name: str, advice: str) -> None:
    """Make a gradient through the op an error; torch's default would only warn."""

    def backward(*_: Any) -> NoReturn:
        raise RuntimeError(f"{name} is not differentiable; {advice}")

    gradient(name, backward)


def in_place(op: Any, position: int, advice: str) -> Callable[..., None]:
    """Register an op that returns nothing and changes the argument at `position`.

    Autograd learns of the change, and a gradient through it is an error; `register_autograd`
    refuses such ops. Returns the quickest way to call it.
    """
    name = op.name().removeprefix("oprack::")

    class Change(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, target: torch.Tensor, *others: Any) -> torch.Tensor:
            with _BelowAutograd():
                op(*others[:position], target, *others[position:])
            ctx.mark_dirty(target)
            return target

        @staticmethod
        def backward(*_: Any) -> NoReturn:
            raise RuntimeError(f"{name} is not differentiable; {advice}")

    change: Callable[..., Any] = Change.apply

    def with_autograd(*arguments: Any) -> None:
        if forward_ad._current_level >= 0:
            refuse_forward_mode(name, arguments)
        if _grad_enabled() and _any_requires_grad(*arguments):
            # A changed view must be the first input.
            change(arguments[position], *arguments[:position], *arguments[position + 1 :])
            return
        with _BelowAutograd():
            op._op(*arguments)
        torch.autograd.graph.increment_version(arguments[position])

    def run(*arguments: Any) -> None:
        (op if _is_compiling() or _in_transform() else with_autograd)(*arguments)

    library.impl(name, with_autograd, "Autograd")
    fake(name)(lambda *_: None)
    return run


def define_op(schema: str, function: Callable[..., Any]) -> None:
    """Define an op that `function` composes from others, taking its gradient from them."""
    name = library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    library.impl(name, function, "CompositeImplicitAutograd")

    # torch.export keeps composite ops whole, and then cannot save arguments such as `str[][]`. It
    # has no public way to opt out, so answer its dispatch with the decomposition. Should a torch
    # release stop asking, `run_decompositions()` before saving does the same.
    op = getattr(ops, name).default
    if usual := getattr(op, "_get_dispatch", None):
        op._get_dispatch = lambda key: function if key.name == "PreDispatch" else usual(key)
