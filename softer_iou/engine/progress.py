"""What a running job shows: log lines, and a bar with the time left."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from detectron2.utils import comm
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_console = Console(stderr=True)


def progress_bar() -> Progress:
    """A bar that shows on the first process's terminal only. Its tasks have a `note` field."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("left  {task.fields[note]}", markup=False),
        console=_console,
        transient=True,
        disable=not (comm.is_main_process() and _console.is_terminal),
    )


@contextmanager
def logging_to(folder: Path) -> Iterator[None]:
    """Also append the log to the folder's `log.txt`."""
    logger, handler = (
        logging.getLogger("softer_iou"),
        logging.FileHandler(folder / "log.txt", "a", "utf-8", delay=True),
    )
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.close()
