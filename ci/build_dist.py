"""Build a wheel and an sdist of every package.

oprack-fbgemm-compat goes into the subfolder compat/, so that `pip install *.whl` leaves it out.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# CUTLASS is installed for its headers, without the packages that it requires.
IN_THIS_ENVIRONMENT = ["--no-isolation", "--skip-dependency-check"]


def build_all(checkout: Path, output: Path) -> None:
    # A released root package pins its siblings, where one in a checkout points at their folders.
    env = {**os.environ, "OPRACK_PIN_SIBLINGS": "1"}
    for folder in [checkout, checkout / "common", *sorted(checkout.glob("packages/*/"))]:
        target = output / "compat" if folder.name == "fbgemm_compat" else output
        command = [sys.executable, "-m", "build", *IN_THIS_ENVIRONMENT, "--sdist", "--wheel"]
        command += ["--outdir", str(target)]
        subprocess.run([*command, str(folder)], env=env, check=True)


if __name__ == "__main__":
    build_all(ROOT, Path(sys.argv[1]).absolute())
