"""The `oprack` command."""

import argparse
import dataclasses
import json
from collections.abc import Sequence

from .discovery import list_plugins
from .doctor import NO_WHEELS, doctor


def _list(as_json: bool) -> int:
    plugins = list_plugins()
    if as_json:
        print(json.dumps([dataclasses.asdict(plugin) for plugin in plugins], indent=2))
        return 0
    if not plugins:
        print(NO_WHEELS)
    for plugin in plugins:
        print(f"{plugin.wheel} {plugin.version}  (import {plugin.module})")
        for line in [f"broken: {plugin.error}"] if plugin.error else plugin.ops:
            print(f"  {line}")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="oprack", description="Inspect the installed op wheels.")
    commands = parser.add_subparsers(dest="command", required=True)
    listing = commands.add_parser("list", help="show the wheels, their versions and their ops")
    listing.add_argument("--json", action="store_true", help="print JSON")
    commands.add_parser("doctor", help="run one op per wheel, and explain any mismatch")
    arguments = parser.parse_args(argv)
    return _list(arguments.json) if arguments.command == "list" else doctor()
