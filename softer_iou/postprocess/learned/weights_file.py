"""The file of a small learned stage: a version, the network's constructor arguments and its weights."""

import io
import os
import pickle
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from softer_iou.errors import UserError

VERSION = 1


def to_bytes(network: nn.Module, settings: dict[str, Any]) -> bytes:
    """The file's content. `settings` are the plain values that the network's constructor takes."""
    buffer = io.BytesIO()
    torch.save({"version": VERSION, "settings": settings, "weights": network.state_dict()}, buffer)
    return buffer.getvalue()


def load_network[Network: nn.Module](
    path: str | Path, build: Callable[..., Network], command: str
) -> Network:
    """Read a file that `command` wrote, without running any code. It is read again only when it changes."""
    try:
        stat = os.stat(path)  # noqa: PTH116 (this runs for each image, and pathlib is several times slower)
    except OSError:
        raise UserError(f"there is no file of weights at {path}; `softer-iou {command}` writes one") from None
    return _load(path, build, command, stat.st_mtime_ns, stat.st_ino)


@lru_cache(maxsize=16)
def _load(path: str | Path, build: Callable[..., nn.Module], command: str, *_stamp: int) -> Any:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
        if content["version"] > VERSION:
            raise UserError(f"{path} was written by a newer softer-iou: upgrade to read it")
        with torch.random.fork_rng(devices=[]):
            network = build(**content["settings"])
        network.load_state_dict(content["weights"])
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError, OSError) as error:
        raise UserError(f"{path} is damaged, or is not a file that `softer-iou {command}` wrote") from error
    return network.eval()
