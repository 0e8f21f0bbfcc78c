"""What the launch plans must achieve."""

import math

from hypothesis import given
from hypothesis import strategies as st

from oprack.jagged_cumsum import _native

SIZES = st.integers(1, 3000) | st.integers(1, 10**6) | st.integers(1, 2**33)
SM_COUNTS = st.sampled_from([58, 108, 132])


@given(st.integers(1, 1000), SIZES, SM_COUNTS)
def test_a_scan_covers_each_row_with_no_spare_tile(rows, vectors, sm_count):
    plan = _native.plan_scan(rows, vectors, sm_count)
    tile = 256 * plan["vectors_per_thread"]
    assert (plan["tiles_per_row"] - 1) * tile < vectors <= plan["tiles_per_row"] * tile
    assert plan["vectors_per_thread"] % 2 == 1  # Or shared memory has bank conflicts.


@given(st.integers(1, 1024))
def test_a_short_scan_needs_no_look_back(vectors):
    assert _native.plan_scan(1, vectors)["tiles_per_row"] == 1


@given(SIZES, SM_COUNTS)
def test_tiles_fill_the_gpu_and_are_large_once_it_is_full(units, sm_count):
    tile = _native.plan_tile_units(units, 4096, sm_count)
    assert tile % 256 == 0 and 0 < tile <= 4096
    blocks = math.ceil(units / tile)
    assert blocks >= min(sm_count, units // 256)
    assert tile == 4096 or blocks <= 8 * sm_count


@given(st.integers(0, 600) | SIZES, st.integers(1, 16))
def test_lanes_share_a_run_with_under_half_of_them_idle(length, per_lane):
    lanes = _native.plan_lanes(length, per_lane)
    assert 32 % lanes == 0
    assert lanes * per_lane >= min(length, 32 * per_lane)
    assert lanes == 1 or lanes * per_lane < 2 * length
