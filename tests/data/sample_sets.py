"""One small set of labels, and writers that put it on disk in each format."""

import json

import numpy as np
from PIL import Image

WIDTH, HEIGHT = 80, 40
NAMES = ("ant", "big bee")
LABELS = {
    "a": [("ant", (8, 4, 24, 20)), ("big bee", (40, 10, 72, 30))],
    "b": [("big bee", (0, 0, 80, 40))],
    "c": [],
}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def write_image(path, size=(WIDTH, HEIGHT), **options):
    """Noise that depends on the name and its folders, so that no two images are copies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(list("/".join(path.parts[-3:]).encode()))
    Image.fromarray(rng.integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)).save(path, **options)
    return path


def write_images(folder, labels=LABELS, suffix=".jpg"):
    for stem in labels:
        write_image(folder / f"{stem}{suffix}")


def coco_document(labels=LABELS, names=NAMES, first_id=1):
    ids = {name: index for index, name in enumerate(names, first_id)}
    objects = [(index, *each) for index, stem in enumerate(labels, 1) for each in labels[stem]]
    return {
        "info": {},
        "categories": [{"id": id_, "name": name} for name, id_ in ids.items()],
        "images": [
            {"id": index, "file_name": f"{stem}.jpg", "width": WIDTH, "height": HEIGHT}
            for index, stem in enumerate(labels, 1)
        ],
        "annotations": [
            {
                "id": index,
                "image_id": image,
                "category_id": ids[name],
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": (x2 - x1) * (y2 - y1),
                "iscrowd": 0,
            }
            for index, (image, name, (x1, y1, x2, y2)) in enumerate(objects, 1)
        ],
    }


def voc_text(stem, objects, size=(WIDTH, HEIGHT)):
    rows = [
        f"<object><name>{name}</name><pose>Left</pose><difficult>0</difficult><bndbox><xmin>{x1 + 1}</xmin>"
        f"<ymin>{y1 + 1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
        for name, (x1, y1, x2, y2) in objects
    ]
    head = f"<filename>{stem}.jpg</filename><size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return "\n".join(["<annotation>", head, *rows, "</annotation>\n"])


def yolo_text(objects, names=NAMES):
    return "".join(
        f"{names.index(name)} {(x1 + x2) / 2 / WIDTH} {(y1 + y2) / 2 / HEIGHT} "
        f"{(x2 - x1) / WIDTH} {(y2 - y1) / HEIGHT}\n"
        for name, (x1, y1, x2, y2) in objects
    )


def write_labels(format_, place, labels=LABELS):
    """`place` is COCO's file, or the folder for VOC's or YOLO's."""
    if format_ == "coco":
        write(place, json.dumps(coco_document(labels), indent=1, ensure_ascii=False))
        return
    for stem, objects in labels.items():
        if format_ == "voc":
            write(place / f"{stem}.xml", voc_text(stem, objects))
        else:
            write(place / f"{stem}.txt", yolo_text(objects))


def write_set(format_, root, labels=LABELS):
    """A set without splits, its images in `images`."""
    write_images(root / "images", labels)
    place = {"coco": "annotations.json", "voc": "Annotations", "yolo": "labels"}[format_]
    write_labels(format_, root / place, labels)
    if format_ == "yolo":
        write(root / "classes.txt", "\n".join(NAMES))
    return root


def labels_of(dataset):
    """A dataset in the form of `LABELS`."""
    return {
        image.path.stem: [
            (dataset.class_names[index], tuple(box))
            for index, box in zip(image.classes, image.boxes.round(6).tolist(), strict=True)
        ]
        for image in dataset.images
    }
