"""The `softer-iou` command.

Each subcommand is a module with `add_arguments(parser)` and `run(args)`. They import torch and the like
inside `run`, so that `--help` answers at once.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from softer_iou.errors import UserError

COMMANDS = {
    "demo": "train a small detector on generated scenes and compare post-processors",
    "train": "train or evaluate a detector",
    "ablate": "compare and tune post-processors from one pass of the network",
    "evaluate": "score a COCO results file against a dataset",
    "check-data": "list every problem in a dataset",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status: 2 for a user's mistake."""
    argv = sys.argv[1:] if argv is None else argv
    top = argparse.ArgumentParser(
        prog="softer-iou",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="commands:\n" + "\n".join(f"  {name:<12}{text}" for name, text in COMMANDS.items()),
    )
    top.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="see COMMAND --help")
    name = top.parse_args(argv[:1]).command
    command = import_module(f"softer_iou.cli.{name.replace('-', '_')}")
    parser = argparse.ArgumentParser(prog=f"softer-iou {name}", description=COMMANDS[name])
    command.add_arguments(parser)
    try:
        return command.run(parser.parse_intermixed_args(argv[1:])) or 0
    except (UserError, OSError) as error:
        print(f"softer-iou {name}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
