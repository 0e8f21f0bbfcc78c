"""Saving, loading, copying and moving the tables.

Run as a script, this saves a new sample under the name that it is given.
"""

import copy
import io
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from quantized_tables import FP16, INT4, INT8, MIXED, assert_close, batch_for, build, random_weights
from torch import nn, tensor

from oprack.tbe_inference import EmbeddingLocation
from oprack.testing import assert_same_bits

SAVED = Path(__file__).with_name("saved")
PRUNED = {"index_remapping": [None, tensor([3, -1, 19, 0]), None, None, None]}


def through_a_file(thing, **options):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def assert_same_tables(actual, expected):
    assert_same_bits(actual.split_embedding_weights(), expected.split_embedding_weights())
    batch = batch_for(expected, 3, 4)
    assert_close(actual(*batch), expected(*batch))


@pytest.mark.parametrize("alignment", [1, 16])
def test_a_state_dict_has_the_tables_for_any_device_and_alignment(device, alignment):
    source = build(MIXED, device, managed=[1], row_alignment=alignment, **PRUNED)
    other_rows = {"index_remapping": [None, tensor([0, 0, 0, 0]), None, None, None]}
    saved = through_a_file(nn.ModuleDict({"tbes": nn.ModuleList([source])}).state_dict())
    for where in {device, "cpu"}:
        target = build(MIXED, where, weight_lists=None, **other_rows)
        nn.ModuleDict({"tbes": nn.ModuleList([target])}).load_state_dict(saved)
        assert_same_tables(target, source)


def test_safetensors_takes_it():
    safetensors = pytest.importorskip("safetensors.torch")
    source, target = build(MIXED), build(MIXED)
    target.load_state_dict(safetensors.load(safetensors.save(source.state_dict())))
    assert_same_tables(target, source)


@pytest.mark.parametrize("assign", [False, True])
def test_loading_into_a_module_from_the_meta_device(device, assign):
    source, target = build(MIXED, device, **PRUNED), build(MIXED, "meta", **PRUNED)
    (target if assign else target.to_empty(device=device)).load_state_dict(
        source.state_dict(), assign=assign
    )
    assert_same_tables(target, source)


def test_a_state_dict_without_tables_says_so():
    module = build(MIXED)
    with pytest.raises(RuntimeError, match=r'Missing key.*"table_0", "table_1"'):
        module.load_state_dict(
            {k: v for k, v in module.state_dict().items() if k[:7] not in ("table_0", "table_1")}
        )


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        (
            "table_4",
            lambda rows: rows[:-1],
            r"table_4 is torch.uint8 of shape \[10, 16\], but must",
        ),
        ("table_1", lambda rows: rows[:, :-1], "must be 20 rows of 12 bytes"),
        ("table_1", lambda rows: rows.float(), "table_1 is torch.float32"),
        ("weights_tys", lambda kinds: kinds.flip(0), r"weights_tys is \[0, 1, 4, 3, 2\], but"),
        ("D_offsets", lambda starts: starts * 2, "D_offsets is"),
        ("rows_per_table", lambda rows: rows + 1, "rows_per_table is"),
        ("index_remappings_array", lambda rows: rows + 1, "names row 20 of table 1, which has 20"),
        ("index_remappings_array", lambda rows: rows[1:], r"has shape \[3\], not \[4\]"),
    ],
)
def test_a_mismatch_is_named_and_changes_nothing(device, key, change, message):
    module, saved = build(MIXED, device, **PRUNED), build(MIXED, **PRUNED).state_dict()
    before = copy.deepcopy(module)
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict(saved | {key: change(saved[key])}, strict=False)
    assert_same_tables(module, before)


def test_assigning_weights_that_do_not_fit_changes_nothing(device):
    module = build(shapes := [(4, 8, INT8), (3, 8, INT4), (2, 4, FP16)], device)
    before, good = copy.deepcopy(module), [random_weights(*shape) for shape in shapes]
    for bad, message in [
        (good[:2], "weights for 2 of 3 tables"),
        ([*good[:2], (good[2][0][:1], None)], r"table 2 needs .*\[2, 8\].* given .*\[1, 8\]"),
        ([good[0], (good[1][0], None), good[2]], "table 1 needs"),
    ]:
        with pytest.raises(ValueError, match=message):
            module.assign_embedding_weights(bad)
    assert_same_tables(module, before)


def test_the_views_are_the_tables(device):
    module = build([(2, 4, INT8)], device, weight_lists=None)
    with pytest.raises(RuntimeError, match="there are no tables yet"):
        module(tensor([0]), tensor([0, 1]))
    module.initialize_weights()
    ((codes, scale, bias),) = module.split_embedding_weights_with_scale_bias(2)
    codes[1], scale[1], bias[1] = tensor([1, 2, 3, 4]), 2, -1
    module.initialize_weights()
    assert module(tensor([1, 0]), tensor([0, 1, 2])).tolist() == [[1, 3, 5, 7], [0] * 4]
    assert module.split_embedding_weights(False)[0][0][1, :8].tolist() == [
        0,
        64,
        0,
        188,
        1,
        2,
        3,
        4,
    ]


def test_copies_moves_and_casts_keep_the_tables(device):
    module = build(MIXED, device, managed=[1], **PRUNED)
    loaded = through_a_file(module, weights_only=False, map_location="cpu")
    assert loaded.embedding_specs[1][4] == EmbeddingLocation.HOST
    assert_same_tables(loaded, module)
    for other in (copy.deepcopy(module), loaded.to(device), copy.deepcopy(module).cpu().to(device)):
        assert other.half().type(torch.float64).embedding_specs == module.embedding_specs
        assert_same_tables(other, module)
    assert loaded.cpu().share_memory().weights_host.is_shared()
    assert loaded.to("meta").split_embedding_weights()[0][0].is_meta


@pytest.mark.gpu
def test_managed_tables_take_no_gpu_memory():
    before = torch.cuda.memory_allocated()
    module = build([(2**17, 128, INT8)], "cpu")
    module.move_to_device_with_cache(torch.device("cuda"), 0.0)
    twin = copy.deepcopy(module)
    assert torch.cuda.memory_allocated() - before < 2**20
    twin.move_to_device_with_cache(torch.device("cuda"), 1.0)
    assert torch.cuda.memory_allocated() - before > 2**24
    assert_same_tables(twin, module)


@pytest.mark.parametrize("path", sorted(SAVED.glob("*-tables.pt")), ids=lambda path: path.name)
def test_saved_samples_open(device, path):
    sample = torch.load(path, weights_only=False)
    module = build(MIXED, device, **PRUNED)
    module.load_state_dict(sample["state_dict"])
    scripted = torch.jit.load(io.BytesIO(sample["torchscript"]), map_location=device)
    for each in (module, sample["module"].to(device), scripted):
        assert_close(each(*sample["batch"]), sample["output"])


if __name__ == "__main__":
    tables = build(MIXED, **PRUNED)
    ids = batch_for(tables, 3, 4)
    whole = {
        "module": tables,
        "state_dict": tables.state_dict(),
        "batch": ids,
        "output": tables(*ids),
    }
    archive = torch.jit.script(tables).save_to_buffer()
    # The files for debugging have the paths of the machine.
    with (
        zipfile.ZipFile(io.BytesIO(archive)) as old,
        zipfile.ZipFile(cut := io.BytesIO(), "w") as new,
    ):
        for name in old.namelist():
            if not name.endswith(".debug_pkl"):
                new.writestr(name, old.read(name))
    torch.save(whole | {"torchscript": cut.getvalue()}, sys.argv[1])
