"""`softer-iou check-labels`: rank doubtful labels, and write a copy with the loose ones mended."""

import argparse
import json
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from softer_iou.errors import printable

_PRINTED = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run with an IoU branch")
    add("--data", type=Path, required=True, metavar="PATH", help="a COCO, VOC or YOLO dataset")
    add("--split", metavar="NAME", help="the split to check (default: all of them)")
    add("--fix", type=Path, metavar="DIR", help="an empty folder for a copy with the sure loose boxes mended")
    add("--json", action="store_true", help="print one JSON object")
    add("--output", type=Path, metavar="DIR", help="for the page (default: a new folder, runs/labels)")
    add("--plugin", action="append", default=[], metavar="FILE", help="a Python file of your stages")


def run(args: argparse.Namespace) -> None:
    from softer_iou.data.loading import DatasetFolder
    from softer_iou.data.mending import check_target, write_mended
    from softer_iou.evaluation.label_checks import check_labels
    from softer_iou.evaluation.results import as_text
    from softer_iou.files import claim_folder, write_text
    from softer_iou.inference.label_page import label_page
    from softer_iou.inference.labels import VERSION, as_entry, opinions, sure_moves
    from softer_iou.inference.media import fresh_folder
    from softer_iou.inference.predictor import Predictor
    from softer_iou.postprocess import load_plugin
    from softer_iou.training.hardware import prepare_process

    for plugin in args.plugin:
        load_plugin(plugin)
    prepare_process()
    folder = DatasetFolder(args.data)
    with ExitStack() as stack:
        if args.fix:
            check_target(folder, args.fix)
            stack.enter_context(claim_folder(args.fix))
        output = stack.enter_context(fresh_folder(args.output, Path("runs/labels")))
        splits = [
            folder.load(name) for name in ([folder.choose(args.split)] if args.split else folder.splits)
        ]
        predictor = Predictor(args.run, score_threshold=0, tile=0, flip=False)
        findings, images = [], {}  # type: ignore[var-annotated]
        for split in reversed(splits):  # each is judged apart, as the run may have learned on one
            if new := [image for image in split.images if images.setdefault(image.path, image) is image]:
                own = replace(split, images=new)
                findings += check_labels(own, *opinions(predictor, own))
        findings.sort(key=lambda finding: -finding.doubt)
        whole, page = replace(splits[0], images=list(images.values())), output / "labels.html"
        entries = [as_entry(finding, whole.class_names) for finding in findings]
        summary = {"version": VERSION, "images": len(images), "page": as_text(page), "findings": entries}
        write_text(page, label_page(findings, whole, as_text(folder.path.name)))
        write_text(output / "findings.json", json.dumps(summary))
        moves = sure_moves(findings)
        summary["mendable"] = sum(map(len, moves.values()))
        if args.fix:
            copy, made = write_mended(folder, moves, args.fix)
            summary |= {"copy": as_text(copy), "moved": len(made)}
    print(json.dumps(summary, indent=1) if args.json else printable(_in_words(summary)))


def _in_words(summary: dict[str, Any]) -> str:
    lines = [f"{'doubt':<7}{'kind':<13}image, class and box"]
    for each in summary["findings"][:_PRINTED]:
        classes = " → ".join(filter(None, [each["class"], each["suggested_class"]]))
        boxes = " → ".join(str([round(at) for at in box]) for box in (each["box"], each["suggested"]) if box)
        lines.append(
            f"{each['doubt']:<7.2f}{each['kind']:<13}{Path(each['file_name']).name}  {classes}  {boxes}"
        )
    lines = [*lines, ""] if summary["findings"] else []
    lines.append(f"{len(summary['findings']):,} findings in {summary['images']:,} images: {summary['page']}")
    if "copy" in summary:
        lines.append(f"Moved {summary['moved']:,} loose boxes in the copy {summary['copy']}")
        if left := summary["mendable"] - summary["moved"]:
            lines.append(f"{left:,} more are turned, or belong to a mask or polygon, and stay as they are.")
    else:
        lines.append(f"--fix DIR would move up to {summary['mendable']:,} loose boxes, in a copy.")
    return "\n".join(lines)
