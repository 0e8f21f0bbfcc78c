"""The READMEs and docs/: their code runs, their links lead somewhere, and they are up to date."""

import re
import runpy
from pathlib import Path

import pytest
import results
import torch
from distributions import pinned
from reference import page

from oprack import core
from oprack.core.clients import TESTED
from oprack.testing.processes import python_output

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "common/README.md"]
PAGES += [*ROOT.glob("packages/*/README.md"), *ROOT.glob("docs/*.md")]


def blocks_of(path, language):
    return re.findall(rf"```{language}\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL)


def name_of(path):
    return str(path.relative_to(ROOT))


def case_of(path):
    needs_gpu = "# This needs a GPU." in path.read_text(encoding="utf-8")
    return pytest.param(path, id=name_of(path), marks=[pytest.mark.gpu] * needs_gpu)


@pytest.mark.parametrize("path", [case_of(p) for p in sorted(PAGES) if blocks_of(p, "python")])
def test_python_blocks_run(path):
    code = f"for block in {blocks_of(path, 'python')!r}: exec(block, {{}})"
    python_output("-c", code)


def test_ci_runs_every_nox_session_that_a_block_shows():
    """The matrix runs the blocks of pip commands, and the full one those of extending.md."""
    pages = [path for path in PAGES if path.name != "extending.md"]
    shown = re.findall(r"nox -s (\w+)", "".join(b for p in pages for b in blocks_of(p, "sh")))
    run = " ".join(re.findall(r"ci/nox -s (.*)", (ROOT / ".ci/run").read_text(), re.MULTILINE))
    assert shown and set(shown) <= set(run.split())


def gpu_benchmarks():
    blocks = "".join(blocks_of(ROOT / "docs/benchmarks.md", "sh"))
    return sorted(set(re.findall(r"python (packages/\S+) (?! *<)", blocks)))


@pytest.mark.parametrize("script", gpu_benchmarks())
def test_a_benchmark_says_that_it_needs_a_gpu(script, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("sys.argv", [script])
    monkeypatch.syspath_prepend((ROOT / script).parent)
    with pytest.raises(SystemExit, match="needs a CUDA GPU"):
        runpy.run_path(str(ROOT / script), run_name="__main__")


@pytest.mark.parametrize("path", sorted(PAGES), ids=name_of)
def test_links(path):
    prose = re.sub(r"```.*?```|`[^`]*`", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)
    for link in re.findall(r"\]\(([^) ]+)[^)]*\)", prose):
        name, _, anchor = link.partition("#")
        target = path.parent / name if name else path
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("feature", [plugin.feature for plugin in core.list_plugins()])
def test_the_reference_follows_the_docstrings(feature):
    written = (ROOT / "docs" / f"{feature}.md").read_text(encoding="utf-8")
    assert written == page(feature, core.load(feature)), "run `ci/nox -s docs`"


def test_the_figures_follow_the_benchmarks_json():
    for path, text in [("docs/results.md", results.page()), ("README.md", results.readme())]:
        assert (ROOT / path).read_text(encoding="utf-8") == text, "run `ci/nox -s docs`"


def test_the_doctor_calls_those_clients_tested_that_the_manual_does():
    text = (ROOT / "docs/tested.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| [\d.]+ \| [\d.]+ \| ([\d.]+) \| ([\d.]+) \|$", text, re.MULTILINE)
    for name, listed in zip(("torchrec", "transformers"), zip(*rows, strict=True), strict=True):
        assert set(TESTED[name]) == {*listed, pinned(name).partition("==")[2]}


def test_every_environment_variable_is_listed():
    sources = [ROOT / "common", *ROOT.glob("packages/*/csrc"), *ROOT.glob("packages/*/src")]
    files = [f for top in sources for f in top.rglob("*.*") if f.suffix in (".py", ".h", ".cpp")]
    text = "".join(file.read_text(encoding="utf-8") for file in files)
    used = set(re.findall(r'"(OPRACK_[A-Z_]+|FBGEMM_TBE_[A-Z_]+)"', text))
    listed = (ROOT / "docs/environment.md").read_text(encoding="utf-8")
    assert used == set(re.findall(r"`((?:OPRACK|FBGEMM)_\w+)`", listed))
