"""benchmarks/tune.py. Without a GPU, its fit is tried on the times of a simulated card."""

import json
import random
import re
import sys
from pathlib import Path

import pytest
import torch

from oprack.cutlass_quantize._native import estimate_gemms, gemm_costs

PACKAGE = Path(__file__).parents[1]


@pytest.fixture
def tune(monkeypatch):
    monkeypatch.syspath_prepend(PACKAGE / "benchmarks")
    return __import__("tune")


def simulated(tune, rng):
    """Each of its costs is up to 1.6 times off the wheel's, and its times have 1% of noise."""
    costs = {name: value * 1.6 ** rng.uniform(-1, 1) for name, value in gemm_costs().items()}
    shapes = tune.shapes(every=4)
    times = [[ns * rng.gauss(1, 0.01) for ns in estimate_gemms([s], 114, costs)] for s in shapes]
    return tune.Measurements("Other Card", 114, shapes, times)


def test_the_fit_learns_another_card(tune):
    measured = simulated(tune, random.Random(0))
    before, after = (
        tune.regrets(measured, c) for c in (gemm_costs(), tune.fit(measured, gemm_costs()))
    )
    assert before.mean() > 1.05
    assert after.mean() < 1.005 and after.max() < 1.05


def test_the_header_is_what_the_command_writes(tune):
    written = (PACKAGE / "csrc/gemm/tuned.h").read_text()
    assert written == tune.header(re.search(r"on an (.*?)\. ", written)[1], gemm_costs())


def test_saved_times_are_refitted_under_their_cards_name(tune, tmp_path, monkeypatch):
    times, header = tmp_path / "tune.json", tmp_path / "tuned.h"
    measured = simulated(tune, random.Random(1))
    measured = measured._replace(shapes=measured.shapes[::9], times=measured.times[::9])
    times.write_text(json.dumps(measured._asdict()))
    monkeypatch.setattr(sys, "argv", ["", "--refit", f"--json={times}", f"--header={header}"])
    tune.main()
    assert "Other Card" in header.read_text()

    measured.times[0].pop()
    times.write_text(json.dumps(measured._asdict()))
    with pytest.raises(SystemExit, match="measure again"):
        tune.main()


@pytest.mark.gpu
def test_each_candidate_is_run_and_timed(tune):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an sm_90 GPU")
    measured = tune.measure([("fp8", 16, 4096, 4096, 1, False), ("fp8", 300, 512, 512, 4, True)], 1)
    assert all(max(times) > 1.1 * min(times) > 0 for times in measured.times)
    assert len(tune.regrets(measured, gemm_costs())) == 2
