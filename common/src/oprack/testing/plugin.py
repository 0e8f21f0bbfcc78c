"""The pytest plugin: the `device` fixture, the marks, and fixed seeds."""

import gc
from collections.abc import Iterator

import hypothesis
import pytest
import torch

from oprack.core import fbgemm_provider


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--large", action="store_true", help="run the largest and longest tests")
    parser.addoption("--fbgemm", action="store_true", help="run the comparisons with FBGEMM")
    parser.addoption("--soak", action="store_true", help="look for leaks over 100,000 calls")
    parser.addoption("--bad-inputs", type=int, default=100, help="how many to generate per op")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("--fbgemm") and fbgemm_provider() == "oprack":
        raise pytest.UsageError("--fbgemm needs FBGEMM itself, but oprack stands in for it")
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU")
    config.addinivalue_line("markers", "large: needs minutes, or up to 70 GB; run with --large")
    config.addinivalue_line("markers", "fbgemm: needs FBGEMM installed; run with --fbgemm")
    config.addinivalue_line("markers", "soak: makes 100,000 calls; run with --soak")
    config.addinivalue_line("markers", "torchscript: needs torch.jit's script, trace or load")
    hypothesis.settings.register_profile(
        "oprack",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=60,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("oprack")


def pytest_collection_finish() -> None:
    gc.freeze()  # Or each garbage collection would go through all tests, and all that they import.


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("torchscript") and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no torch.jit.script")
    for mark in ("large", "fbgemm", "soak"):
        if item.get_closest_marker(mark) and not item.config.getoption(f"--{mark}"):
            pytest.skip(f"needs --{mark}")


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    reports = terminalreporter.stats.get("passed", [])
    counts = [v for report in reports for key, v in report.user_properties if key == "bad inputs"]
    for where in sorted({device for device, _, _ in counts}):
        trials, refusals = zip(*(row[1:] for row in counts if row[0] == where), strict=True)
        terminalreporter.write_line(
            f"generated bad input on {where}: {sum(trials)} calls in {len(trials)} tests; "
            f"{sum(refusals)} refused, the rest equal to the reference"
        )


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request: pytest.FixtureRequest) -> str:
    return str(request.param)


@pytest.fixture(autouse=True)
def _isolate(request: pytest.FixtureRequest) -> Iterator[None]:
    torch.manual_seed(0)
    yield
    if request.node.get_closest_marker("large"):
        torch.cuda.empty_cache()
