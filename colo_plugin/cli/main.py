"""`colo plan`, `colo check` and `colo report`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

COMMANDS = {
    "plan": "Estimate which layouts fit, from a model's config alone.",
    "check": "Train a shrunken copy of a model with and without the plugin, and compare every update.",
    "report": "Summarize a run's colo_memory.json, and write it as an HTML page.",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser("colo")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, description in COMMANDS.items():
        command = commands.add_parser(name, help=description, description=description)
        if words[:1] == [name]:  # the others' imports take seconds
            import_module(f"colo_plugin.cli.{name}").add_arguments(command)
    args = parser.parse_args(words)
    try:
        return import_module(f"colo_plugin.cli.{args.command}").run(args)
    except (ValueError, OSError) as error:
        print(f"colo {args.command}: {error}", file=sys.stderr)
        return 2
