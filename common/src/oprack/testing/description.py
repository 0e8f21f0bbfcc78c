"""How an op describes itself to the conformance suite, and what all the tests share."""

import re
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import pytest
import torch
from torch import Tensor

from .tensors import (
    assert_same_bits,
    describe,
    map_tensors,
    poisoned_allocations,
    tensors_in,
)

Arguments = tuple[Any, ...]


class BadInput(NamedTuple):
    """Arguments that must be refused with `message`; for bad contents, what a GPU returns."""

    message: str
    arguments: Arguments
    gpu_result: Any = None


class Description:
    """Subclasses describe the op. All their arguments are positional, with tensors on the CPU."""

    package: ClassVar[ModuleType]
    name: ClassVar[str]
    reported_as: ClassVar[str] = ""  # In errors, if an internal op goes by another name there.
    # True: gradients match the reference's. False: asking for one is an error. None: an internal
    # op that only runs with autograd off.
    differentiable: ClassVar[bool | None] = True
    # Positions of arguments that take int32 or int64, that the op changes, and that it may
    # require to be contiguous.
    index_arguments: ClassVar[Sequence[int]] = ()
    mutated_arguments: ClassVar[Sequence[int]] = ()
    contiguous_arguments: ClassVar[Sequence[int]] = ()
    # Names of an internal op's arguments that only its own wheel makes, and that it trusts.
    trusted_arguments: ClassVar[Sequence[str]] = ()
    traced_samples: ClassVar[int] = 2  # Compiling is slow, so it sees only the first few.

    def samples(self) -> dict[str, Callable[[], Arguments]]:
        """Named makers of valid arguments that leave no output unspecified. The first is plain."""
        raise NotImplementedError

    def draw(self, draw: Callable[..., Any]) -> Arguments:
        """Valid arguments from hypothesis's `draw`; torch's generator has been seeded from it."""
        raise NotImplementedError

    def reference(self, *arguments: Any) -> Any:
        """The results, then the new values of mutated arguments, in plain PyTorch."""
        raise NotImplementedError

    def bad_arguments(self) -> list[BadInput]:
        """Wrong shapes, dtypes and options, which the host refuses."""
        raise NotImplementedError

    def bad_contents(self) -> list[BadInput]:
        """Wrong values inside tensors, which kernels find."""
        return []

    def waits(self, *arguments: Any) -> bool:
        """Whether this call must wait for the GPU, to learn a size that depends on the data."""
        return False

    def compare(self, actual: Tensor, expected: Tensor) -> None:
        """Compare one result or gradient, both on the CPU."""
        torch.testing.assert_close(actual, expected)

    @property
    def op(self) -> Any:
        return getattr(torch.ops.oprack, self.name).default

    def call(self, *arguments: Any) -> list[Tensor]:
        return self.outcome(self.op(*arguments), arguments)

    def call_function(self, *arguments: Any) -> list[Tensor]:
        return self.outcome(getattr(self.package, self.name)(*arguments), arguments)

    def outcome(self, results: Any, arguments: Arguments) -> list[Tensor]:
        return tensors_in([results, [arguments[i] for i in self.mutated_arguments]])

    def with_grad(self, arguments: Arguments) -> Arguments:
        def track(tensor: Tensor) -> Tensor:
            return tensor.requires_grad_(tensor.is_floating_point() and tensor.itemsize > 1)

        return tuple(
            argument if i in self.mutated_arguments else map_tensors(track, argument)
            for i, argument in enumerate(arguments)
        )

    def assert_close(self, actual: Any, expected: Any) -> None:
        assert describe(actual) == describe(expected)
        for ours, theirs in zip(tensors_in(actual), tensors_in(expected), strict=True):
            self.compare(ours.detach().cpu(), theirs.detach())

    def check(self, arguments: Arguments, on_device: Arguments) -> None:
        """Run the op on `on_device`, and the reference on the same values in `arguments`."""
        with poisoned_allocations():
            actual = self.call(*on_device)
        self.package.check_errors()
        self.assert_close(actual, self.reference(*arguments))
        for i, argument in enumerate(arguments):
            if i not in self.mutated_arguments:
                assert_same_bits(on_device[i], argument)

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        names = list(self.samples())
        if "sample" in metafunc.fixturenames:
            traced = "traced" in metafunc.fixturenames
            chosen = names[: self.traced_samples] if traced else names
            metafunc.parametrize("sample", chosen, indirect=True)
        for kind in ("bad_arguments", "bad_contents"):
            if kind + "_case" in metafunc.fixturenames:
                cases = getattr(self, kind)()
                ids = [re.sub(r"\W+", "-", case.message)[:40] for case in cases]
                metafunc.parametrize(kind + "_case", cases, ids=ids)

    @pytest.fixture
    def sample(self, request: pytest.FixtureRequest) -> Arguments:
        return self.samples()[request.param]()

    @pytest.fixture
    def plain(self) -> Arguments:
        return next(iter(self.samples().values()))()

    @pytest.fixture
    def traced(self) -> None:
        torch.compiler.reset()
