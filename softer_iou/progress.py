"""Working through many items: reading ahead, a bar with the time left, and a log file."""

import logging
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_console = Console(stderr=True)


def prefetch[A, B](function: Callable[[A], B], items: Iterable[A], workers: int) -> Iterator[B]:
    """`map`, with threads working a few items ahead. Decoding and resizing release the interpreter lock."""
    with ThreadPoolExecutor(max(workers, 1)) as pool:
        pending: deque[Future[B]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


def in_background[A](items: Iterable[A]) -> Generator[A]:
    """`items`, each made by a thread while the one before is used. Close it to stop that thread."""
    remaining, end = iter(items), object()
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, remaining, end)
        while (item := coming.result()) is not end:
            coming = pool.submit(next, remaining, end)
            yield cast(A, item)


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
        disable=not (os.environ.get("RANK", "0") == "0" and _console.is_terminal),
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
