"""The part of `oprack doctor` that runs in a child process, where a crash harms nothing else.

With no argument it describes torch; with package names, those wheels up to the first that fails. It
prints one line of JSON per finding, so that what it learnt before a crash is kept.
"""

import importlib
import json
import sys
from collections.abc import Iterator
from typing import Any

from .diagnosis import runs_on

MARK = "oprack-probe "
Findings = Iterator[dict[str, Any]]


def _gpus() -> list[dict[str, Any]]:
    torch = importlib.import_module("torch")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    cards = map(torch.cuda.get_device_properties, range(count))
    return [{"name": card.name, "arch": card.major * 10 + card.minor} for card in cards]


def _describe_torch() -> Findings:
    torch = importlib.import_module("torch")
    yield {"torch": torch.__version__, "torch_cuda": torch.version.cuda}
    yield {"gpus": _gpus()}


def _try_wheel(package: str) -> Findings:
    module = importlib.import_module(package)
    build = module.build_info()
    yield {"build": build}
    module.self_test("cpu")
    yield {"ran": ["cpu"]}
    if build["cuda"] and (gpus := _gpus()):
        if hasattr(module, "_gemm_path"):
            usable = [g for g in gpus if any(runs_on(a, g["arch"]) for a in build["architectures"])]
            yield {"gemm_paths": {gpu["name"]: module._gemm_path(gpu["arch"]) for gpu in usable}}
        module.self_test("cuda")
        yield {"ran": ["cpu", "cuda"]}


def _tell(number: int, facts: dict[str, Any]) -> None:
    print(MARK + json.dumps([number, facts]), flush=True)


def main(packages: list[str]) -> None:
    for number, findings in enumerate([*map(_try_wheel, packages)] or [_describe_torch()]):
        try:
            for facts in findings:
                _tell(number, facts)
        except Exception as error:
            return _tell(number, {"error": f"{type(error).__name__}: {error}"})


if __name__ == "__main__":
    main(sys.argv[1:])
