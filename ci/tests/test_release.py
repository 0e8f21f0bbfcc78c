"""What a tag releases, and the index that a release writes. The matrix installs from a real one."""

import hashlib
import subprocess
import sys
import zipfile

import pytest
from distributions import chosen_by, distributions
from package_index import write_index


def test_a_tag_releases_its_own_package_and_the_roots_releases_all():
    root, *others = distributions()
    assert chosen_by(f"oprack-v{root.version}") == [root, *others]
    (moe,) = chosen_by("moe_gather")
    assert moe.folder.name == "moe_gather"
    assert chosen_by(f"oprack-moe-gather-v{moe.version}") == [moe]
    assert [each.folder.name for each in chosen_by("core")] == ["common"]


@pytest.mark.parametrize("word", ["oprack-moe-gather-v0.0.1", "oprack-v0.0.1", "v0.3.0", "moe"])
def test_another_version_or_name_is_refused(word):
    with pytest.raises(ValueError, match=r"no tag of this checkout's versions: oprack-v"):
        chosen_by(word)


def test_pip_finds_each_release_in_the_index_and_refuses_a_changed_file(tmp_path):
    (folder := tmp_path / "index" / "made-up").mkdir(parents=True)
    for version in ("1.0", "2.0+local"):
        wheel = folder / f"made_up-{version}-py3-none-any.whl"
        with zipfile.ZipFile(wheel, "w") as archive:
            info = f"made_up-{version}.dist-info"
            archive.writestr(f"{info}/METADATA", f"Name: made-up\nVersion: {version}\n")
            archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\n")
        write_index(folder.parent)
    digest = hashlib.sha256(wheel.read_bytes()).hexdigest()

    def download(requirement, target):
        pip = [sys.executable, "-m", "pip", "--isolated", "download", "-d", tmp_path / target]
        index = ["--index-url", folder.parent.as_uri()]
        return subprocess.run([*pip, *index, requirement], capture_output=True, text=True)

    assert "Successfully downloaded" in download("made-up==1.0", "old").stdout
    assert download("made-up", "new").returncode == 0
    assert (tmp_path / "new" / wheel.name).read_bytes() == wheel.read_bytes()
    wheel.write_bytes(wheel.read_bytes() + b"\0")
    assert f"Expected sha256 {digest}" in download("made-up", "changed").stderr
