"""Files and folders: writing that survives a crash, one writer to a folder, and YAML of bounded size."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import yaml
from filelock import FileLock, Timeout

from softer_iou.errors import UserError

LOCK_FILE = ".softer-iou.lock"
MAX_ALIAS_GROWTH = 1_000_000  # characters that aliases may add to a YAML document


class FolderInUse(UserError):
    """Another command is writing to the folder."""


@contextmanager
def atomic_write(path: str | Path) -> Iterator[BinaryIO]:
    """Yield a binary file that takes the place of `path` once it is whole and on disk."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")  # short, however long the name is
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: str | Path, text: str) -> None:
    """Write `text` as UTF-8, atomically."""
    with atomic_write(path) as file:
        file.write(text.encode())


@contextmanager
def claim_folder(folder: str | Path) -> Iterator[Path]:
    """Make `folder`, and keep other commands from claiming it until the block ends or this process dies.

    Claims nest, so that one command may run another. While a claim lasts the folder holds a lock file, so
    ask `is_empty` whether anything is in it. Folders that were made here and stayed empty are removed.

    Raises:
        FolderInUse: Another process holds the claim.
    """
    real = Path(folder).resolve()
    made = [each for each in (real, *real.parents) if not each.exists()]
    real.mkdir(parents=True, exist_ok=True)
    lock = FileLock(real / LOCK_FILE, blocking=False, is_singleton=True)
    try:
        lock.acquire()
    except Timeout:
        raise FolderInUse(
            f"Another command is writing to {folder}. Wait for it to end, or choose another --output."
        ) from None
    try:
        yield Path(folder)
    finally:
        if lock.lock_counter == 1:
            with suppress(OSError):  # Windows removes it on release instead
                (real / LOCK_FILE).unlink()
        lock.release()
        with suppress(OSError):
            for each in made:
                each.rmdir()


def is_empty(folder: str | Path) -> bool:
    """Whether `folder` is absent, or holds nothing but the lock of a claim."""
    return not Path(folder).exists() or all(each.name == LOCK_FILE for each in Path(folder).iterdir())


def load_yaml(text: str | bytes, name: str | Path = "The file", *, as_text: bool = False) -> Any:
    """Parse one YAML document without running code, and without letting aliases multiply its size.

    Args:
        text: The document. Bytes may be UTF-8 or UTF-16.
        name: What a message calls the document, usually its path.
        as_text: Keep every scalar a string and ignore tags, so that `no` and `007` stay as they are written.

    Raises:
        UserError: The text is not YAML, or its aliases add more than `MAX_ALIAS_GROWTH` characters.
    """
    try:
        loader = yaml.BaseLoader(text) if as_text else yaml.SafeLoader(text)
        if (root := loader.get_single_node()) is None:
            return None
        if _expanded_size(root, {}) <= 2 * len(text) + MAX_ALIAS_GROWTH:
            return loader.construct_document(root)
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{name} is not valid YAML: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise UserError(f"{name} is nested too deeply, or has a YAML alias that holds itself.") from None
    raise UserError(
        f"{name} has YAML aliases that expand to more than {MAX_ALIAS_GROWTH:,} characters. Remove them."
    )


def _expanded_size(node: yaml.Node, known: dict[yaml.Node, int]) -> int:
    """About how many characters `node` would take with its aliases written out."""
    if node not in known:
        if isinstance(node, yaml.ScalarNode):
            known[node] = 1 + len(node.value)
        else:
            is_mapping = isinstance(node, yaml.MappingNode)
            children = [each for pair in node.value for each in pair] if is_mapping else node.value
            known[node] = 1 + sum(_expanded_size(child, known) for child in children)
    return known[node]
