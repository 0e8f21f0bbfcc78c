"""Unmodified TorchRec on oprack. It runs in other processes, so that this one may hold FBGEMM."""

import dataclasses
import functools
import re
import tempfile
from pathlib import Path

import pytest
import torch
from clients import python
from torchrec_cases import (
    CACHED,
    CASES,
    CHECKPOINTED,
    COMM_ERRORS,
    COMMS,
    STEPS,
    TABLES,
    initial_state,
    train_twin,
)

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "docs" / "examples"


def ranks_on(device):
    return 2 if device == "cpu" else min(2, torch.cuda.device_count())


def torchrun(device, *arguments, ranks=None, **options):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    count = f"--nproc-per-node={ranks or ranks_on(device)}"
    return python("-m", "torch.distributed.run", count, *loopback, *arguments, **options)


def work(device, *job, on_oprack=True, ranks=None):
    with tempfile.NamedTemporaryFile() as file:
        worker = HERE / "torchrec_worker.py"
        torchrun(device, worker, device, file.name, *job, on_oprack=on_oprack, ranks=ranks)
        results = torch.load(file.name)
    assert results["on oprack"] == [on_oprack] * (ranks or ranks_on(device))
    return results


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def trained(request):
    return work(request.param, "train")


@pytest.mark.parametrize("name", CASES)
def test_sharded_training_equals_plain_pytorch(trained, name):
    losses, state = train_twin(CASES[name], ranks=len(trained["on oprack"]))
    torch.testing.assert_close(trained[name]["losses"], losses, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(trained[name]["state"], state, rtol=1e-5, atol=1e-5)
    assert (trained[name]["cached_rows"] > 0) == (CASES[name].compute_kernel == CACHED)


def test_the_default_planner_both_replicates_and_shards(trained):
    if len(trained["on oprack"]) == 1:
        pytest.skip("needs two ranks")
    assert {"data_parallel"} < set(trained["default planner"]["shardings"])


def test_sum_and_mean_tables_share_their_variable_batch_output(trained):
    assert trained["shared variable-batch output"]["shared_output_calls"] == 2 * STEPS


def test_quantized_comms_train_within_their_formats_errors(device):
    """Two ranks share the GPU if there is only one."""
    results, start = work(device, "comms", ranks=2), initial_state(next(iter(COMMS.values())))

    def update(state):
        return torch.cat([(state[name] - start[name]).flatten() for name in TABLES])

    twin = functools.cache(lambda case: update(train_twin(case, ranks=2)[1]))
    for name, case in COMMS.items():
        exact = twin(dataclasses.replace(case, comms=None))
        error = (update(results[name]["state"]) - exact).norm() / exact.norm()
        assert 2e-5 < error < max(COMM_ERRORS.get(kind, 0) for kind in case.comms), name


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


def test_the_example_learns(device):
    # At the default rate, batches this small make the loss jump about.
    small = ["--max-rows", "1000", "--batch-size", "64", "--rate", "0.003", "--device", device]
    eager = ["--eager"] * (device == "cpu")
    output = torchrun(device, EXAMPLES / "torchrec_dlrm.py", *small, *eager, "--steps", "40")
    assert "+oprack" in output
    losses = [float(loss) for loss in re.findall(r"loss (\S+),", output)]
    assert len(losses) == 5
    assert losses[-1] < losses[0] / 2


@pytest.mark.fbgemm
def test_the_example_follows_float64_as_fbgemm_does(tmp_path):
    curves = []
    for on_oprack in (True, False):
        file = tmp_path / str(on_oprack)
        torchrun("cpu", HERE / "dlrm_worker.py", file, ranks=1, on_oprack=on_oprack)
        version, losses, errors = torch.load(file)
        assert ("+oprack" in version) == on_oprack
        assert len(errors) > len(losses) == 300 and errors.max() < 1e-5
        assert losses[-8:].mean() < losses[:8].mean() / 100
        curves.append(losses[:5])
    torch.testing.assert_close(*curves, rtol=1e-4, atol=0)


def graphed_losses(device, *options):
    example = EXAMPLES / "graphed_dlrm.py"
    small = ["--max-rows", "1000", "--batch-size", "256" if device == "cuda" else "32"]
    output = python(example, *small, "--rate", "0.003", "--eager", "--device", device, *options)
    (replayed,) = re.findall(r"(\d+) steps were replayed", output)
    return [float(loss) for loss in re.findall(r"loss (\S+),", output)], int(replayed)


def test_the_graphed_example_has_the_plain_loops_losses(device):
    steps = ["--steps", "1000" if device == "cuda" else "40"]
    (graphed, replayed), (plain, _) = (
        graphed_losses(device, *steps, *way) for way in ([], ["--no-graph"])
    )
    assert len(plain) == 5 and plain[-1] < plain[0] / 2
    assert graphed == pytest.approx(plain, rel=0.01)
    assert replayed > 500 or device == "cpu"
