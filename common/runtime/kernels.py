"""The wheel's kernel library: loading it, the facts of its build, and the errors it records."""

import ctypes
import importlib
import warnings
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

_FOLDER = Path(__file__).parents[1]
DISTRIBUTION = "oprack-" + _FOLDER.name.replace("_", "-")

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 11):
    raise ImportError(f"{DISTRIBUTION} needs torch 2.11 or later, not {torch.__version__}")
try:
    kernel_library = ctypes.CDLL(str(_FOLDER / "libkernels.so"))
except OSError as error:
    raise ImportError(f"{DISTRIBUTION} cannot load its kernels ({error}); reinstall it") from error
kernel_library.oprack_used_gpus.restype = ctypes.c_uint64
kernel_library.oprack_take_record.restype = ctypes.c_bool
kernel_library.oprack_take_record.argtypes = [ctypes.c_bool, ctypes.c_char_p, ctypes.c_int]

library = torch.library.Library("oprack", "FRAGMENT")
ops = torch.ops.oprack


def build_info() -> dict[str, Any]:
    """Return the wheel's `version`, its `cuda` release (None if CPU-only) and `architectures`."""
    facts = importlib.import_module(".._native", __package__)
    return {
        "version": metadata.version(DISTRIBUTION),
        "cuda": facts.cuda_version or None,
        "architectures": [f"sm_{name}" for name in facts.architectures.split(",") if name],
    }


def check_errors() -> None:
    """Wait for the GPU, then raise and clear any bad input that this wheel's kernels recorded.

    Ordinary calls raise such a record too, once they find it. CUDA graph replays make no calls,
    so use this after them.
    """
    used = kernel_library.oprack_used_gpus()
    for device in range(used.bit_length()):
        if used >> device & 1:
            torch.cuda.synchronize(device)
    surface_errors()


def surface_errors() -> None:
    """Warn of and raise what the kernels have recorded so far, without waiting."""
    text = ctypes.create_string_buffer(1024)
    if kernel_library.oprack_take_record(True, text, len(text)):
        warnings.warn(text.value.decode(), stacklevel=3)
    if kernel_library.oprack_take_record(False, text, len(text)):
        raise RuntimeError(text.value.decode())
