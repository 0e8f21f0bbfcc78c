"""What every op promises, as tests. An op joins by subclassing `Conformance` as `Test<Op>`."""

import io
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import hypothesis
import pytest
import torch
from hypothesis import strategies
from torch import Tensor
from torch.autograd import forward_ad

from oprack.core.torch_internals import keep_gpu_busy, schema_of

from .description import Arguments as Arguments
from .description import BadInput as BadInput
from .hostile import Hostile
from .observers import OBSERVERS
from .tensors import (
    INDICES,
    LAYOUTS,
    assert_same_bits,
    describe,
    map_tensors,
    poisoned_allocations,
    tensors_in,
    to_device,
)


class _Traceable(torch.nn.Module):
    """Takes the tensors of a call as its inputs, and holds everything else fixed."""

    def __init__(self, call: Callable[..., Any], arguments: Arguments) -> None:
        super().__init__()
        self.call = call
        self.template = map_tensors(lambda _: ..., arguments)

    def forward(self, tensors: list[Tensor]) -> Any:
        remaining = list(tensors)

        def fill(tree: Any) -> Any:
            if isinstance(tree, (list, tuple)):
                return [fill(item) for item in tree]
            return remaining.pop(0) if tree is ... else tree

        return tensors_in(self.call(*fill(self.template)))


class Conformance(Hostile):
    """See `Description` for what a subclass gives."""

    # Right, on any ordinary input.

    def test_matches_reference(self, sample: Arguments, device: str) -> None:
        self.check(sample, to_device(sample, device))

    def test_matches_reference_on_drawn_input(self, device: str) -> None:
        @hypothesis.given(strategies.data())
        def check_one(data: strategies.DataObject) -> None:
            torch.manual_seed(data.draw(strategies.integers(0, 2**16), label="seed"))
            arguments = self.draw(data.draw)
            self.check(arguments, to_device(arguments, device))

        check_one()

    def test_any_layout(self, sample: Arguments, device: str) -> None:
        for layout in LAYOUTS.values():
            moved = tuple(
                argument if i in self.contiguous_arguments else map_tensors(layout, argument)
                for i, argument in enumerate(to_device(sample, device))
            )
            self.check(sample, moved)

    def test_any_index_dtype(self, plain: Arguments, device: str) -> None:
        if not self.index_arguments:
            pytest.skip("the op has no index argument")
        for position in self.index_arguments:
            for dtype in INDICES:
                converted = map_tensors(partial(Tensor.to, dtype=dtype), plain[position])
                arguments = (*plain[:position], converted, *plain[position + 1 :])
                self.check(arguments, to_device(arguments, device))

    def test_function_equals_op(self, plain: Arguments, device: str) -> None:
        if self.name.startswith("_"):
            pytest.skip("an internal op has no function")
        function = getattr(self.package, self.name)
        names = [argument.name for argument in schema_of(self.op).arguments]
        arguments = to_device(plain, device)
        by_name = function(**dict(zip(names, arguments, strict=False)))
        assert_same_bits(self.outcome(by_name, arguments), self.call(*to_device(plain, device)))
        assert function.__doc__

        ours = self.call_function(*self.with_grad(to_device(plain, device)))
        theirs = self.call(*self.with_grad(to_device(plain, device)))
        assert [t.requires_grad for t in ours] == [t.requires_grad for t in theirs]

    # Differentiable, or loudly not.

    def test_gradient(self, sample: Arguments, device: str) -> None:
        if self.differentiable is None:
            pytest.skip("the op runs only with autograd off")
        ours, theirs = (self.with_grad(to_device(sample, where)) for where in (device, "cpu"))
        inputs = [[t for t in tensors_in(side) if t.requires_grad] for side in (ours, theirs)]
        outputs = self.call(*ours)
        tracked = [output for output in outputs if output.is_floating_point()]
        if not inputs[0] or not tracked:
            assert not any(output.requires_grad for output in outputs)
            return
        seeds = [torch.randn(output.shape).to(output.dtype) for output in tracked]
        if not self.differentiable:
            with pytest.raises(RuntimeError, match=f"{self.name} is not differentiable"):
                torch.autograd.grad(tracked, inputs[0], to_device(seeds, device))
            return
        with poisoned_allocations():
            actual = torch.autograd.grad(
                tracked, inputs[0], to_device(seeds, device), retain_graph=True
            )
        assert_same_bits(torch.autograd.grad(tracked, inputs[0], to_device(seeds, device)), actual)
        expected_outputs = [t for t in tensors_in(self.reference(*theirs)) if t.is_floating_point()]
        self.assert_close(actual, torch.autograd.grad(expected_outputs, inputs[1], seeds))

    def test_forward_mode_is_refused_by_name(self, plain: Arguments, device: str) -> None:
        if not hasattr(self.package, "_runtime"):
            pytest.skip("torch.library gives a plugin no way to refuse forward mode")
        tensors = tensors_in(to_device(plain, device))
        tracked = tensors_in(self.with_grad(to_device(plain, device)))
        places = [i for i, tensor in enumerate(tracked) if tensor.requires_grad]
        results = self.call(*to_device(plain, device))
        if (
            self.differentiable is None
            or not places
            or not any(map(torch.is_floating_point, results))
        ):
            pytest.skip("no float input reaches a float output")
        message = f"{self.name.lstrip('_')}.* does not support forward-mode"
        refused = partial(pytest.raises, NotImplementedError, match=message)

        def with_input(module: _Traceable, place: int, tensor: Tensor) -> Any:
            return module([*tensors[:place], tensor, *tensors[place + 1 :]])

        for call in [self.call] + [self.call_function] * hasattr(self.package, self.name):
            module = _Traceable(call, plain)
            for place in places:
                run, tensor = partial(with_input, module, place), tensors[place].clone()
                with forward_ad.dual_level(), refused():
                    run(forward_ad.make_dual(tensor, tensor.clone()))
                with refused():
                    torch.func.jvp(run, (tensor,), (tensor.clone(),))
            with forward_ad.dual_level():  # Inputs without tangents are fine.
                assert_same_bits(module(tensors_in(to_device(plain, device))), results)

    # Traceable.

    def test_opcheck(self, sample: Arguments, device: str, traced: None) -> None:
        arguments = to_device(sample, device)
        if self.differentiable:
            arguments = self.with_grad(arguments)
        checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
        # The schema test cannot compare FP8 inputs; `check` compares those bytewise.
        if not any(t.is_floating_point() and t.itemsize == 1 for t in tensors_in(arguments)):
            checks.append("test_schema")
        # The AOT test adds all outputs to the first in place, so it cannot differentiate an op
        # that returns integers first. `test_compiled_gradient` does that.
        results = self.call(*to_device(sample, device))
        if self.differentiable and results and not results[0].is_floating_point():
            checks.remove(aot := "test_aot_dispatch_dynamic")
            torch.library.opcheck(self.op, to_device(sample, device), test_utils=aot)
        torch.library.opcheck(self.op, arguments, test_utils=checks)

    def test_compiled_gradient(self, sample: Arguments, device: str, traced: None) -> None:
        inputs = tensors_in(self.with_grad(to_device(sample, device)))
        leaves = [tensor for tensor in inputs if tensor.requires_grad]
        module = _Traceable(self.call, sample)
        if not self.differentiable or not any(result.requires_grad for result in module(inputs)):
            pytest.skip("there is no gradient")

        def gradients(call: Callable[..., list[Tensor]]) -> Any:
            results = [result for result in call(inputs) if result.requires_grad]
            return torch.autograd.grad(results, leaves, [result.detach() for result in results])

        compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
        assert_same_bits(gradients(compiled), gradients(module))

    def test_compile(self, sample: Arguments, device: str, traced: None) -> None:
        expected = self.call(*to_device(sample, device))
        for call in [self.call] + [self.call_function] * hasattr(self.package, self.name):
            compiled = torch.compile(_Traceable(call, sample), fullgraph=True, dynamic=True)
            assert_same_bits(compiled(tensors_in(to_device(sample, device))), expected)

    def test_export_save_and_load(self, sample: Arguments, device: str, traced: None) -> None:
        module = _Traceable(self.call, sample)
        file = io.BytesIO()
        torch.export.save(
            torch.export.export(module, (tensors_in(to_device(sample, device)),)), file
        )
        actual = torch.export.load(file).module()(tensors_in(to_device(sample, device)))
        assert_same_bits(actual, self.call(*to_device(sample, device)))

    def test_keywords_fx_and_torchscript(self, plain: Arguments, device: str) -> None:
        """Of `torch.ops.oprack.<name>`, as callers write it, without an overload."""
        given = schema_of(self.op).arguments[: len(plain)]
        parameters = ", ".join(f"{each.name}: {each.type.annotation_str}" for each in given)
        keywords = ", ".join(f"{each.name}={each.name}" for each in given)
        body = f"torch.ops.oprack.{self.name}({keywords})"
        eager = eval(f"lambda {', '.join(each.name for each in given)}: {body}")
        scripted = torch.jit.CompilationUnit(f"def call({parameters}):\n return {body}\n").call
        for prepare in (tuple, self.with_grad):
            expected = self.call(*prepare(to_device(plain, device)))
            for call in (eager, torch.fx.symbolic_trace(eager), scripted):
                arguments = prepare(to_device(plain, device))
                actual = self.outcome(call(*arguments), arguments)
                assert_same_bits(actual, expected)
                assert [t.requires_grad for t in actual] == [t.requires_grad for t in expected]

    def test_no_shortcut_hides_the_op(self, plain: Arguments, device: str) -> None:
        """Each observer of a quick call sees the ops that it sees of `torch.ops.<name>.default`."""
        packet = getattr(torch.ops.oprack, self.name)
        quick = (
            [packet] if self.name.startswith("_") else [packet, getattr(self.package, self.name)]
        )
        for prepare in (tuple, self.with_grad)[: 1 + (self.differentiable is not None)]:
            for observe in OBSERVERS:
                expected = observe(self.op, prepare(to_device(plain, device)))
                assert expected
                for call in quick:
                    seen = observe(call, prepare(to_device(plain, device)))
                    assert seen and (call is not packet or seen == expected), observe.__name__

    def test_meta(self, sample: Arguments) -> None:
        if self.waits(*sample):
            with pytest.raises(RuntimeError, match="data-dependent"):
                self.call(*to_device(sample, "meta"))
            return
        results = self.call(*to_device(sample, "meta"))
        assert all(result.is_meta for result in results)
        assert describe(results) == describe(self.reference(*sample))

    # Asynchronous and repeatable.

    def test_repeatable(self, sample: Arguments, device: str) -> None:
        first = self.call(*to_device(sample, device))
        for _ in range(3):
            assert_same_bits(self.call(*to_device(sample, device)), first)

    @pytest.mark.gpu
    def test_runs_on_the_current_stream_without_waiting(self, plain: Arguments) -> None:
        source = to_device(plain, "cuda")
        expected = self.call(*to_device(plain, "cuda"))
        late = map_tensors(torch.zeros_like, source)
        with torch.cuda.stream(torch.cuda.Stream()):
            self.call(*to_device(source, "cuda"))  # Fills this stream's allocator cache.
            torch.cuda.synchronize()
            keep_gpu_busy(500_000_000)
            for target, values in zip(tensors_in(late), tensors_in(source), strict=True):
                target.copy_(values)
            actual = self.call(*late)
            assert self.waits(*plain) or not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
        assert_same_bits(actual, expected)

    @pytest.mark.gpu
    @pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
    def test_cuda_graph(self, sample: Arguments) -> None:
        expected = self.call(*to_device(sample, "cuda"))
        static = map_tensors(torch.zeros_like, to_device(sample, "cuda"))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            if self.waits(*sample):
                with pytest.raises(RuntimeError, match=f"{self.name}: a CUDA graph capture cannot"):
                    self.call(*static)
                return
            actual = self.call(*static)
        for _ in range(2):
            for target, values in zip(tensors_in(static), tensors_in(sample), strict=True):
                target.copy_(values)
            graph.replay()
            self.package.check_errors()
            assert_same_bits(actual, expected)

    # Safe on bad input.

    def test_bad_arguments(self, bad_arguments_case: BadInput, device: str) -> None:
        with pytest.raises(Exception, match=re.escape(bad_arguments_case.message)) as caught:
            self.op(*to_device(bad_arguments_case.arguments, device))
        assert self.name.startswith("_") or self.name in str(caught.value)

    @pytest.mark.gpu
    def test_mixed_devices(self, plain: Arguments) -> None:
        tensors = tensors_in(to_device(plain, "cuda"))
        if len(tensors) < 2:
            pytest.skip("the op takes one tensor")
        module = _Traceable(self.call, plain)
        for i, tensor in enumerate(tensors):
            with pytest.raises(RuntimeError, match=r"is on (cpu|cuda:0), but the op runs on"):
                module([*tensors[:i], tensor.cpu(), *tensors[i + 1 :]])

    def refuses(self, message: str) -> pytest.RaisesExc[RuntimeError]:
        whole = f"{self.reported_as or self.name}: {message}"
        return pytest.raises(RuntimeError, match=re.escape(whole))

    def test_bad_contents(self, bad_contents_case: BadInput, plain: Arguments, device: str) -> None:
        message, arguments, gpu_result = bad_contents_case
        refused = self.refuses(message)
        bad, good = to_device(arguments, device), to_device(plain, device)
        if device == "cpu":
            with refused:
                self.op(*bad)
        elif self.waits(*arguments):
            with refused:
                self.op(*bad)
                self.package.check_errors()  # For what is found after the wait.
        else:
            with poisoned_allocations():
                result = self.call(*bad)
            with refused:
                self.package.check_errors()
            self.assert_close(result, gpu_result)
            self.op(*bad)
            torch.cuda.synchronize()
            with refused:  # Any later call raises it.
                self.op(*good)
        self.check(plain, good)

    @pytest.mark.gpu
    def test_bad_contents_in_a_graph(self, bad_contents_case: BadInput, plain: Arguments) -> None:
        message, arguments, _ = bad_contents_case
        if self.waits(*arguments):
            pytest.skip("the op waits, and so cannot be captured")
        refused = self.refuses(message)
        bad, good = to_device(arguments, "cuda"), to_device(plain, "cuda")
        self.op(*bad)
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # A capture leaves the record alone.
            self.op(*bad)
        with refused:
            self.op(*good)
        for _ in range(2):
            graph.replay()
            with refused:
                self.package.check_errors()
        self.check(plain, good)
