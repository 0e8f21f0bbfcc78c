"""Running a client of FBGEMM in a process of its own, on oprack or on FBGEMM itself."""

from oprack.core.provider import SWITCH
from oprack.testing.processes import python_output


def python(*arguments, on_oprack=True):
    env = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return python_output(*arguments, **env, **{SWITCH: str(int(on_oprack))})
