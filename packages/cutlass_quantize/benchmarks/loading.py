"""The peak memory of `from_pretrained`, beside the sizes of the checkpoint and of the model.

On the CPU it is the growth of the process's anonymous memory, and the model's tensors that stay
mapped from its files. Pages of the files that were only read are the system's to drop.
"""

import argparse
import re
import threading
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from oprack.cutlass_quantize import transformers_backend


def anonymous_bytes() -> int:
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def mapped_bytes(model: Any) -> int:
    maps = re.findall(r"^(\w+)-(\w+) .*\.safetensors$", Path("/proc/self/maps").read_text(), re.M)
    return sum(
        tensor.nbytes
        for tensor in (*model.parameters(), *model.buffers())
        if any(int(begin, 16) <= tensor.data_ptr() < int(end, 16) for begin, end in maps)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--quantize", help="a format for a float checkpoint")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    transformers_backend.register()
    given: dict[str, Any] = {"device_map": options.device}
    if options.quantize:
        given["quantization_config"] = transformers_backend.OprackConfig(options.quantize)
    with torch.device("meta"):  # Imports the model's code.
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.folder))  # type: ignore[no-untyped-call]
    samples, done = [anonymous_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.001):
            samples.append(anonymous_bytes())

    threading.Thread(target=watch, daemon=True).start()
    model: Any = AutoModelForCausalLM.from_pretrained(options.folder, **given)
    done.set()
    peak = max(samples) - samples[0] + mapped_bytes(model)
    if options.device != "cpu":
        peak = torch.cuda.max_memory_allocated(options.device)
    saved = sum(file.stat().st_size for file in options.folder.glob("*.safetensors"))
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    print(f"checkpoint {saved / 1e6:.0f} MB, model {size / 1e6:.0f} MB, peak {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
