"""Small datasets on disk, and the results of a perfect detector on them."""

import json

import numpy as np
from data.sample_sets import write, write_image

from softer_iou.cli import main

WIDTH, HEIGHT = 200, 150
NAMES = ("ant", "bee", "cat")


def write_coco(folder, stems, names=NAMES, ids=None, first_image=1, seed=0):
    """Write images with an object of each class. Returns perfect results with every id and name."""
    rng, ids = np.random.default_rng(seed), ids or range(1, len(names) + 1)
    images, entries = [], []
    for image_id, stem in enumerate(stems, first_image):
        write_image(folder / f"{stem}.png", (WIDTH, HEIGHT))
        images.append({"id": image_id, "file_name": f"{stem}.png", "width": WIDTH, "height": HEIGHT})
        for column, index in enumerate(rng.permutation(len(names))):
            x, y, width, height = rng.integers((5, 5, 20, 20), (20, 100, 40, 40)).tolist()
            entries.append(
                {
                    "image_id": image_id,
                    "file_name": f"{stem}.png",
                    "category_id": ids[index],
                    "category_name": names[index],
                    "bbox": [x + 60 * column, y, width, height],
                    "score": 0.9,
                }
            )
    annotations = [{"id": n, **entry} for n, entry in enumerate(without(entries, "score"), 1)]
    categories = [{"id": i, "name": name} for i, name in zip(ids, names, strict=True)]
    labels = {"images": images, "categories": categories, "annotations": annotations}
    write(folder / "_annotations.coco.json", json.dumps(labels))
    return entries


def without(entries, *keys):
    return [{key: value for key, value in entry.items() if key not in keys} for entry in entries]


def bare(entries):
    """The entries with COCO's four keys alone."""
    return without(entries, "file_name", "category_name")


def save(path, entries):
    return write(path, json.dumps(entries))


def evaluated(capsys, results, data, *flags):
    """What `evaluate --json` prints, with its log as `said`; or only the log, if it refuses."""
    status = main(["evaluate", *map(str, [results, "--data", data, "--json", *flags])])
    output = capsys.readouterr()
    assert status in (0, 2)
    return (json.loads(output.out) if status == 0 else {}) | {"said": output.err}
