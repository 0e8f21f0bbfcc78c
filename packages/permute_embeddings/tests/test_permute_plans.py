"""What the launch plans of the column copy must achieve."""

import math

from hypothesis import given
from hypothesis import strategies as st

from oprack.permute_embeddings import _native

ROWS = st.integers(1, 2000) | st.integers(1, 10**7)
BYTES = st.integers(1, 2**15) | st.integers(1, 2**21)


@given(ROWS, BYTES, st.integers(1, 10_000))
def test_blocks_fill_the_gpu_and_then_move_more_than_the_plan_that_they_read(
    rows, row_bytes, segments
):
    tiles = math.ceil(row_bytes / 2048)
    each = _native.plan_rows_per_block(rows, tiles, row_bytes, 132, segments)
    blocks = tiles * math.ceil(rows / each)
    assert each % 8 == 0 and 0 < each <= 4096
    assert blocks >= min(132, tiles * rows // 8)
    if blocks > 8 * 132 + tiles and each < 4096:
        assert each * row_bytes / tiles >= 24 * segments  # A segment is six int32.


@given(BYTES, st.floats(0.01, 1))
def test_a_prefetch_is_mostly_used_and_fits_l2(source_bytes, used):
    row_bytes = math.ceil(source_bytes * used)
    tiles = math.ceil(row_bytes / 2048)
    rows = _native.plan_prefetched_rows(tiles, source_bytes, row_bytes)
    assert rows == 0 or row_bytes > 0.8 * source_bytes
    assert rows * source_bytes / tiles * 132 * 8 <= 25 * 2**20  # Eight blocks on each SM.


def test_a_whole_regrouping_prefetches_its_blocks_rows():
    assert _native.plan_prefetched_rows(8, source_bytes=16384, row_bytes=16384) >= 8


@given(ROWS, st.integers(1, 4000), st.integers(1, 64))
def test_a_stage_and_its_map_fit_shared_memory(rows, segments, feature_bytes):
    row_bytes = segments * feature_bytes
    staged = _native.plan_staged_rows(rows, segments, row_bytes, row_bytes)
    assert staged * row_bytes <= 24 * 1024
    assert not staged or feature_bytes < 32  # A wider feature fills its sectors by itself.


def test_a_large_copy_of_narrow_features_is_staged_and_a_small_one_is_not():
    assert _native.plan_staged_rows(4096, 512, 11264, 11264) > 0
    assert _native.plan_staged_rows(64, 512, 11264, 11264) == 0
