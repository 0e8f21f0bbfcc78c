"""An op and its gradient formula as a `torch.autograd.Function`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import has_torch_function

from .torch_internals import (
    BelowAutograd,
    any_requires_grad,
    in_jit_trace,
    in_transform,
    kernel_of,
    schema_of,
    shorten_function,
)

Arguments = tuple[Any, ...]
_TENSORS = torch.ListType.ofTensors()


class Recorder:
    """Runs one op so that autograd records it.

    The function's inputs are the op's arguments. Autograd does not look into a list, so the tensors
    of each list that needs a gradient follow them.
    """

    def __init__(
        self, op: Any, backward: Callable[..., Any], setup: Callable[..., None] | None
    ) -> None:
        schema, kernel = schema_of(op), kernel_of(op)
        types = [argument.type for argument in schema.arguments]
        self.defaults = tuple(argument.default_value for argument in schema.arguments)
        self.lists = [i for i, kind in enumerate(types) if isinstance(kind, torch.ListType)]
        self.tensor_lists = [i for i in self.lists if types[i] == _TENSORS]
        self.returns_list = returns_list = [each.type for each in schema.returns] == [_TENSORS]
        self.formula, count = backward, len(types)
        # A call with so many arguments needs nothing done to them, or to its result.
        self.plain_count = None if self.lists or returns_list else count

        def forward(ctx: Any, *inputs: Any) -> Any:
            arguments = inputs[:count]
            if len(inputs) > count:
                ctx.list_lengths = {i: len(arguments[i]) for i in self._tracked_lists(arguments)}
            guard = BelowAutograd()
            try:
                result = kernel(*arguments)
            finally:
                del guard
            if setup:
                setup(ctx, arguments, result)
            return tuple(result) if returns_list else result

        def run_formula(ctx: Any, *grads: Any) -> Any:
            if returns_list:
                grads = (list(grads),)
            if len(ctx.needs_input_grad) == count:
                return backward(ctx, *grads)
            return self._backward_to_lists(ctx, grads)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(run_formula)}
        self.function: Any = type(op.name().split("::")[1], (torch.autograd.Function,), methods)
        self.apply = shorten_function(self.function)

    def from_python(self, arguments: Arguments) -> Any:
        """For a call that has not been through the dispatcher; NotImplemented if it has to be."""
        if has_torch_function(arguments) or in_transform() or in_jit_trace():
            return NotImplemented
        if len(arguments) == self.plain_count:
            return self.apply(*arguments)
        if len(arguments) > len(self.defaults):
            return NotImplemented
        inputs = [*arguments, *self.defaults[len(arguments) :]]
        for i in self.lists:
            if not isinstance(inputs[i], (list, tuple)) or has_torch_function(inputs[i]):
                return NotImplemented
            inputs[i] = [*inputs[i]]  # The caller may change its own before the backward.
        return self._record(self.apply, inputs)

    def from_dispatcher(self, arguments: Arguments) -> Any:
        """The dispatcher leaves out the last arguments if they have their default values."""
        apply = self.function.apply if in_transform() else self.apply
        return self._record(apply, [*arguments, *self.defaults[len(arguments) :]])

    def _tracked_lists(self, arguments: Any) -> list[int]:
        return [i for i in self.tensor_lists if any_requires_grad(arguments[i])]

    def _record(self, apply: Callable[..., Any], inputs: list[Any]) -> Any:
        for i in self.tensor_lists:
            if any_requires_grad(inputs[i]):
                inputs += inputs[i]
        return list(apply(*inputs)) if self.returns_list else apply(*inputs)

    def _backward_to_lists(self, ctx: Any, grads: Arguments) -> Arguments:
        """The formula sees a list of flags for each list, and returns a list of gradients."""
        flat, first = ctx.needs_input_grad, len(self.defaults)
        nested = list(flat[:first])
        for i, length in ctx.list_lengths.items():
            nested[i], first = flat[first : first + length], first + length
        ctx.needs_input_grad = nested
        try:
            gradients = self.formula(ctx, *grads)
        finally:
            ctx.needs_input_grad = flat
        results = list(gradients) if isinstance(gradients, tuple) else [gradients]
        for i, length in ctx.list_lengths.items():
            results += results[i] or [None] * length
        for i in self.tensor_lists:
            results[i] = None
        return tuple(results)
