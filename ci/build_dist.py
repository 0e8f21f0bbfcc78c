"""Build a wheel and an sdist of every package, for this machine.

oprack-fbgemm-compat goes into the subfolder compat/, so that `pip install *.whl` leaves it out.
"""

import os
import subprocess
import sys
from pathlib import Path

from distributions import distributions


def build(folder: Path, output: Path, *kinds: str) -> None:
    """Without `kinds`, this makes the sdist, and then the wheel from that."""
    # A released root package pins its siblings, where one in a checkout points at their folders.
    env = {**os.environ, "OPRACK_PIN_SIBLINGS": "1"}
    # CUTLASS is installed for its headers, without the packages that it requires.
    command = [sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", *kinds]
    subprocess.run([*command, "--outdir", str(output), str(folder)], env=env, check=True)


if __name__ == "__main__":
    dist = Path(sys.argv[1]).absolute()
    for each in distributions():
        is_compat = each.name == "oprack-fbgemm-compat"
        in_place = ["--sdist", "--wheel"] * each.is_compiled  # Which keeps the compiled files.
        build(each.folder, dist / "compat" if is_compat else dist, *in_place)
