import importlib

import pytest


@pytest.fixture(scope="session")
def fbgemm_gpu(pytestconfig):
    """oprack's, imported into this process."""
    if pytestconfig.getoption("--fbgemm"):
        pytest.skip("with --fbgemm, FBGEMM has the names in this process")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPRACK_REPLACE_FBGEMM", "1")
        module = importlib.import_module("fbgemm_gpu")
    assert module.__version__.endswith("+oprack")
    return module
