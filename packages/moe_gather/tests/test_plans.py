import hypothesis
from hypothesis import strategies as st

from oprack.moe_gather import _native


def test_gather():
    assert _native.plan_gather(64, 64, 3) == {"lanes": 1, "pieces_per_row": 1, "piece_major": False}
    assert _native.plan_gather(512, 64, 129) == {
        "lanes": 32,
        "pieces_per_row": 2,
        "piece_major": True,
    }
    assert _native.plan_gather(512, 64, 129, per_lane=2)["pieces_per_row"] == 3


def test_pieces():
    assert _native.plan_pieces(0) == {"lanes": 1, "pieces_per_row": 1}
    assert _native.plan_pieces(5) == {"lanes": 4, "pieces_per_row": 1}
    assert _native.plan_pieces(360) == {"lanes": 32, "pieces_per_row": 6}


@hypothesis.given(st.integers(0, 2**23), st.integers(0, 2**16), st.integers(1, 200))
def test_grouping_covers_every_key_and_the_skipped_pairs(pairs, keys, sm_count):
    plan = _native.plan_grouping(pairs, keys, sm_count)
    chunks, ranges, each = plan["chunks"], plan["key_ranges"], plan["keys_per_range"]
    if pairs > 2**22 or keys >= 256 * sm_count:
        assert chunks == 0
    elif chunks > 0 or pairs <= 2**17:
        assert (ranges - 1) * each < keys + 1 <= ranges * each
        assert 0 < chunks * ranges <= sm_count and chunks <= 32 and each <= 256


def test_only_many_pairs_are_grouped_in_chunks():
    shapes = [(8192, 128), (65536, 128), (32768, 8192), (2**18, 20_000)]
    assert [_native.plan_grouping(*shape, 132)["chunks"] for shape in shapes] == [1, 32, 4, 0]


def test_row_threads():
    assert [_native.plan_row_threads(n) for n in (0, 640, 896, 10**6)] == [32, 160, 224, 512]


def test_only_large_repeated_tokens_are_grouped_for_quantizing():
    shapes = [(16384, 16384), (512, 64), (32768, 4096), (2**20, 4096)]
    assert [_native.plan_quantized_run(*shape, 14336) for shape in shapes] == [1, 1, 8, 32]
