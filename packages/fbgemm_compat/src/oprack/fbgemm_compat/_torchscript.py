"""Lets `torch.jit.load` open the files that hold FBGEMM's own quantized table module."""

import functools
import os
import tempfile
from typing import Any

import torch

from ._discovery import load


@functools.cache  # The module that calls this can be reloaded.
def convert_while_loading() -> None:
    """torch has no hook for the C++ classes that such a file names, so this wraps the function."""
    if not hasattr(torch.jit, "load"):  # torch 2.16 has dropped it.
        return
    usual: Any = torch.jit.load

    @functools.wraps(usual)
    def load_torchscript(f: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            return usual(f, *arguments, **keywords)
        except RuntimeError as error:
            if "torch.classes.fbgemm." not in str(error):
                raise
        with tempfile.TemporaryDirectory() as folder:
            converted = os.path.join(folder, "converted.pt")
            load("tbe_inference").convert_torchscript(f, converted)
            return usual(converted, *arguments, **keywords)

    torch.jit.load = load_torchscript
