"""Discovery and the command line, on made-up plugins in a process that sees no real one."""

import json
import os
import sys
from importlib import metadata

import pytest

from oprack import core
from oprack.core import cli
from oprack.testing.processes import python_output

WORKING = """
def build_info(): return {"version": "1.0", "cuda": None, "architectures": []}
def self_test(device): assert triple(2) == 6
def triple(x): return 3 * x
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a plugin into a folder, which is then the only place where plugins are found."""

    def entry_points(group):
        found = metadata.distributions(path=[str(tmp_path)])
        return [entry for dist in found for entry in dist.entry_points.select(group=group)]

    def install(feature, source=WORKING, ops='["triple"]'):
        package = tmp_path / f"made_up_{feature}"
        info = tmp_path / f"{package.name}-1.0.dist-info"
        package.mkdir()
        info.mkdir()
        (package / "__init__.py").write_text(source)
        (package / "ops.json").write_text(ops)
        (info / "METADATA").write_text(f"Name: made-up-{feature}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[oprack.ops]\n{feature} = {package.name}\n")

    monkeypatch.setattr(metadata, "entry_points", entry_points)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{os.environ.get('PYTHONPATH', '')}")
    yield install
    for name in [name for name in sys.modules if name.startswith("made_up_")]:
        del sys.modules[name]


def test_listing_imports_neither_torch_nor_a_wheel():
    code = """
import sys
from oprack.core import cli
cli.main(["list"])
assert not [name for name in sys.modules if name == "torch" or name.endswith("._runtime")]
"""
    python_output("-c", code)


def test_list(install, capsys):
    install("good")
    install("garbled", ops="{")
    assert cli.main(["list"]) == 0
    text = capsys.readouterr().out
    assert "made-up-good 1.0  (import made_up_good)\n  triple\n" in text
    assert "broken: JSONDecodeError" in text
    cli.main(["list", "--json"])
    garbled, good = json.loads(capsys.readouterr().out)
    assert (good["wheel"], good["version"], good["ops"]) == ("made-up-good", "1.0", ["triple"])
    assert (good["error"], garbled["ops"]) == (None, [])


def test_a_broken_plugin_hides_no_other(install):
    install("bad", "raise OSError('undefined symbol')", '["halve"]')
    install("good")
    with pytest.warns(UserWarning, match="made-up-bad failed to load: OSError: undefined symbol"):
        assert list(core.load_all()) == ["good"]
    assert core.get_op("triple")(5) == core.load("good").triple(5) == 15
    with pytest.raises(core.PluginError, match="made-up-bad"):
        core.get_op("halve")


def test_what_is_absent_names_its_wheel(install):
    with pytest.raises(core.MissingWheelError, match="oprack-moe-gather, which is not installed"):
        core.get_op("gather_scale_dense_tokens")
    with pytest.raises(core.MissingWheelError, match="oprack-tbe-training"):
        core.get_op("SplitTableBatchedEmbeddingBagsCodegen")
    with pytest.raises(core.MissingWheelError, match=r"pip install \./packages/jagged_cumsum"):
        core.load("jagged_cumsum")
    with pytest.raises(LookupError, match="did you mean 'f8f8bf16_rowwise'"):
        core.get_op("f8f8bf16_row_wise")
    install("moe_gather")
    with pytest.raises(core.MissingWheelError, match=r"the installed 1\.0 is too old"):
        core.get_op("gather_scale_dense_tokens")


def test_doctor_survives_a_crash_and_reports_a_wrong_result(install, capsys):
    install("crashing", "import os; os.abort()")
    install("good")
    install("wrong", WORKING.replace("3 * x", "x"))
    assert cli.main(["doctor"]) == 1
    _, crashing, good, wrong, _ = capsys.readouterr().out.split("\n\n")
    assert "the process died with status -6" in crashing
    assert "cure:" in crashing
    assert "self-test: passed on cpu" in good
    assert "problem: AssertionError" in wrong


@pytest.mark.parametrize(
    ("version", "verdict"), [("1.6.1+cu130", "tested)"), ("1.6.10", "not tested; the tested")]
)
def test_doctor_says_whether_a_client_is_tested(install, tmp_path, capsys, version, verdict):
    (info := tmp_path / "torchrec-0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: torchrec\nVersion: {version}\n")
    assert cli.main(["doctor"]) == 0
    assert f"torchrec  {version} ({verdict}" in capsys.readouterr().out


def test_doctor_blames_a_crash_at_exit_on_its_own_wheel(install, capsys):
    install("crashing", WORKING + "import atexit, os; atexit.register(os.abort)")
    install("good")
    assert cli.main(["doctor"]) == 1
    _, crashing, good, _ = capsys.readouterr().out.split("\n\n")
    assert "the process died with status -6" in crashing
    assert "problem" not in good
