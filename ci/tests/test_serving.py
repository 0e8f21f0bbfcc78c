"""From trained tables to served ones: without TorchRec, with it, and without Python."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from clients import python
from torch import nn
from torch.utils import cpp_extension

from oprack import rowwise_quantize, tbe_inference, tbe_training
from oprack.tbe_inference import IntNBitTableBatchedEmbeddingBagsCodegen, SparseType
from oprack.testing import assert_same_bits

HERE = Path(__file__).parent
# Half a step of a row whose range is 1, or fp16's rounding below 0.5.
ERRORS = {"int8": 0.5 / 255, "int4": 0.5 / 15, "int2": 0.5 / 3, "fp16": 2**-13}


def trained(device, kind=tbe_training.SplitTableBatchedEmbeddingBagsCodegen, **options):
    bags = [nn.EmbeddingBag(rows, 16, mode="mean", device=device) for rows in (9, 300_000, 5, 7)]
    return kind.from_embeddings([*bags, bags[0]], **options)


@pytest.mark.parametrize("kind", ["Split", "Dense"])
def test_from_trained(device, kind):
    source = trained(device, getattr(tbe_training, f"{kind}TableBatchedEmbeddingBagsCodegen"))
    types = [tbe_training.SparseType(name) for name in ("int8", "int4", "int2", "fp16")]
    served = IntNBitTableBatchedEmbeddingBagsCodegen.from_trained(source, types)
    assert [spec[3] for spec in served.embedding_specs] == types
    tables, parts = source.split_embedding_weights(), served.split_embedding_weights()
    for table, pair, bits in zip(tables, parts, (8, 4, 2), strict=False):
        rows = rowwise_quantize.FloatToFusedNBitRowwiseQuantizedSBHalf(table, bits)
        assert_same_bits(torch.cat(pair, 1), rows)
        table.copy_(rowwise_quantize.FusedNBitRowwiseQuantizedSBHalfToFloat(rows, bits))
    tables[3].copy_(tables[3].half())
    batch = torch.randint(5, (30,), device=device), torch.arange(0, 31, 3, device=device)
    torch.testing.assert_close(served(*batch), source(*batch))


@pytest.mark.parametrize("row_type", [SparseType.INT8, SparseType.FP16])
def test_from_trained_refuses_a_table_that_would_overflow(device, row_type):
    source = trained(device)
    source.split_embedding_weights()[2][3, 1] = -1e5
    with pytest.raises(ValueError, match="table 2 exceeds fp16's range"):
        IntNBitTableBatchedEmbeddingBagsCodegen.from_trained(source, row_type)


def serve(device, folder, name, *other, on_oprack=True):
    python(HERE / "serving_worker.py", device, folder / name, *other, on_oprack=on_oprack)
    results = torch.load(folder / name)
    assert results["on oprack"] == on_oprack
    return results


def test_torchrec_quantizes_shards_and_scripts(device, tmp_path):
    results = serve(device, tmp_path, "ours")
    for (kind, pooled, _), output in results["outputs"].items():
        error = (output - results["float", pooled]).abs().max()
        assert ERRORS[kind] / 10 < error < (ERRORS[kind] + 2**-11) * (3 if pooled else 1)
    for output in results["loaded"].values():
        torch.testing.assert_close(output, results["outputs"]["int8", True, None])


@pytest.mark.fbgemm
def test_what_torchrec_saved_on_fbgemm_gives_its_results(device, tmp_path):
    theirs = serve(device, tmp_path, "theirs", on_oprack=False)
    ours = serve(device, tmp_path, "ours", tmp_path / "theirs")
    for sharding in (None, "row_wise"):
        assert ours["keys", sharding] == theirs["keys", sharding]
    for part in ("outputs", "loaded", "state"):
        torch.testing.assert_close(ours[part], theirs[part])


def test_a_cpp_program_serves_a_scripted_model(device, tmp_path):
    served = IntNBitTableBatchedEmbeddingBagsCodegen.from_trained(trained(device), SparseType.INT4)
    torch.jit.script(served).save(tmp_path / "model.pt")
    (libraries,) = cpp_extension.library_paths()
    build = [
        os.environ.get("CXX", "c++"),
        "-std=c++20",
        HERE.parents[1] / "docs/examples/serve.cpp",
    ]
    build += [f"-I{folder}" for folder in cpp_extension.include_paths()]
    build += [f"-L{libraries}", f"-Wl,-rpath,{libraries},--no-as-needed"]
    subprocess.run(
        [*build, "-ltorch", "-ltorch_cpu", "-lc10", "-o", tmp_path / "serve"], check=True
    )
    assert (
        "python"
        not in subprocess.check_output(["readelf", "-d", tmp_path / "serve"], text=True).split(
            "RUNPATH"
        )[0]
    )

    kernels = Path(tbe_inference.__file__).with_name("libkernels.so")
    command = [tmp_path / "serve", kernels, tmp_path / "model.pt", device]
    printed = subprocess.check_output(command, input="1 8\n299999\n\n6 6 0\n3\n", text=True)
    expected = served(torch.tensor([1, 8, 299999, 6, 6, 0, 3]), torch.tensor([0, 2, 3, 3, 6, 7]))
    torch.testing.assert_close(torch.tensor([[*map(float, printed.split())]]), expected.cpu())
