"""`softer-iou evaluate`: score a COCO results file against a dataset."""

import argparse
import json
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=Path, metavar="RESULTS.json", help="detections, as COCO results")
    parser.add_argument("--data", type=Path, required=True, metavar="PATH", help="the labelled dataset")
    parser.add_argument("--split", metavar="NAME", help="the split to score (default: val, or the only one)")
    parser.add_argument("--against", type=Path, metavar="FILE", help="results to measure the gain over")
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of the table")


def run(args: argparse.Namespace) -> None:
    from softer_iou.data import load_dataset
    from softer_iou.evaluation import compare, evaluate, print_metrics, read_results

    dataset = load_dataset(args.data, args.split, need_images=False)
    detections = read_results(args.results, dataset)
    metrics = evaluate(detections, dataset)
    if args.against:
        metrics |= compare(read_results(args.against, dataset), detections, dataset)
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
