"""Running a client of FBGEMM in a process of its own, on oprack or on FBGEMM itself."""

import os
import subprocess
import sys


def python(*arguments, on_oprack=True):
    env = {**os.environ, "OPRACK_REPLACE_FBGEMM": str(int(on_oprack))}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, *arguments], env=env, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
