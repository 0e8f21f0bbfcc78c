"""The wheel's kernel library: loading it, the facts of its build, and the errors it records."""

import atexit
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
_shown_warnings: dict[Any, Any] = {}


def _warn(message: bytes) -> None:
    # Messages hold ids, so Python's own record of those that it has shown would grow without end.
    if len(_shown_warnings) > 1000:
        _shown_warnings.clear()
    warnings.warn_explicit(
        message.decode(), UserWarning, DISTRIBUTION, 0, __name__, _shown_warnings
    )


def _handle_warning(message: bytes) -> bool:
    """torch only prints an op's warning, unless the call is inside one of its own functions."""
    try:
        _warn(message)
    except UserWarning:  # A filter has made it an error, which cannot be raised from here.
        return False
    return True


_warning_handler = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p)(_handle_warning)
kernel_library.oprack_set_warning_handler(_warning_handler)
atexit.register(kernel_library.oprack_set_warning_handler, None)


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
        _warn(text.value)
    if kernel_library.oprack_take_record(False, text, len(text)):
        raise RuntimeError(text.value.decode())
