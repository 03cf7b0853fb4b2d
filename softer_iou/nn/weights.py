"""Telling one set of weights from another."""

import hashlib

import torch
from torch import nn


def weights_digest(module: nn.Module) -> str:
    """A hash of every tensor in the state dict. Stored tunings hold it, so it must never change."""
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        digest.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()
