"""The `softer-iou` command.

Each subcommand is a module with `add_arguments(parser)` and `run(args)`. They import torch and the like
inside `run`, so that `--help` answers at once.
"""

import argparse
import io
import logging
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import NoReturn

from softer_iou.errors import UserError, printable

COMMANDS = {
    "demo": "train a small detector on generated scenes and compare post-processors",
    "fit": "improve any detector on your data: learn, tune and report",
    "train": "train or evaluate a detector",
    "ablate": "compare and tune post-processors from one pass of the network",
    "learn-nms": "train a network that takes the place of NMS",
    "predict": "detect objects in images, folders and video",
    "evaluate": "score a COCO results file against a dataset",
    "check-data": "list every problem in a dataset",
    "check-labels": "rank loose, missing and wrong labels, and mend the loose ones",
    "export": "write the network as ONNX",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status: 2 for a user's mistake."""
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # class names that the terminal cannot show
    top = argparse.ArgumentParser(
        prog="softer-iou",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="commands:\n" + "\n".join(f"  {name:<14}{text}" for name, text in COMMANDS.items()),
    )
    top.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="see COMMAND --help")
    name = top.parse_args(argv[:1]).command
    command = import_module(f"softer_iou.cli.{name.replace('-', '_')}")
    parser = _Parser(prog=f"softer-iou {name}", description=COMMANDS[name])
    command.add_arguments(parser)
    return guarded(name, command.run, parser.parse_intermixed_args(argv[1:]))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # it quotes the arguments that it does not know


class _StandardError(logging.Handler):
    """Looks `sys.stderr` up for each line, so that lines go above a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        print(printable(record.getMessage()), file=sys.stderr, flush=True)


def guarded(name: str, run: Callable[[argparse.Namespace], int | None], args: argparse.Namespace) -> int:
    """Run a command with its log on standard error, and turn a user's mistake into one message."""
    logger, handler = logging.getLogger("softer_iou"), _StandardError()
    logger.setLevel(logging.INFO)
    if not any(isinstance(each, _StandardError) for each in logger.handlers):  # one command may run another
        logger.addHandler(handler)
    try:
        return run(args) or 0
    except (UserError, OSError) as error:
        print(printable(f"softer-iou {name}: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        logger.removeHandler(handler)


def run_or_exit(name: str, run: Callable[[argparse.Namespace], int | None], args: argparse.Namespace) -> None:
    """`guarded`, as the whole life of a worker process."""
    if status := guarded(name, run, args):
        sys.exit(status)
