"""The order that the cache imposes on CUDA streams, shown on a model of them."""

from types import SimpleNamespace
from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st

from oprack.tbe_training._stream_order import StreamOrder


class Stream:
    """It knows the work that ends before anything that it starts next."""

    def __init__(self):
        self.after, self.events = frozenset(), 0

    def record_event(self):
        self.events += 1
        return SimpleNamespace(after=self.after)

    def wait_event(self, event):
        self.after |= event.after


def run(turns):
    """Each turn is a stream's number, and whether a graph is being captured. Dense work follows."""
    streams, state, started_after = [Stream() for _ in range(3)], [0, False], []
    tensor = mock.Mock(device=torch.device("cuda"))
    with (
        mock.patch("torch.cuda.current_stream", lambda _: streams[state[0]]),
        mock.patch("torch.cuda.is_current_stream_capturing", lambda: state[1]),
    ):
        order = StreamOrder([tensor])
        for number, turn in enumerate(turns):
            state[:], stream = turn, streams[turn[0]]
            with order:
                started_after.append(stream.after)
                stream.after |= {number}
            stream.after |= {f"dense {number}"}
    return started_after, streams, order, tensor


@given(st.lists(st.integers(0, 2), max_size=12))
def test_each_block_follows_all_earlier_ones(numbers):
    started_after, streams, order, tensor = run([(number, False) for number in numbers])
    assert all(set(range(i)) <= after for i, after in enumerate(started_after))
    assert {call.args[0] for call in tensor.record_stream.mock_calls} == {
        streams[number] for number in numbers if number
    }
    assert not order.was_captured


def test_a_prefetch_and_the_dense_model_do_not_wait_for_each_other():
    lookup, prefetch, update = (0, False), (1, False), (0, False)
    started_after, *_ = run([lookup, prefetch, update] * 2)
    assert 3 in started_after[4] and "dense 3" not in started_after[4]


def test_one_stream_needs_no_event():
    assert run([(0, False)] * 5)[1][0].events == 0


def test_nothing_waits_across_the_edge_of_a_capture():
    started_after, _, order, _ = run([(0, False), (1, True), (1, True), (2, False)])
    assert 0 not in started_after[1] and not started_after[3] and order.was_captured
