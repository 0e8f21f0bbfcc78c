"""The part of the conformance suite that treats an op badly."""

import contextlib
import itertools
import math
import random
import re
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import ModuleType
from typing import Any

import pytest
import torch
from torch import Tensor

from oprack.core.torch_internals import schema_of

from .damage import damage
from .description import Arguments, Description
from .memory import assert_no_growth, with_growing_memory
from .tensors import (
    as_bytes,
    assert_same_bits,
    describe,
    finite_parts,
    map_tensors,
    poisoned_allocations,
    tensors_in,
    to_device,
)

_REFUSALS = (RuntimeError, ValueError, IndexError, TypeError)


def is_refused(call: Callable[[], object], package: ModuleType, what: str) -> bool:
    """Whether `call` raises, which it may only with an error that names an op or a module."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                call()
            finally:
                package.check_errors()
    except _REFUSALS as error:
        culprit = re.split("[ :]", str(error))[0]
        named = hasattr(torch.ops.oprack, culprit) or hasattr(package, culprit)
        by_dispatcher = "oprack::" in str(error)
        assert named or by_dispatcher, f"damage to {what} gave an unclear error: {error!r}"
        return True
    return False


class _Calls(torch.utils.data.Dataset[Any]):
    def __init__(self, call: Callable[[], Any]) -> None:
        self.call = call

    def __len__(self) -> int:
        return 1

    def __getitem__(self, _: int) -> Any:
        return self.call()


class Hostile(Description):
    def with_backward(self, *arguments: Any) -> list[Tensor]:
        """The results, and then the gradients if there are any."""
        if not self.differentiable:
            return self.call(*arguments)
        arguments = self.with_grad(map_tensors(Tensor.detach, arguments))
        results = self.call(*arguments)
        if tracked := [result for result in results if result.requires_grad]:
            leaves = [tensor for tensor in tensors_in(arguments) if tensor.requires_grad]
            seeds = [torch.ones_like(result) for result in tracked]
            results += tensors_in(torch.autograd.grad(tracked, leaves, seeds, allow_unused=True))
        return [result.detach() for result in results]

    def depends_on_a_huge_value(self, arguments: Arguments, expected: list[Tensor]) -> list[Tensor]:
        """A mask for each result, of the outputs that an operand near fp32's limit reaches."""

        def marked(tensor: Tensor) -> Tensor:
            if tensor.dtype not in (torch.float32, torch.bfloat16):
                return tensor
            return tensor.masked_fill(tensor.isfinite() & (tensor.abs() > 1e30), math.nan)

        with_marks = tensors_in(self.reference(*map_tensors(marked, arguments)))
        return [a.isnan() & ~b.isnan() for a, b in zip(with_marks, expected, strict=True)]

    def with_overflows(
        self, arguments: Arguments, actual: list[Tensor], expected: list[Tensor]
    ) -> list[Tensor]:
        """`expected`, except where such an output has overflowed, as fp64 would not."""
        masks = self.depends_on_a_huge_value(arguments, expected)
        sides = zip(actual, expected, masks, strict=True)
        return [ours.where(huge & ~ours.isfinite(), theirs) for ours, theirs, huge in sides]

    def compare_accepted(
        self, arguments: Arguments, actual: list[Tensor], expected: list[Tensor]
    ) -> None:
        """Compare the results of a damaged call, which may hold NaN or an infinity."""
        self.assert_close(*finite_parts(actual, expected))

    def check_accepted(self, arguments: Arguments) -> None:
        if any(tensor.is_meta for tensor in tensors_in(arguments)):
            zeros = map_tensors(partial(torch.zeros_like, device="cpu"), arguments)
            assert describe(self.call(*arguments)) == describe(self.reference(*zeros))
            return
        on_cpu = to_device(arguments, "cpu")
        expected = tensors_in(self.reference(*on_cpu))
        with warnings.catch_warnings(), poisoned_allocations():
            warnings.simplefilter("ignore")
            actual = to_device(self.call(*arguments), "cpu")
            self.package.check_errors()
        assert describe(actual) == describe(expected)
        if not all(map(torch.equal, map(as_bytes, actual), map(as_bytes, expected))):
            self.compare_accepted(on_cpu, actual, expected)

    def test_generated_bad_input(
        self, device: str, pytestconfig: pytest.Config, record_property: Callable[..., None]
    ) -> None:
        """Each call is refused, or gives the reference's results.

        Under a sanitizer, this also shows that every access stays in bounds.
        """
        plain, *others = (make() for make in self.samples().values())
        small = [plain, *(s for s in others if sum(t.numel() for t in tensors_in(s)) < 50_000)]
        expected = self.call(*to_device(plain, device))
        names = [argument.name for argument in schema_of(self.op).arguments]
        rng, refusals = random.Random(0), 0
        for trial in range(trials := pytestconfig.getoption("--bad-inputs")):
            arguments = list(to_device(rng.choice([plain, rng.choice(small)]), device))
            positions = [
                at for at in range(len(arguments)) if names[at] not in self.trusted_arguments
            ]
            what = f"{damage(rng, arguments, positions)}, in trial {trial},"
            untouched = map_tensors(Tensor.clone, tuple(arguments))
            call = partial(self.with_backward, *arguments)
            if is_refused(call, self.package, what):
                refusals += 1
                assert_same_bits(self.call(*to_device(plain, device)), expected)
                continue
            try:
                self.check_accepted(untouched)
            except Exception as error:
                message = f"damage to {what} was accepted, but the reference does not agree"
                raise AssertionError(message) from error
        assert refusals
        record_property("bad inputs", (device, trials, refusals))

    def test_two_threads_on_two_streams(self, device: str) -> None:
        def repeat(arguments: Arguments) -> list[list[Tensor]]:
            stream = torch.cuda.Stream() if device == "cuda" else None
            with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                copies = [to_device(arguments, device) for _ in range(20)]
                together.wait()
                return [self.with_backward(*copy) for copy in copies]

        makers = list(self.samples().values())
        samples = [makers[0](), makers[1 % len(makers)]()]
        together = threading.Barrier(2, timeout=60)
        with ThreadPoolExecutor(2) as pool:
            by_thread = list(pool.map(repeat, samples))
        torch.get_device_module(device).synchronize()
        for sample, results in zip(samples, by_thread, strict=True):
            assert_same_bits(results, [self.with_backward(*to_device(sample, device))] * 20)

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
    def test_autocast_changes_nothing(
        self, plain: Arguments, device: str, dtype: torch.dtype
    ) -> None:
        with torch.autocast(device, dtype):
            actual = self.with_backward(*to_device(plain, device))
        assert_same_bits(actual, self.with_backward(*to_device(plain, device)))

    @pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
    def test_in_a_forked_data_loader_worker(self, plain: Arguments, device: str) -> None:
        """The worker runs on the CPU, after its parent has run the op on `device`."""
        self.call(*to_device(plain, device))
        expected = self.call(*to_device(plain, "cpu"))
        calls = _Calls(lambda: [as_bytes(result) for result in self.call(*plain)])
        loader = torch.utils.data.DataLoader(
            calls, None, num_workers=1, multiprocessing_context="fork", timeout=60
        )
        assert_same_bits(list(loader), [as_bytes(result) for result in expected])

    def recovers(self, sample: Arguments, device: str) -> int:
        """Fail each allocation in turn, and count them. A call that fails changes no argument."""
        expected, arguments = self.call(*to_device(sample, device)), to_device(sample, device)
        actual, failures = with_growing_memory(
            lambda: self.call(*arguments),
            lambda: assert_same_bits(to_device(arguments, "cpu"), sample),
            device,
        )
        assert_same_bits(actual, expected)
        return failures

    @pytest.mark.gpu
    def test_out_of_memory_then_recovery(self, plain: Arguments) -> None:
        assert self.recovers(plain, "cuda") or self.mutated_arguments

    def test_out_of_host_memory_then_recovery(self) -> None:
        """An op that works in place gets all its samples, of which some take several threads."""
        makers = list(self.samples().values())
        for make in makers if self.mutated_arguments else makers[:1]:
            assert self.recovers(make(), "cpu")

    @pytest.mark.soak
    def test_memory_does_not_grow(self, plain: Arguments, device: str) -> None:
        """Every tenth call has a backward."""
        arguments = to_device(plain, device)
        calls = itertools.cycle([self.with_backward, *[self.op] * 9])
        assert_no_growth(lambda: next(calls)(*arguments), device)
