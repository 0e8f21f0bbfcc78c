import pytest
import torch
from hypothesis import strategies as st

from oprack import jagged_cumsum
from oprack.jagged_cumsum import (
    asynchronous_complete_cumsum,
    asynchronous_exclusive_cumsum,
    asynchronous_inclusive_cumsum,
)
from oprack.testing import FLOATS, INDICES, AgainstFbgemm, BadInput, assert_same_bits

INT32_MAX, INT64_MAX = 2**31 - 1, 2**63 - 1


def numbers(shape, dtype):
    if dtype.is_floating_point:
        return (torch.randn(shape).to(dtype),)
    return (torch.randint(-50, 100, shape, dtype=dtype),)


def wide(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor.long()


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


class Cumsum(AgainstFbgemm):
    package = jagged_cumsum

    def for_fbgemm(self, t_in):
        """FBGEMM adds floats in their own dtype, so give it sums that are exact there."""
        if not t_in.is_floating_point():
            return (t_in,)
        sums = t_in.flatten().mul(4).round()
        return (sums.diff(prepend=sums.new_zeros(1)).view_as(t_in),)

    def samples(self):
        shapes = {
            "lengths": ((100,), torch.int32),
            "float-rows": ((3, 17), torch.float32),
            "empty": ((0,), torch.int64),
            "no-rows": ((0, 5), torch.int32),
            "empty-rows": ((4, 0), torch.float32),
            "short-rows": ((1000, 2), torch.int32),
            "longest-short-rows": ((9, 511), torch.int64),
            "rows-of-one-tile": ((9, 512), torch.int32),
            "one": ((1,), torch.int64),
            "one-larger-tile": ((5119,), torch.int32),
            "tile-edge": ((65536,), torch.int32),
            "medium-tiles": ((300_000,), torch.int64),
            "long-rows": ((3, 40_003), torch.int64),
            "several-groups": ((6_000_001,), torch.int32),
            "long-float": ((3_000_000,), torch.float32),
            "half": ((5000,), torch.float16),
            "bfloat": ((70_001,), torch.bfloat16),
        }
        return {name: lambda spec=spec: numbers(*spec) for name, spec in shapes.items()}

    def draw(self, draw):
        edges = st.builds(lambda e, d: 2**e + d, st.integers(1, 15), st.integers(-2, 2))
        rows = draw(st.lists(st.integers(0, 5), max_size=1))
        length = draw(st.integers(0, 3000) | edges)
        return numbers((*rows, length), draw(st.sampled_from(FLOATS + INDICES)))

    def bad_arguments(self):
        return [
            BadInput(f"but is {name}", (torch.zeros(3, dtype=getattr(torch, name)),))
            for name in ("bool", "int8", "int16", "float64")
        ]


class TestComplete(Cumsum):
    name = "asynchronous_complete_cumsum"

    def reference(self, t_in):
        return torch.nn.functional.pad(wide(t_in).cumsum(-1), (1, 0)).to(t_in.dtype)

    def bad_arguments(self):
        return [
            *super().bad_arguments(),
            BadInput("1-D or 2-D, but has shape [1, 2, 3]", (torch.zeros(1, 2, 3),)),
            BadInput("1-D or 2-D, but has shape []", (torch.tensor(1),)),
        ]

    def bad_contents(self):
        return [
            BadInput(
                "the sum of t_in overflows int32 at output element 2",
                (int32(INT32_MAX, 1, -2),),
                int32(0, INT32_MAX, 0, INT32_MAX - 1),
            ),
            BadInput(
                "the sum of t_in overflows int64 at output element 2",
                (torch.tensor([-INT64_MAX, -2, 3]),),
                torch.tensor([0, -INT64_MAX, 0, 1 - INT64_MAX]),
            ),
        ]


class TestBatched(TestComplete):
    name = "asynchronous_batched_complete_cumsum"

    def samples(self):
        return {name: make for name, make in super().samples().items() if "rows" in name}

    def draw(self, draw):
        shape = (draw(st.integers(0, 70)), draw(st.integers(0, 600)))
        return numbers(shape, draw(st.sampled_from(FLOATS + INDICES)))

    def bad_arguments(self):
        return [
            BadInput("values must be 2-D, but has shape [3]", (torch.zeros(3),)),
            BadInput("values must be int32, int64,", (torch.zeros(3, 3, dtype=torch.int8),)),
        ]

    def bad_contents(self):
        rows = torch.stack([int32(1, 2), int32(INT32_MAX, 1)])
        sums = torch.stack([int32(0, 1, 3), int32(0, INT32_MAX, 0)])
        return [BadInput("the sum of values overflows int32 at output element 5", (rows,), sums)]


class TestInclusive(Cumsum):
    name = "asynchronous_inclusive_cumsum"

    def reference(self, t_in):
        return wide(t_in).flatten().cumsum(0).view(t_in.shape).to(t_in.dtype)

    def bad_contents(self):
        lengths = torch.zeros(100_000, dtype=torch.int64)
        lengths[0], lengths[-1] = INT64_MAX, 1
        sums = torch.full_like(lengths, INT64_MAX)
        sums[-1] = 0
        return [
            BadInput("the sum of t_in overflows int64 at output element 99999", (lengths,), sums)
        ]


class TestExclusive(Cumsum):
    name = "asynchronous_exclusive_cumsum"

    def reference(self, t_in):
        sums = torch.nn.functional.pad(wide(t_in).flatten().cumsum(0), (1, 0))
        return sums[:-1].view(t_in.shape).to(t_in.dtype)

    def bad_contents(self):
        message = "the sum of t_in overflows int32 at output element 2"
        return [BadInput(message, (int32(INT32_MAX, 1, 1),), int32(0, INT32_MAX, 0))]


def test_documented_examples(device):
    lengths = torch.tensor([1, 2, 3], device=device)
    assert asynchronous_complete_cumsum(lengths).tolist() == [0, 1, 3, 6]
    assert asynchronous_inclusive_cumsum(lengths).tolist() == [1, 3, 6]
    assert asynchronous_exclusive_cumsum(lengths).tolist() == [0, 1, 3]
    assert asynchronous_complete_cumsum(lengths[:0]).tolist() == [0]


def test_a_total_that_is_not_output_may_overflow(device):
    result = asynchronous_exclusive_cumsum(int32(INT32_MAX, INT32_MAX).to(device))
    jagged_cumsum.check_errors()
    assert result.tolist() == [0, INT32_MAX]


def test_gradient_survives_vmap():
    values = torch.ones(2, 3, requires_grad=True)
    torch.vmap(asynchronous_inclusive_cumsum)(values).sum().backward()
    assert values.grad.tolist() == [[3, 2, 1]] * 2


def test_floats_do_not_depend_on_the_thread_count():
    values = torch.randn(500_000) * torch.rand(500_000) ** -4
    threads = torch.get_num_threads()
    try:
        results = []
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(asynchronous_inclusive_cumsum(values))
    finally:
        torch.set_num_threads(threads)
    assert_same_bits(*results)


def test_threads_find_the_first_overflow_of_a_long_scan():
    lengths = torch.full((2**24,), 2**8, dtype=torch.int32)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert torch.equal(asynchronous_inclusive_cumsum(lengths // 4), (lengths // 4).cumsum(0))
        with pytest.raises(RuntimeError, match=f"overflows int32 at output element {2**23};"):
            asynchronous_complete_cumsum(lengths)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.gpu
def test_scans_on_many_streams_keep_apart():
    """Streams get scratch memory of their own, until there are too many."""
    streams = [torch.cuda.Stream(priority=-(i % 2)) for i in range(64)]
    inputs = [torch.randint(100, (200_000,), device="cuda") for _ in streams]
    torch.cuda.synchronize()
    results = []
    for turn in range(3):
        for stream, lengths in zip(streams, inputs, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(1_000_000)
                results.append((lengths[turn:], asynchronous_inclusive_cumsum(lengths[turn:])))
    torch.cuda.synchronize()
    assert all(torch.equal(sums, lengths.cumsum(0)) for lengths, sums in results)


def test_exported_sizes_stay_symbolic(device):
    class Scans(torch.nn.Module):
        def forward(self, lengths):
            return (
                asynchronous_complete_cumsum(lengths),
                asynchronous_inclusive_cumsum(lengths),
                asynchronous_exclusive_cumsum(lengths),
            )

    example = (torch.ones(5, dtype=torch.int32, device=device),)
    program = torch.export.export(Scans(), example, dynamic_shapes=({0: torch.export.Dim("n")},))
    sizes = [node.meta["val"].shape[0] for node in program.graph.output_node().args[0]]
    assert all(isinstance(size, torch.SymInt) for size in sizes)
    assert (sizes[0] - sizes[1]).node.expr == 1
    longer = torch.arange(9, dtype=torch.int32, device=device)
    assert_same_bits(program.module()(longer), Scans()(longer))


@pytest.mark.large
def test_more_than_2_31_elements(device):
    lengths = torch.zeros(2**31 + 1000, dtype=torch.int32, device=device)
    lengths[::1024] = 1
    offsets = asynchronous_complete_cumsum(lengths)
    assert torch.equal(offsets[1::1024], torch.arange(1, 2**21 + 2, device=device).int())
    assert offsets[-1] == 2**21 + 1
