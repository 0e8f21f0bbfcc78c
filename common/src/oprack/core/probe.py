"""The part of `oprack doctor` that runs in a child process, where a crash harms nothing else.

With no argument it describes torch; with a package name, that wheel. It prints one line of JSON
per finding, so that what it learnt before a crash is kept.
"""

import importlib
import json
import sys
from typing import Any

MARK = "oprack-probe "


def _tell(**facts: Any) -> None:
    print(MARK + json.dumps(facts), flush=True)


def _describe_torch() -> None:
    torch = importlib.import_module("torch")
    _tell(torch=torch.__version__, torch_cuda=torch.version.cuda)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    cards = map(torch.cuda.get_device_properties, range(count))
    _tell(gpus=[{"name": card.name, "arch": card.major * 10 + card.minor} for card in cards])


def _try_wheel(package: str) -> None:
    module = importlib.import_module(package)
    build = module.build_info()
    _tell(build=build)
    module.self_test("cpu")
    _tell(ran=["cpu"])
    if build["cuda"] and importlib.import_module("torch").cuda.is_available():
        module.self_test("cuda")
        _tell(ran=["cpu", "cuda"])


if __name__ == "__main__":
    try:
        if len(sys.argv) > 1:
            _try_wheel(sys.argv[1])
        else:
            _describe_torch()
    except Exception as error:
        _tell(error=f"{type(error).__name__}: {error}")
