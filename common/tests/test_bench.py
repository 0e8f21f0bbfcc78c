import json
from pathlib import Path

import pytest
import torch

from oprack.bench import Race, Row
from oprack.bench.chart import chart
from oprack.bench.race import Result, run_row
from oprack.bench.report import geometric_means, tables
from oprack.testing.processes import python_output, run_python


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


RESULTS = [
    Result("w", "op", "a", {"oprack": 10, "fbgemm": 20, "torch": 5}, {"oprack": 12}, 9, 0),
    Result("w", "op", "b", {"oprack": 10, "fbgemm": 80}, {"oprack": 12}, 5, 0),
]


def test_report():
    assert geometric_means(RESULTS) == {"w": {"fbgemm": pytest.approx(4)}}
    cells = [cell.strip() for cell in tables(RESULTS).splitlines()[6].split("|")[1:-1]]
    assert cells == ["op", "a", "10.0", "20.0", "2.00x", "5.0", "0.50x", "90%", "12.0 / - / -"]


def test_the_chart_has_every_raced_row_and_the_mean_of_those_that_count():
    loss = Result("w", "op", "c", {"oprack": 10, "fbgemm": 5}, {}, 5, 0, in_mean=False)
    alone = Result("v", "op", "d", {"oprack": 10}, {}, 5, 0)
    (axes,) = chart([*RESULTS, loss, alone], "a card").axes
    ratios = {dots.get_label(): dots.get_offsets()[:, 0].tolist() for dots in axes.collections}
    assert ratios == {
        "Rows in the mean": [2, 8],
        "Other rows": [0.5],
        "Geometric mean": [pytest.approx(4)],
    }
    assert [label.get_text() for label in axes.get_yticklabels()] == ["w  4.00x"]


def test_command_without_fbgemm_and_then_its_plot(tmp_path):
    code = "import sys, oprack.bench.__main__ as b; sys.modules['fbgemm_gpu'] = None; b.main()"
    output, plot = tmp_path / "bench.json", tmp_path / "speed.svg"
    packages = Path(__file__).parents[2] / "packages"
    options = ["jagged_cumsum", "--match", "n=1000 ", "--rounds", "1", "--packages", packages]
    done = run_python("-c", code, *options, "--json", output)
    assert done.returncode == 0, done.stderr
    assert "racing PyTorch alone" in done.stderr
    assert "[1/1] asynchronous_complete_cumsum n=1000 int32" in done.stderr
    record = json.loads(output.read_text())
    (row,) = record["rows"]
    assert set(row["eager_us"]) == {"oprack", "torch"}

    draw = "-m", "oprack.bench", "--json", output, "--plot", plot
    assert "no row was raced against FBGEMM" in run_python(*draw).stderr
    times = row["gpu_us"] or row["eager_us"]
    times["fbgemm"] = 3 * times["oprack"]
    output.write_text(json.dumps(record))
    assert "3.00x FBGEMM" in python_output(*draw)
    assert "jagged_cumsum  3.00x" in plot.read_text()
