"""FBGEMM's own table module: its results, its state_dict and its TorchScript files."""

import copy
import importlib
import io

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from quantized_tables import (
    MEAN,
    MIXED,
    UNPOOLED,
    assert_close,
    batch_for,
    build,
    draw_case,
    inputs_of,
)

from oprack.tbe_inference import convert_torchscript
from oprack.testing import assert_same_bits

pytestmark = pytest.mark.fbgemm


def twin_of(ours, **options):
    library = importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_inference")
    host = library.EmbeddingLocation.HOST
    return library.IntNBitTableBatchedEmbeddingBagsCodegen(
        [(*spec[:3], library.SparseType(spec[3].value), host) for spec in ours.embedding_specs],
        ours.feature_table_map,
        device="cpu",
        weight_lists=ours.split_embedding_weights(),
        pooling_mode=library.PoolingMode(ours.pooling_mode),
        output_dtype=library.SparseType.from_int(ours.output_dtype),
        row_alignment=ours.row_alignment,
        **options,
    )


def test_the_same_rows_and_results():
    @hypothesis.given(st.data())
    def check_one(data):
        case = draw_case(data.draw)
        hypothesis.assume(all(width % kind.align_size() == 0 for _, width, kind in case.shapes))
        # Its unpooled lookup takes only one type, and does not know the id -1.
        unpooled = case.options["pooling_mode"] == UNPOOLED["pooling_mode"]
        ours, indices, *rest = inputs_of(case._replace(shapes=case.shapes[: 1 if unpooled else 9]))
        theirs, batch = twin_of(ours), (indices.clamp(min=0) if unpooled else indices, *rest)
        assert_same_bits(ours.weights_host, theirs.weights_host)
        for mode in range(3):
            views = (each.split_embedding_weights_with_scale_bias(mode) for each in (ours, theirs))
            if mode < 2 or all(extent[3] % 2 == 0 for extent in ours._extents):
                assert_same_bits(*views)
        assert_close(ours(*batch), theirs(*batch))

    check_one()


@pytest.fixture(params=["plain", "pruned"])
def pruning(request):
    rows = [None, torch.tensor([3, -1, 19, 0], dtype=torch.int32), None, None, None]
    return {"index_remapping": rows} if request.param == "pruned" else {}


def test_its_state_dict_lacks_only_the_tables(pruning):
    ours = build(MIXED, **pruning)
    missing, unexpected = copy.deepcopy(ours).load_state_dict(
        twin_of(ours, **pruning).state_dict(), strict=False
    )
    assert (missing, unexpected) == ([f"table_{number}" for number in range(5)], [])


def converted(module):
    convert_torchscript(io.BytesIO(torch.jit.script(module).save_to_buffer()), file := io.BytesIO())
    assert b"ops.fbgemm" not in file.getvalue()
    return torch.jit.load(io.BytesIO(file.getvalue()))


def test_its_torchscript_file_converts(pruning):
    ours = build(MIXED, **pruning, **MEAN)
    theirs = twin_of(ours, **pruning)
    module = converted(theirs)
    indices, offsets = batch_for(ours, 9, 6)
    indices = indices.clamp(min=0) if pruning else indices  # Its remapping does not know -1.
    factors = torch.rand(len(indices))
    assert_close(module(indices, offsets, factors), theirs(indices, offsets, factors))
    assert_same_bits(module.split_embedding_weights(), ours.split_embedding_weights())

    bad = indices + 5
    with pytest.warns(UserWarning, match="outside"):
        assert_same_bits(module(bad, offsets), ours(bad, offsets))
    assert torch.equal(bad, indices + 5)
    with pytest.raises(torch.jit.Error, match="does not run on oprack"):
        module.prefetch(indices, offsets)
    torch.jit.load(io.BytesIO(module.save_to_buffer()))(indices, offsets)


def test_what_cannot_be_converted_is_named(tmp_path):
    rows = [torch.tensor([0, 1], dtype=torch.int32), None, None, None, None]
    theirs = twin_of(build(MIXED), index_remapping=rows, use_array_for_index_remapping=False)
    with pytest.raises(NotImplementedError, match="PrunedMapCPU"):
        converted(theirs)
    torch.jit.script(twin_of(build(MIXED))).save(file := tmp_path / "model.pt")
    with pytest.raises(ValueError, match="the destination is the source"):
        convert_torchscript(file, str(file))
