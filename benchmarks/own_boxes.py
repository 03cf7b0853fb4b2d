"""Write a fitted run's detector's own boxes, without what our heads added, as a file for `--detections`."""

import argparse
from pathlib import Path

from softer_iou import Detections, Pipeline
from softer_iou.ablation.collecting import as_candidates
from softer_iou.data import load_dataset
from softer_iou.detectors import detect
from softer_iou.detectors.frozen import CANDIDATES_FILE
from softer_iou.detectors.opening import open_run
from softer_iou.postprocess.candidates_file import Candidates


def training_boxes(folder: Path, count: int) -> Candidates:
    """Those that a `fit --model` stored, or else a Detectron2 run's on the first `count` images."""
    if (folder / CANDIDATES_FILE).exists():
        return Candidates.load(folder / CANDIDATES_FILE)
    run = open_run(folder)
    dataset = load_dataset(run.data, "train").subset(range(count)).with_classes(run.class_names)
    found = [output.candidates.replace(features=None) for output in detect(run.detectron2, dataset.images)]
    return as_candidates([Detections.join_images(found)], [dataset])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("output", type=Path, help="an .npz file")
    parser.add_argument("--train-images", type=int, default=0, help="also those of so many images of `train`")
    parser.add_argument("--pipeline", default="as_given", help="what the boxes go through first")
    args = parser.parse_args()
    parts = [(Candidates.load(args.run / "ablation" / "candidates.npz"), None)]
    if args.train_images:
        parts.append((training_boxes(args.run, args.train_images), args.train_images))
    images, ids, splits = [], [], []
    for stored, count in parts:
        images += Pipeline(args.pipeline)(stored.detections).by_image(len(stored.image_ids))[:count]
        ids, splits = ids + stored.image_ids[:count], splits + stored.image_splits[:count]
    plain = Detections.join_images([Detections(each.boxes, each.scores, each.classes) for each in images])
    Candidates(plain, ids, stored.class_names, image_splits=splits).save(args.output)


if __name__ == "__main__":
    main()
