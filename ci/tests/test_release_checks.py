"""Each check of a release can fail."""

import subprocess
import zipfile

from release_checks import library_problems, problems_of


def test_a_library_that_exports_or_imports_too_much(tmp_path):
    source = tmp_path / "kernels.cpp"
    source.write_text(
        "namespace c10 { int unstable(); }\n"
        'extern "C" int aoti_torch_stable();\n'
        'extern "C" int oprack_fine() { return aoti_torch_stable(); }\n'
        'extern "C" int helper() { return c10::unstable(); }\n'
    )
    library = tmp_path / "libkernels.so"
    subprocess.run(["c++", "-shared", "-fPIC", "-Wl,-rpath,/x", source, "-o", library], check=True)
    assert [problem.split()[1:3] for problem in library_problems(library)] == [
        ["exports", "helper"],
        ["imports", "_ZN3c108unstableEv,"],
        ["has", "RUNPATH"],
    ]


def test_a_wheel_with_faulty_metadata_and_contents(tmp_path):
    wheel = tmp_path / "oprack_cutlass_quantize-9.9-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("x.dist-info/METADATA", "Version: 9.9\nRequires-Dist: oprack-core\n")
        archive.writestr("oprack/__init__.py", "")
    problems = "\n".join(problems_of(wheel))
    for expected in [
        "has no License-Expression",
        "is not the README",
        "changelog does not start with 9.9",
        "requires oprack-core",
        "LICENSE.CUTLASS is missing",
        "no entry point cutlass_quantize",
        "libkernels.so is missing",
        "oprack/__init__.py lies outside",
    ]:
        assert expected in problems
