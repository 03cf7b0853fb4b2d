"""A learned remover, its file, and its stages."""

import pickle
from functools import lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from softer_iou.errors import UserError
from softer_iou.files import atomic_write
from softer_iou.nn.removers import NETWORKS, Scene
from softer_iou.postprocess.detections import Detections
from softer_iou.postprocess.registry import register_stage

VERSION = 1


class Remover(nn.Module):
    """Predicts, for each of COCO's IoU thresholds, whether a candidate will be its object's one hit.

    Args:
        inputs: the optional fields that it reads, of "box_std", "pred_iou" and, for "relation", "features".
        learned_on: "folder/file" of the images that it has seen, on which it must not be judged.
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
            torch.save({"version": VERSION, "settings": settings, "weights": self.state_dict()}, file)


def load_remover(path: str | Path) -> Remover:
    """Read a remover's file, without running any code. It is read again only when it has changed."""
    if not Path(path).is_file():
        raise UserError(f"there is no remover at {path}; `softer-iou learn-nms` writes one")
    stat = Path(path).stat()
    return _load(Path(path).absolute(), stat.st_mtime_ns, stat.st_ino)


@lru_cache(maxsize=16)
def _load(path: Path, *_stamp: int) -> Remover:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
        if content["version"] > VERSION:
            raise UserError(f"{path} was written by a newer softer-iou: upgrade to read it")
        with torch.random.fork_rng(devices=[]):
            remover = Remover(**content["settings"])
        remover.load_state_dict(content["weights"])
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError, OSError) as error:
        raise UserError(f"{path} is damaged, or is not a file that `softer-iou learn-nms` wrote") from error
    return remover.eval()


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
