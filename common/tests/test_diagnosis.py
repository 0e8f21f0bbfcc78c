import dataclasses

import pytest

from oprack.core.diagnosis import System, runs_on, system_problems, wheel_problems

H100 = System("2.11.0+cu130", "13.0", "580.95.05", [{"name": "H100", "arch": 90}])
BUILD = {"cuda": "13.0", "architectures": ["sm_90a"]}


def test_a_matching_machine_has_no_problem():
    assert system_problems(H100) == wheel_problems(H100, "x", BUILD) == []
    assert (
        system_problems(System("2.13.0+cpu")) == wheel_problems(System("2.13.0"), "x", BUILD) == []
    )


@pytest.mark.parametrize(
    ("change", "cause", "cure"),
    [
        ({"torch": None, "error": "no module"}, "does not import: no module", "pip install"),
        ({"torch": "2.9.1"}, "2.9.1 lacks the stable ABI", "torch>=2.11"),
        ({"torch_cuda": None, "gpus": []}, "is CPU-only", "CUDA build of torch"),
        ({"driver": "570.1"}, "driver 570.1 is too old", "driver 580 or later"),
    ],
)
def test_system_problems(change, cause, cure):
    (problem,) = system_problems(dataclasses.replace(H100, **change))
    assert cause in problem.cause
    assert cure in problem.cure


@pytest.mark.parametrize(
    ("change", "build", "cause", "cure"),
    [
        ({}, {"cuda": None, "architectures": []}, "the CPU only", "TORCH_CUDA_ARCH_LIST=9.0"),
        (
            {"gpus": [{"name": "A100", "arch": 80}]},
            BUILD,
            "A100 is sm_80",
            "TORCH_CUDA_ARCH_LIST=8.0",
        ),
        ({"gpus": [{"name": "T4", "arch": 75}]}, BUILD, "T4 is sm_75", "sm_80 or later"),
        ({"driver": "570.1"}, BUILD, "the wheel was built with CUDA 13.0", "older nvcc"),
    ],
)
def test_wheel_problems(change, build, cause, cure):
    (problem,) = wheel_problems(dataclasses.replace(H100, **change), "x", build)
    assert cause in problem.cause
    assert cure in problem.cure


def test_a_plugin_without_native_code_suits_any_gpu():
    assert wheel_problems(H100, "x", {"cuda": None, "architectures": None}) == []


def test_which_code_runs_where():
    def runs(architecture):
        return [gpu for gpu in (80, 86, 89, 90, 100) if runs_on(architecture, gpu)]

    assert runs("sm_86") == [86, 89]
    assert runs("sm_86+PTX") == [86, 89, 90, 100]
    assert runs("sm_90a") == [90]
