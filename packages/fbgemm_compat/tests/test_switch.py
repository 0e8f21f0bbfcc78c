"""Which `fbgemm_gpu` a new process gets, and what it says when wheels are absent."""

import os
import textwrap
from importlib import metadata

import pytest

from oprack import core
from oprack.testing.processes import run_python

SHOW = "import fbgemm_gpu; print(fbgemm_gpu.__version__)"
OURS, THEIRS = "1.8.0+oprack\n", "theirs\n"
alone = pytest.mark.skipif(core.fbgemm_provider() == "FBGEMM", reason="FBGEMM is installed")


def python(*arguments, path=None, switch=None):
    paths = os.pathsep.join(map(str, filter(None, [path, os.environ.get("PYTHONPATH")])))
    return run_python(*arguments, OPRACK_REPLACE_FBGEMM=switch, PYTHONPATH=paths or None)


@pytest.fixture
def fbgemm(tmp_path):
    """A folder that holds a mock of FBGEMM."""
    package = tmp_path / "site" / "fbgemm_gpu"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("__version__ = 'theirs'")
    (package / "sll.py").touch()
    return package.parent


def provider(code="", **options):
    show = "from oprack.core.provider import examine_provider as e; print(*e(), sep='\\n')"
    return python("-c", f"{code}\n{show}", **options).stdout


@alone
def test_without_fbgemm_installing_is_enough(tmp_path):
    (tmp_path / "fbgemm_gpu" / "__pycache__").mkdir(parents=True)  # As an uninstall leaves it.
    assert python("-c", SHOW, path=tmp_path).stdout == OURS
    assert provider().startswith("oprack (oprack-fbgemm-compat 0.")


def test_it_imports_on_a_torch_without_jit_load():
    done = python("-c", f"import torch; vars(torch.jit).pop('load', None); {SHOW}", switch="1")
    assert done.stdout == OURS, done.stderr


@pytest.mark.parametrize("switch", [None, "", "0"])
def test_an_installed_fbgemm_stays_in_use(fbgemm, switch):
    assert python("-c", SHOW, path=fbgemm, switch=switch).stdout == THEIRS
    assert provider(path=fbgemm, switch=switch) == (
        "FBGEMM (OPRACK_REPLACE_FBGEMM=1 selects oprack)\n[]\n"
    )


@alone
def test_so_does_one_that_is_later_on_the_path(fbgemm):
    assert python("-c", f"import sys; sys.path.append({str(fbgemm)!r}); {SHOW}").stdout == THEIRS


def test_the_switch_reaches_spawned_workers_even_if_the_program_sets_it(fbgemm, tmp_path):
    program = """
        import importlib.util, multiprocessing, os

        def show():
            import fbgemm_gpu
            assert importlib.util.find_spec("fbgemm_gpu.sll") is None
            print(fbgemm_gpu.__version__, flush=True)

        if __name__ == "__main__":
            os.environ["OPRACK_REPLACE_FBGEMM"] = "1"
            worker = multiprocessing.get_context("spawn").Process(target=show)
            worker.start()
            worker.join()  # Or the two lines could mix.
            show()
    """
    (tmp_path / "program.py").write_text(textwrap.dedent(program))
    assert python(tmp_path / "program.py", path=fbgemm).stdout == 2 * OURS


def test_a_mistyped_switch_is_an_error(fbgemm):
    message = "OPRACK_REPLACE_FBGEMM must be 0 or 1, but is 'yes'"
    assert message in python("-c", SHOW, path=fbgemm, switch="yes").stderr
    assert message in provider(path=fbgemm, switch="yes")


def test_doctor_notices_a_switch_that_has_no_effect(fbgemm):
    options = {"path": fbgemm, "switch": "1"}
    assert provider(**options).startswith("oprack (")
    unread = "import sys; sys.meta_path.remove(sys.modules['oprack.fbgemm_compat']._Switch)"
    assert "has not read the .pth file" in provider(unread, **options)
    absent = f"{unread}; import importlib.metadata as m; m.distributions = lambda name: []"
    assert "oprack-fbgemm-compat is not installed" in provider(absent, **options)


def test_startup_imports_no_torch():
    modules = python("-c", "import sys; print(*sys.modules)").stdout.split()
    ours = [name for name in modules if name.startswith(("oprack.", "torch", "fbgemm"))]
    assert ours == ["oprack.fbgemm_compat"]


def test_owns_no_file_in_fbgemms_folder():
    tops = {file.parts[0] for file in metadata.files("oprack-fbgemm-compat")}
    assert "oprack_fbgemm_compat.pth" in tops
    assert "fbgemm_gpu" not in tops


def test_absent_and_broken_wheels_are_named():
    program = """
        import sys, torch
        from importlib import metadata

        absent = "tbe_training", "tbe_inference", "moe_gather"
        kept = [e for e in metadata.entry_points(group="oprack.ops") if e.name not in absent]
        metadata.entry_points = lambda group: kept
        sys.modules["oprack.permute_embeddings._runtime"] = None

        import fbgemm_gpu.experimental.gen_ai
        from fbgemm_gpu.split_table_batched_embeddings_ops_common import CacheAlgorithm
        from fbgemm_gpu.split_table_batched_embeddings_ops_inference import *

        print(torch.ops.fbgemm.asynchronous_complete_cumsum(torch.tensor([2])))
        for use in [
            "torch.ops.fbgemm.index_shuffling(torch.ones(1, 2))",
            "from fbgemm_gpu.split_table_batched_embeddings_ops_common import SplitState",
            "IntNBitTableBatchedEmbeddingBagsCodegen([('a', 1, 4, SparseType.INT8, 3)])",
            "torch.ops.fbgemm.kt_regroup_arguments(torch.ones(1), [], [], [])",
            "torch.ops.fbgemm.invert_permute(torch.tensor([0]))",
        ]:
            try:
                exec(use)
            except (AttributeError, ImportError, NotImplementedError) as error:
                print(error)
    """
    done = python("-c", textwrap.dedent(program), switch="1")
    works, op, name, used, *broken = done.stdout.splitlines()
    assert works == "tensor([0, 2])"
    assert "oprack-moe-gather, which is not installed" in op
    assert "oprack-tbe-training, which is not installed" in name
    assert "oprack-tbe-inference, which is not installed" in used
    assert ["oprack-permute-embeddings failed to load" in line for line in broken] == [True] * 2


def test_oprack_is_never_its_own_oracle_or_rival():
    done = python("-m", "pytest", "--fbgemm", "--collect-only", __file__, switch="1")
    assert "--fbgemm needs FBGEMM itself" in done.stderr
    done = python("-c", "import oprack.bench as b; print(b.find_peer('fbgemm_gpu'))", switch="1")
    assert (done.stdout, "oprack stands in for it" in done.stderr) == ("None\n", True)
