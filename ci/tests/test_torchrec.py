"""Unmodified TorchRec on oprack. It runs in other processes, so that this one may hold FBGEMM."""

import re
import tempfile
from pathlib import Path

import pytest
import torch
from clients import python
from torchrec_cases import CASES, CHECKPOINTED, STEPS, train_twin

HERE = Path(__file__).parent


def ranks_on(device):
    return 2 if device == "cpu" else min(2, torch.cuda.device_count())


def torchrun(device, *arguments, **options):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    ranks = f"--nproc-per-node={ranks_on(device)}"
    return python("-m", "torch.distributed.run", ranks, *loopback, *arguments, **options)


def work(device, *job, on_oprack=True):
    with tempfile.NamedTemporaryFile() as file:
        torchrun(device, HERE / "torchrec_worker.py", device, file.name, *job, on_oprack=on_oprack)
        results = torch.load(file.name)
    assert results["on oprack"] == [on_oprack] * ranks_on(device)
    return results


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def trained(request):
    return work(request.param, "train")


@pytest.mark.parametrize("name", CASES)
def test_sharded_training_equals_plain_pytorch(trained, name):
    losses, state = train_twin(CASES[name], ranks=len(trained["on oprack"]))
    torch.testing.assert_close(trained[name]["losses"], losses, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(trained[name]["state"], state, rtol=1e-5, atol=1e-5)


def test_the_default_planner_both_replicates_and_shards(trained):
    if len(trained["on oprack"]) == 1:
        pytest.skip("needs two ranks")
    assert {"data_parallel"} < set(trained["default planner"]["shardings"])


def test_sum_and_mean_tables_share_their_variable_batch_output(trained):
    assert trained["shared variable-batch output"]["shared_output_calls"] == 2 * STEPS


@pytest.mark.fbgemm
def test_checkpoints_move_between_fbgemm_and_oprack(device, tmp_path):
    first = work(device, "checkpoints", tmp_path / "1", on_oprack=False)
    second = work(device, "checkpoints", tmp_path / "2", tmp_path / "1")
    third = work(device, "checkpoints", tmp_path / "3", tmp_path / "2", on_oprack=False)
    for name in CHECKPOINTED:
        for writer, reader in [(first, second), (second, third)]:
            torch.testing.assert_close(
                reader[name]["resumed"], writer[name]["uninterrupted"], rtol=1e-5, atol=1e-5
            )


def train_example(device, *options, on_oprack=True):
    # At the default rate, batches this small make the loss jump about.
    small = ["--max-rows", "1000", "--batch-size", "64", "--rate", "0.003", "--device", device]
    example = HERE.parents[1] / "docs" / "examples" / "torchrec_dlrm.py"
    eager = ["--eager"] * (device == "cpu")
    output = torchrun(device, example, *small, *eager, *options, on_oprack=on_oprack)
    assert ("+oprack" in output) == on_oprack
    return [float(loss) for loss in re.findall(r"loss (\S+),", output)]


def test_the_example_learns(device):
    losses = train_example(device, "--steps", "40")
    assert len(losses) == 5
    assert losses[-1] < losses[0] / 2


@pytest.mark.fbgemm
def test_the_example_has_fbgemms_losses():
    """Only at first: once a last bit has flipped a ReLU, two right runs drift apart."""
    options = ["--pipeline", "--steps", "5"]
    ours, theirs = (train_example("cpu", *options, on_oprack=on) for on in (True, False))
    assert len(ours) == 5
    assert ours == pytest.approx(theirs, abs=1e-3)
