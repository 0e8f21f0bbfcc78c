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


def test_pieces():
    assert _native.plan_pieces(0) == {"lanes": 1, "pieces_per_row": 1}
    assert _native.plan_pieces(5) == {"lanes": 4, "pieces_per_row": 1}
    assert _native.plan_pieces(360) == {"lanes": 32, "pieces_per_row": 6}


@hypothesis.given(st.integers(0, 2**18), st.integers(0, 2**16), st.integers(1, 200))
def test_one_launch_covers_every_key_and_the_skipped_pairs(pairs, keys, sm_count):
    plan = _native.plan_grouping(pairs, keys, sm_count)
    blocks, each = plan["blocks"], plan["keys_per_block"]
    if pairs > 2**17 or keys >= 256 * sm_count:
        assert blocks == 0
    else:
        assert (blocks - 1) * each < keys + 1 <= blocks * each
        assert blocks <= sm_count and each <= 256


def test_row_threads():
    assert [_native.plan_row_threads(n) for n in (0, 640, 896, 10**6)] == [32, 160, 224, 512]


def test_only_large_repeated_tokens_are_grouped_for_quantizing():
    shapes = [(16384, 16384), (512, 64), (32768, 4096), (2**20, 4096)]
    assert [_native.plan_quantized_run(*shape, 14336) for shape in shapes] == [1, 1, 8, 32]
