"""A learned remover, its file, and its stages."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from softer_iou.errors import UserError
from softer_iou.files import atomic_write
from softer_iou.nn.removers import NETWORKS, Scene
from softer_iou.postprocess.detections import Detections
from softer_iou.postprocess.learned.weights_file import load_network, to_bytes
from softer_iou.postprocess.registry import register_stage


class Remover(nn.Module):
    """Predicts, for each of COCO's IoU thresholds, whether a candidate will be its object's one hit.

    Args:
        inputs: the optional fields that it reads, of "box_std", "pred_iou" and, for "relation", "features".
        learned_on: the images that it has seen, as the marks of `FittedImages` or as "folder/file".
    """

    def __init__(
        self,
        method: str,
        inputs: tuple[str, ...] = (),
        feature_width: int = 0,
        learned_on: tuple[str, ...] = (),
    ) -> None:
        super().__init__()
        self.method, self.inputs, self.feature_width, self.learned_on = (
            method,
            inputs,
            feature_width,
            learned_on,
        )
        self.network = NETWORKS[method](inputs, *([feature_width] if feature_width else []))

    def scene(self, d: Detections) -> Scene:
        """What the network sees of `d`; its rows are `d[scene.rows]`."""
        return Scene(
            d.boxes, d.scores, d.classes, d.images, **{name: getattr(d, name) for name in self.inputs}
        )

    def forward(self, scene: Scene) -> Tensor:
        """(n, THRESHOLDS) logits: the prior's, corrected by the network."""
        return scene.prior.logit(1e-3)[:, None] + self.network(scene) - 3

    @torch.no_grad()
    def rescore(self, detections: Detections, agnostic: bool = False) -> Detections:
        """The candidates, scored by their mean chance of a hit. Each image runs alone."""
        features = detections.features
        if self.feature_width and features is not None and features.shape[1:] != (self.feature_width,):
            raise UserError(
                f"the remover learned on features of width {self.feature_width}, and these have "
                f"{tuple(features.shape[1:])}: run learn-nms on this detector"
            )
        grouped = detections.replace(classes=torch.zeros_like(detections.classes)) if agnostic else detections
        order = detections.images.argsort(stable=True)
        rows, scores = [order[:0]], [torch.zeros(0)]
        for own in order.split(detections.images[order].unique_consecutive(return_counts=True)[1].tolist()):
            if len((scene := self.scene(grouped[own])).rows):
                rows.append(own[scene.rows])
                with torch.autocast("cpu", enabled=False):
                    scores.append(self(scene).sigmoid().mean(1))
        return detections[torch.cat(rows)].replace(scores=torch.cat(scores))

    def save(self, path: Path) -> None:
        settings = {name: getattr(self, name) for name in ("method", "inputs", "feature_width", "learned_on")}
        with atomic_write(path) as file:
            file.write(to_bytes(self, settings))


def load_remover(path: str | Path) -> Remover:
    return load_network(path, Remover, "learn-nms")


def _needs(method: str, weights: str, **_settings: object) -> tuple[str, ...]:
    remover = load_remover(weights)
    if remover.method != method:
        raise UserError(
            f"{weights} holds a {remover.method} network: name it as {remover.method}(weights=...)"
        )
    return remover.inputs


def _stage(d: Detections, weights: str, agnostic: bool = False) -> Detections:
    """Rescore with a learned remover, so that duplicates sink and no NMS need follow."""
    return load_remover(weights).rescore(d, agnostic)


for _method in NETWORKS:
    register_stage(_method, needs=partial(_needs, _method), suppresses=True, multiplies_scores=True)(_stage)
