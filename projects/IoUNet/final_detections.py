"""From a detector's candidates to what it would publish: plain boxes and scores, after NMS."""

import argparse
from pathlib import Path

from softer_iou import Detections, Pipeline
from softer_iou.postprocess.candidates_file import Candidates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("candidates", type=Path, help="the candidates.npz of an ablation")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    stored = Candidates.load(args.candidates)
    final = Pipeline("nms | top(100)")(stored.detections)
    plain = Detections(final.boxes, final.scores, final.classes, images=final.images)
    result = Candidates(plain, stored.image_ids, stored.class_names, image_splits=stored.image_splits)
    result.save(args.output)


if __name__ == "__main__":
    main()
