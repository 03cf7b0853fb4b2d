"""`softer-iou evaluate`: score a results file against a dataset."""

import argparse
import json
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "results", type=Path, metavar="RESULTS", help="COCO results, .npz, a save_txt folder, or devkit files"
    )
    add("--data", type=Path, required=True, metavar="PATH", help="the labelled dataset")
    add(
        "--split", metavar="NAME", help="the split to score (default: val, or the one that the results cover)"
    )
    add("--class-map", metavar="MAP", help="the dataset's names for the classes: couch=sofa,... or a file")
    add("--against", type=Path, metavar="RESULTS", help="results to measure the gain over")
    add("--images", choices=("all", "common"), help="what to score if the two files cover different images")
    add("--json", action="store_true", help="print one JSON object in place of the table")


def run(args: argparse.Namespace) -> None:
    from softer_iou.data.class_map import read_class_map
    from softer_iou.errors import UserError
    from softer_iou.evaluation import compare, evaluate, open_results, print_metrics
    from softer_iou.evaluation.scoring import tie_for_scoring

    if args.images and not args.against:
        raise UserError("--images chooses the images on which two files are compared: give --against too.")
    class_map, results = read_class_map(args.class_map), open_results(args.results)
    against = open_results(args.against) if args.against else None
    scored = tie_for_scoring(results, args.data, args.split, against, class_map, args.images)
    metrics = evaluate(scored.detections, scored.dataset)
    if scored.baseline is not None:
        metrics |= compare(scored.baseline, scored.detections, scored.dataset)
    if args.json:
        print(json.dumps(metrics, indent=2))
        return
    print_metrics(metrics)
    if args.against:
        low, high = metrics["interval"]
        print(
            f"{metrics['change']:+.2f} AP over {args.against}, which has {metrics['baseline_AP']:.1f}; "
            f"95% interval {low:+.2f} to {high:+.2f}"
        )
