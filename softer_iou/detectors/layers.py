"""Reading feature maps from the layers of a network while it runs."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn


@contextmanager
def recording(layers: Mapping[str, nn.Module]) -> Iterator[dict[str, Any]]:
    """Yield a dict that receives the latest output of each layer that this thread runs."""
    outputs: dict[str, Any] = {}
    thread = threading.get_ident()

    def record(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        if threading.get_ident() == thread:
            outputs[name] = output

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(record, name)))
        yield outputs


def maps_in(outputs: Any, name: str = "") -> dict[str, Tensor]:
    """Every (1, C, H, W) tensor in nested dicts, lists and tuples, named by its path."""
    if isinstance(outputs, Tensor):
        is_map = outputs.ndim == 4 and len(outputs) == 1 and outputs.is_floating_point()
        return {name: outputs} if is_map else {}
    items: Any = outputs.items() if isinstance(outputs, Mapping) else ()
    if isinstance(outputs, list | tuple):
        items = enumerate(outputs)
    found: dict[str, Tensor] = {}
    for key, value in items:
        found |= maps_in(value, f"{name}/{key}" if name else str(key))
    return found


def with_finer_maps(maps: dict[str, Tensor], outputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """`maps`, after the last map in `outputs` of each size that is finer than all of them.

    Many models predict from coarse maps alone, and an edge is easier to place in a fine one.
    """
    finest = max((each.shape[2:].numel() for each in maps.values()), default=0)
    last = {each.shape[2:].numel(): (name, each) for name, each in maps_in(outputs).items()}
    return dict(named for cells, named in last.items() if cells > finest) | maps
