"""Sides in processes of their own, for those that cannot share one or take long to warm up."""

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any


def _serve(make: Callable[[], Any], pipe: Connection) -> None:
    workload = make()
    pipe.send(workload.warm_up())
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(workload, method)(*arguments))


class Worker:
    """Builds a workload and calls its `warm_up`, while the caller starts other workers."""

    def __init__(self, make: Callable[[], Any]) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(make, theirs))
        self._process.start()
        theirs.close()

    def result(self) -> Any:
        """Wait for what `warm_up` returns. If the worker has failed, this raises EOFError."""
        return self._pipe.recv()

    def ask(self, method: str, *arguments: Any) -> Any:
        """Call a method of the workload, once `result` has returned."""
        self._pipe.send((method, arguments))
        return self.result()

    def close(self) -> None:
        self._process.terminate()
        self._process.join()
