import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from oprack.bench import Race, Row
from oprack.bench.race import Result, run_row
from oprack.bench.report import geometric_means, tables


@pytest.mark.parametrize("rival", [torch.neg, lambda x: x * torch.nan, lambda x: x[1:]])
def test_results_are_compared_before_timing(device, rival):
    race = Race(
        lambda: (torch.ones(4, device=device),), {"oprack": torch.clone, "torch": rival}, 32
    )
    with pytest.raises(AssertionError, match="oprack and torch differ"):
        run_row("wheel", Row("op", "shape", lambda _: race), device, rounds=1, copy_rate=1.0)


@pytest.mark.parametrize(
    ("results", "message"),
    [(None, "no result to compare"), (lambda side, x: side(y := x[0].clone()) or y, "differ")],
)
def test_sides_that_work_in_place_are_compared_too(device, results, message):
    sides = {"oprack": lambda x: x.__setitem__(0, 2), "torch": lambda x: x.__setitem__(0, 3)}
    race = Race(lambda: (torch.ones(4, device=device),), sides, 32, results=results)
    with pytest.raises(AssertionError, match=message):
        run_row("wheel", Row("op", "shape", lambda _: race), device, rounds=1, copy_rate=1.0)


def test_report():
    results = [
        Result("w", "op", "a", {"oprack": 10, "fbgemm": 20, "torch": 5}, {"oprack": 12}, 9, 0),
        Result("w", "op", "b", {"oprack": 10, "fbgemm": 80}, {"oprack": 12}, 5, 0),
    ]
    assert geometric_means(results) == {"w": {"fbgemm": pytest.approx(4)}}
    cells = [cell.strip() for cell in tables(results).splitlines()[6].split("|")[1:-1]]
    assert cells == ["op", "a", "10.0", "20.0", "2.00x", "5.0", "0.50x", "90%", "12.0 / - / -"]


def test_command_without_fbgemm(tmp_path):
    code = "import sys, oprack.bench.__main__ as b; sys.modules['fbgemm_gpu'] = None; b.main()"
    output = tmp_path / "bench.json"
    options = ["jagged_cumsum", "--match", "n=1000 ", "--rounds", "1", "--json", output]
    done = subprocess.run(
        [sys.executable, "-c", code, *options],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "racing PyTorch alone" in done.stderr
    assert "[1/1] asynchronous_complete_cumsum n=1000 int32" in done.stderr
    (row,) = json.loads(output.read_text())["rows"]
    assert set(row["eager_us"]) == {"oprack", "torch"}
