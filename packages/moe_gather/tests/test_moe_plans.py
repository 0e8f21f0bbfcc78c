"""What the launch plans must achieve."""

from hypothesis import given
from hypothesis import strategies as st

from oprack.moe_gather import _native

VECTORS = st.integers(1, 300) | st.integers(1, 10**6)
COUNTS = st.integers(1, 2**20)


def assert_covers_the_row_with_little_to_spare(plan, vectors, per_lane):
    chunk = plan["lanes"] * per_lane
    assert 32 % plan["lanes"] == 0
    assert (plan["chunks_per_row"] - 1) * chunk < vectors <= plan["chunks_per_row"] * chunk
    assert plan["lanes"] == 1 or chunk < 2 * vectors
    assert plan["chunks_per_row"] == 1 or plan["lanes"] == 32


@given(COUNTS, COUNTS, VECTORS, st.sampled_from([2, 4]))
def test_a_gather_covers_its_rows(pairs, tokens, vectors, per_lane):
    plan = _native.plan_gather(pairs, tokens, vectors, per_lane)
    assert_covers_the_row_with_little_to_spare(plan, vectors, per_lane)


@given(VECTORS)
def test_chunks_cover_their_row(vectors):
    assert_covers_the_row_with_little_to_spare(_native.plan_chunks(vectors), vectors, 2)


def test_an_empty_row_still_gets_a_lane_for_its_dot_product():
    plan = _native.plan_chunks(0)
    assert plan["lanes"] * plan["chunks_per_row"] >= 1


@given(st.integers(0, 2**23), st.integers(0, 2**16), st.integers(1, 200))
def test_a_counting_sort_covers_every_key_in_one_wave(pairs, keys, sm_count):
    plan = _native.plan_sort(pairs, keys, sm_count)
    chunks, ranges, each = plan["chunks"], plan["key_ranges"], plan["keys_per_range"]
    if chunks == 0:  # The radix sort, which ordinary routing must not need.
        assert pairs > 2**17 or keys >= 256 * sm_count
        return
    assert (ranges - 1) * each < keys + 1 <= ranges * each  # One more for the skipped pairs.
    assert chunks * ranges <= sm_count and chunks <= 32 and each <= 256


@given(st.integers(0, 1024), st.integers(1, 512))
def test_routing_a_decoding_step_takes_one_launch(pairs, experts):
    assert _native.plan_sort(pairs, experts, 132)["chunks"] == 1


@given(VECTORS)
def test_a_block_holds_any_usual_row_with_no_idle_warp(vectors):
    threads = _native.plan_row_threads(vectors)
    assert threads % 32 == 0 and 0 < threads <= 512
    assert (threads - 32) * 4 < vectors
    assert threads * 4 >= min(vectors, 2048)


@given(COUNTS, st.integers(1, 64), st.integers(2, 2**15))
def test_a_token_is_read_again_only_while_l2_holds_it(tokens, top_k, row_bytes):
    run = _native.plan_quantized_run(tokens * top_k, tokens, row_bytes)
    assert 1 <= run <= min(top_k, 32)  # A lane looks up each pair.
    assert run == min(top_k, 32) or tokens * row_bytes < 25 * 2**20
