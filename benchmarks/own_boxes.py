"""Write a fitted run's detector's own boxes, without what our heads added, as a file for `--detections`."""

import argparse
from pathlib import Path

from softer_iou import Detections, Pipeline
from softer_iou.detectors.frozen import CANDIDATES_FILE
from softer_iou.postprocess.candidates_file import Candidates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("output", type=Path, help="an .npz file")
    parser.add_argument("--train-images", type=int, default=0, help="of a run from `fit --model`")
    parser.add_argument("--pipeline", default="as_given", help="what the boxes go through first")
    args = parser.parse_args()
    files = {args.run / "ablation" / "candidates.npz": None}
    if args.train_images:
        files[args.run / CANDIDATES_FILE] = args.train_images
    images, ids, splits = [], [], []
    for file, count in files.items():
        stored = Candidates.load(file)
        images += Pipeline(args.pipeline)(stored.detections).by_image(len(stored.image_ids))[:count]
        ids, splits = ids + stored.image_ids[:count], splits + stored.image_splits[:count]
    plain = Detections.join_images([Detections(each.boxes, each.scores, each.classes) for each in images])
    Candidates(plain, ids, stored.class_names, image_splits=splits).save(args.output)


if __name__ == "__main__":
    main()
