"""The build's choice of target, with stand-ins for nvcc and nvidia-smi."""

import pytest

from oprack_build import toolchain


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def set_up(gpus=None, nvcc="13.0", arch_list=None):
        (tmp_path / "bin").mkdir()
        outputs = {
            "nvidia-smi": gpus,
            "nvcc": nvcc and f"Cuda compilation tools, release {nvcc}, V",
        }
        for name, output in outputs.items():
            if output:
                (tmp_path / "bin" / name).write_text(f"#!/bin/sh\necho '{output}'\n")
                (tmp_path / "bin" / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path / "bin"))
        monkeypatch.setenv("CUDA_HOME", str(tmp_path))
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", arch_list or "")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return set_up


@pytest.mark.parametrize(
    ("setting", "version", "reason"),
    [
        ({}, "cpu", "no GPU"),
        ({"gpus": "7.5"}, "cpu", "no GPU of sm_80 or later"),
        ({"gpus": "9.0", "nvcc": False}, "cpu", "nvcc was not found"),
        ({"gpus": "9.0\n9.0"}, "cu130.sm90a", "visible GPU"),
        ({"gpus": "8.9", "nvcc": "12.10"}, "cu1210.sm89", "visible GPU"),
        ({"gpus": "9.0", "arch_list": "8.6"}, "cu130.sm86", "TORCH_CUDA_ARCH_LIST"),
        ({"arch_list": "7.5 12.0+PTX;9.0;8.0"}, "cu130.sm80.sm90a.sm120", "TORCH_CUDA_ARCH_LIST"),
    ],
)
def test_target(machine, setting, version, reason):
    machine(**setting)
    target = toolchain.choose_target()
    assert target.local_version == version
    assert reason in target.reason


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"arch_list": "9.0", "nvcc": False}, "nvcc was not found"),
        ({"arch_list": "Hopper"}, "has 'Hopper'"),
        ({"arch_list": "7.0"}, "8.0 or later"),
        ({"gpus": "8.0", "nvcc": "12.6"}, "needs CUDA toolkit 12.8 or later, but .* is 12.6"),
    ],
)
def test_an_impossible_request_is_an_error(machine, setting, message):
    machine(**setting)
    with pytest.raises(toolchain.BuildError, match=message):
        toolchain.choose_target()


def test_ptx_is_for_the_plain_target():
    assert toolchain.parse_archs("9.0+PTX")[0].flags() == [
        "-gencode=arch=compute_90a,code=sm_90a",
        "-gencode=arch=compute_90,code=compute_90",
    ]


def test_an_old_torch_is_refused(tmp_path, monkeypatch):
    (tmp_path / "version.py").write_text("__version__ = '2.9.1+cpu'")
    monkeypatch.setenv("OPRACK_TORCH_DIR", str(tmp_path))
    with pytest.raises(toolchain.BuildError, match=r"2\.11 or later"):
        toolchain.find_torch()
