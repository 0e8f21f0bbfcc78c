"""Build a wheel and an sdist of the root package, oprack-core and every op wheel."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def build_all(checkout: Path, output: Path) -> None:
    # A released root package pins its siblings, where one in a checkout points at their folders.
    env = {**os.environ, "OPRACK_PIN_SIBLINGS": "1"}
    for folder in [checkout, checkout / "common", *sorted(checkout.glob("packages/*/"))]:
        command = [sys.executable, "-m", "build", "--sdist", "--wheel", "--outdir", str(output)]
        subprocess.run([*command, str(folder)], env=env, check=True)


if __name__ == "__main__":
    build_all(ROOT, Path(sys.argv[1]).absolute())
