"""What the launch plans must achieve."""

import math

from hypothesis import given
from hypothesis import strategies as st

from oprack.tbe_training import _native

COUNTS = st.integers(1, 2**16) | st.integers(1, 2**32 - 2)
WIDTHS = st.integers(1, 2100)


@given(COUNTS, st.integers(1, 500), st.integers(0, 3000) | st.integers(0, 2**40), st.booleans())
def test_a_sort_tells_all_rows_apart_in_the_fewest_passes(lookups, features, rows, adjacent):
    plan = _native.plan_sort(lookups, features, rows if adjacent else -1, features * rows)
    if not plan["passes"]:  # Placing by counting keeps a position in 16 bits, and needs segments.
        assert adjacent and lookups < 2**16
        return
    keys = 1 + (rows if adjacent else features * rows)  # One is for ids outside the table.
    assert 2 ** (plan["passes"] * plan["digit_bits"]) >= keys
    assert plan["digit_bits"] in (8, 9, 10, 11)  # Those are compiled.
    assert plan["passes"] == 1 or 2 ** (11 * (plan["passes"] - 1)) < 2 * keys


def test_a_small_step_sorts_in_one_launch_and_a_large_one_in_linear_time():
    assert _native.plan_sort(26 * 512, 26, 10**5, 26 * 10**5)["passes"] == 0
    assert _native.plan_sort(26 * 512, 1, 10**5, 10**5)["passes"] > 0


@given(WIDTHS, st.sampled_from([1, 4]), COUNTS)
def test_an_update_fits_its_kernel_and_keeps_its_lanes_busy(vectors, width, lookups):
    plan = _native.plan_update(vectors * width, width == 4, lookups)
    assert plan["tile"] % plan["chunk"] == plan["chunk"] % 4 == 0
    if not plan["slots"]:  # A thread prepares each lookup, and a warp cannot hold the row.
        assert plan["tile"] <= min(plan["lanes"], 128) and vectors > 32 * 4
        return
    held = plan["lanes"] * plan["slots"]
    assert vectors <= held < max(2 * vectors, 17)
    assert plan["tile"] <= 512 and plan["chunk"] <= 32  # Shared memory, and a word of flags.
    assert plan["tile"] // plan["chunk"] * plan["lanes"] == 256


@given(st.sets(WIDTHS, min_size=1, max_size=20))
def test_few_sweeps_cover_all_widths_and_stream_no_row_that_registers_hold(vectors):
    widths = sorted(4 * each for each in vectors)
    sweeps = _native.plan_sweeps(widths, True)
    assert sweeps == sorted(set(sweeps) & set(widths)) and len(sweeps) <= 3
    for width in widths:
        sweep = min(each for each in sweeps if each >= width)
        alone, swept = (_native.plan_update(each, True)["slots"] for each in (width, sweep))
        assert swept == 0 if alone == 0 else alone <= swept <= 2 * alone


@given(COUNTS, st.integers(1, 10**6), st.sampled_from([4, 32]))
def test_a_lookup_wastes_under_half_of_its_loads_on_a_mean_bag(lookups, bags, lanes):
    depth = _native.plan_lookup_depth(lookups, bags, bags * lanes)
    mean = math.ceil(lookups / bags)
    assert depth in (1, 2, 4, 8)
    assert min(mean, 4) <= depth < 2 * mean


@given(COUNTS, COUNTS)
def test_no_warp_pools_a_large_share_of_a_batch_of_long_bags(lookups, bags):
    longest = _native.plan_longest_bag(lookups, bags)
    assert lookups <= 2 * max(bags, 256) or longest <= max(256, lookups / 1000)
    assert lookups > bags or longest == lookups  # One id a bag takes no second launch.
