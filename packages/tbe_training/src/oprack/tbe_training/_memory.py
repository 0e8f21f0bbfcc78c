"""How much memory the host and a GPU have left."""

import math
import re
from pathlib import Path

import torch

_CGROUP_LIMITS = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"]


def check_can_pin(needed: int) -> None:
    """Pinned memory cannot be paged out, so the system would kill a process that takes too much."""
    (kilobytes,) = re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())
    limits = [file.read_text().strip() for file in map(Path, _CGROUP_LIMITS) if file.exists()]
    available = min([1024 * int(kilobytes), *(int(each) for each in limits if each != "max")])
    if needed > available:
        raise RuntimeError(
            "the host is out of memory (DefaultCPUAllocator: can't allocate memory). Tried to pin "
            f"{needed:,} bytes for tables, but {available:,} are available"
        )


def free_bytes(device: torch.device) -> float:
    """What this process may still allocate on a GPU, less a tenth for the allocator's rounding."""
    if device.type != "cuda":
        return math.inf
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    usable = min(free + torch.cuda.memory_reserved(device), allowed)
    return 0.9 * (usable - torch.cuda.memory_allocated(device))
