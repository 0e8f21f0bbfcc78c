"""FBGEMM as a second reference. These tests run with `--fbgemm`, which needs it installed."""

import importlib
from collections.abc import Sequence
from typing import Any, ClassVar

import hypothesis
import pytest
import torch
from hypothesis import strategies
from torch import Tensor

from .conformance import Arguments, Conformance
from .tensors import tensors_in, to_device


class AgainstFbgemm(Conformance):
    """An op that FBGEMM has too."""

    fbgemm_devices: ClassVar[Sequence[str]] = ("cpu",)

    def for_fbgemm(self, *arguments: Any) -> Arguments | None:
        """Drawn arguments, held to the dtypes and shapes that FBGEMM takes. None meets a bug."""
        return arguments

    def fbgemm(self, *arguments: Any) -> Any:
        return getattr(torch.ops.fbgemm, self.name)(*arguments)

    def fbgemm_gradient_is_right(self, *arguments: Any) -> bool:
        """False where FBGEMM's backward meets a bug."""
        return True

    def results_and_gradients(
        self, op: Any, arguments: Arguments, device: str
    ) -> tuple[list[Tensor], Sequence[Tensor | None]]:
        """A gradient is None where the op gives none."""
        moved = to_device(arguments, device)
        if not self.differentiable or not self.fbgemm_gradient_is_right(*arguments):
            return tensors_in(op(*moved)), []
        inputs = [tensor for tensor in tensors_in(self.with_grad(moved)) if tensor.requires_grad]
        results = tensors_in(op(*moved))
        if not (tracked := [result for result in results if result.requires_grad]):
            return results, [None] * len(inputs)
        # Small whole numbers add up exactly in any dtype and order.
        seeds = [torch.arange(t.numel()).remainder(7).sub(3).view(t.shape).to(t) for t in tracked]
        return results, torch.autograd.grad(tracked, inputs, seeds, allow_unused=True)

    @pytest.mark.filterwarnings("ignore:fbgemm.*an autograd kernel was not registered")
    @pytest.mark.fbgemm
    def test_matches_fbgemm(self, device: str) -> None:
        if device not in self.fbgemm_devices:
            pytest.skip(f"FBGEMM is the oracle for this op on {self.fbgemm_devices[0]} only")
        importlib.import_module("fbgemm_gpu")

        @hypothesis.settings(max_examples=300)
        @hypothesis.given(strategies.data())
        def check_one(data: strategies.DataObject) -> None:
            torch.manual_seed(data.draw(strategies.integers(0, 2**16), label="seed"))
            arguments = self.for_fbgemm(*self.draw(data.draw))
            if arguments is None:
                hypothesis.reject()
            theirs, their_gradients = self.results_and_gradients(self.fbgemm, arguments, device)
            ours, our_gradients = self.results_and_gradients(self.op, arguments, device)
            self.assert_close(ours, to_device(theirs, "cpu"))
            for gradient, expected in zip(our_gradients, their_gradients, strict=True):
                if expected is not None:
                    self.assert_close(gradient, expected.cpu())

        check_one()
