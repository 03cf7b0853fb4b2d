"""Which class each output of a checkpoint stands for.

A checkpoint of ours names its classes. A stock one does not, so they come from the config, from Detectron2's
catalog or from the dataset's order. Either way they then take the dataset's spelling.
"""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog

from softer_iou.data import Dataset
from softer_iou.data.class_map import LEFT_OUT, listed, match_classes, pair_names
from softer_iou.errors import UserError
from softer_iou.modeling.config import class_head
from softer_iou.training.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

ClassMap = Mapping[str, str]
_COMMON_SETS = ("coco_2017_train", "voc_2007_trainval")


def class_count(cfg: CfgNode, checkpoint: Checkpoint) -> int:
    """How many classes a detector's weights score; the config's count if they have no class layer."""
    state = checkpoint.model
    if "head.cls_score.bias" in state and "head.bbox_pred.bias" in state:  # RetinaNet: per anchor
        return 4 * len(state["head.cls_score.bias"]) // len(state["head.bbox_pred.bias"])
    counts = (len(bias) - 1 for key, bias in state.items() if key.endswith("cls_score.bias"))
    return next(counts, class_head(cfg).NUM_CLASSES)


def name_classes(
    cfg: CfgNode, checkpoint: Checkpoint, dataset_classes: Sequence[str] | None, class_map: ClassMap
) -> None:
    """Set `NUM_CLASSES`, `CLASS_NAMES`, `RENAMED_FROM` and `LEFT_OUT_CLASSES` in `cfg` for these weights.

    A class map also accepts that the dataset has classes which the model lacks. They follow the model's own
    in `CLASS_NAMES` and are left out, so their objects count as missed.

    Raises:
        UserError: The classes cannot be told, or do not match the dataset's.
    """
    count, (names, left_out) = class_count(cfg, checkpoint), _stored(cfg, checkpoint)
    names = names or _guess(cfg, count, dataset_classes or (), class_map)
    if not names and dataset_classes and not class_map:
        raise UserError(
            f"the weights have {count} classes and no names for them, and the dataset has "
            f"{len(dataset_classes)}: match them by number, as in --class-map 0={dataset_classes[0]}, or "
            "list them in the config as MODEL.SOFTER_IOU.CLASS_NAMES"
        )
    names = names or [str(index) for index in range(count)]
    if dataset_classes or class_map:
        wanted = dataset_classes or [class_map.get(name) or name for name in names]
        unwanted = pair_names(names, names, {key: to for key, to in class_map.items() if to == LEFT_OUT})
        left_out = [*left_out, *(index for index, place in enumerate(unwanted) if place < 0)]
        renamed = _renamed(names[:count], wanted, match_classes(names[:count], wanted, class_map))
        lacking = [name for name in wanted if name not in renamed] if class_map or names[count:] else []
        names = renamed + lacking
    set_classes(cfg, names, count, left_out)
    cfg.MODEL.SOFTER_IOU.RENAMED_FROM = list(checkpoint.class_names or ())


def reusable_names(
    cfg: CfgNode, checkpoint: Checkpoint, dataset_classes: Sequence[str], class_map: ClassMap
) -> list[str] | None:
    """The dataset's classes in the checkpoint's order, or None if the two do not have the same classes."""
    count = class_count(cfg, checkpoint)
    names = _stored(cfg, checkpoint)[0][:count] or _guess(cfg, count, dataset_classes, class_map)
    places = pair_names(names or [str(index) for index in range(count)], dataset_classes, class_map)
    return [dataset_classes[i] for i in places] if sorted(places) == [*range(len(dataset_classes))] else None


def set_classes(cfg: CfgNode, names: Sequence[str], count: int, left_out: Sequence[int] = ()) -> None:
    """Give the model of `cfg` the first `count` of `names`."""
    added, class_head(cfg).NUM_CLASSES = cfg.MODEL.SOFTER_IOU, count
    added.CLASS_NAMES, added.RENAMED_FROM = list(names), []
    added.LEFT_OUT_CLASSES = sorted({*(i for i in left_out if i < count), *range(count, len(names))})


def in_model_classes(dataset: Dataset, names: Sequence[str]) -> Dataset:
    """`dataset` with its classes indexed as the model's `names`, which must hold all that are labelled."""
    if unknown := sorted(labelled_classes(dataset) - set(names)):
        raise UserError(
            f"{dataset.split!r} has objects of classes that the model does not know: {listed(unknown)}. Its "
            f"classes are {listed(names)}. Match them with --class-map MODEL=DATASET,...; the objects of any "
            "class that is then still unmatched count as missed"
        )
    return dataset.with_classes(names)


def labelled_classes(dataset: Dataset) -> set[str]:
    """The names of the classes that have objects."""
    return {dataset.class_names[index] for image in dataset.images for index in image.classes.tolist()}


def _stored(cfg: CfgNode, checkpoint: Checkpoint) -> tuple[list[str], list[int]]:
    """The names and the classes left out: the config's where they are meant for these weights."""
    added, own, count = cfg.MODEL.SOFTER_IOU, list(checkpoint.class_names or ()), class_count(cfg, checkpoint)
    names, configured_count = [str(name) for name in added.CLASS_NAMES], class_head(cfg).NUM_CLASSES
    if own in (added.RENAMED_FROM, names) and (len(names) == count or len(names) > count == configured_count):
        return names, added.LEFT_OUT_CLASSES
    if not own and 0 < len(names) < configured_count:
        raise UserError(
            f"MODEL.SOFTER_IOU.CLASS_NAMES has {len(names)} names, and the weights {count} classes"
        )
    return own, list(checkpoint.left_out_classes) + ([] if names else added.LEFT_OUT_CLASSES)


def _guess(cfg: CfgNode, count: int, dataset_classes: Sequence[str], class_map: ClassMap) -> list[str]:
    """Names for a stock checkpoint, or none if nothing tells them.

    Fine-tuned weights often come with a config that still names COCO. So the catalog's names are taken only
    if their count fits, and if the dataset shares one of them or the class map speaks of one.
    """
    if class_map and all(key.isdecimal() for key in class_map):
        return []
    declared = _catalog_names(cfg.DATASETS.TRAIN[0]) if cfg.DATASETS.TRAIN else []
    if len(declared) == count and (
        not dataset_classes or max(pair_names(declared, dataset_classes, class_map)) >= 0
    ):
        logger.info("The weights name no classes, so they take those of %s.", cfg.DATASETS.TRAIN[0])
        return declared
    if len(dataset_classes) == count and not class_map:
        logger.info("The weights name no classes, so they take the dataset's: %s.", listed(dataset_classes))
        return list(dataset_classes)
    for name in _COMMON_SETS if dataset_classes and not cfg.DATASETS.TRAIN else ():
        common = _catalog_names(name)
        matched = set(pair_names(common, dataset_classes, class_map)) - {-1}
        if len(common) == count and (class_map or len(matched) == len(dataset_classes)):
            logger.info("The weights name no classes, and those of %s fit them and the dataset.", name)
            return common
    return list(dataset_classes) if len(dataset_classes) == count else []


def _catalog_names(name: str) -> list[str]:
    metadata = MetadataCatalog.get(name)
    if not metadata.get("thing_classes") and Path(metadata.get("json_file", "")).is_file():
        DatasetCatalog.get(name)  # this fills the metadata in
    return list(metadata.get("thing_classes", ()))


def _renamed(names: Sequence[str], wanted: Sequence[str], places: Sequence[int]) -> list[str]:
    """`names` as they are spelled in `wanted`, where they have a place in it."""
    renamed = [
        wanted[place] if place >= 0 else f"{name} (left out)" if name in wanted else name
        for name, place in zip(names, places, strict=True)
    ]
    if merged := [name for name, times in Counter(renamed).items() if times > 1]:
        sources = [name for name, new in zip(names, renamed, strict=True) if new == merged[0]]
        raise UserError(
            f"the model's classes {listed(sources)} would all be {merged[0]!r}, and its heads keep classes "
            f"apart: leave all but one out, as in --class-map {sources[0]}="
        )
    return renamed
