"""A mended copy differs from its original in the moved edges, and in nothing else."""

import json

import numpy as np
import pytest
from PIL import Image

from softer_iou import UserError
from softer_iou.data import load_dataset
from softer_iou.data.labels import Move
from softer_iou.data.loading import DatasetFolder
from softer_iou.data.mending import check_target, write_mended

BOX = {"image_id": 1, "category_id": 5, "bbox": [10, 20, 40, 50], "area": 7, "note": "é"}
COCO = {
    "info": {"by": "me"},
    "images": [{"id": 1, "file_name": "a.png"}],
    "categories": [{"id": 5, "name": "cat"}],
    "annotations": [
        BOX,
        BOX | {"segmentation": [[10, 20, 50, 20, 50, 70]]},
        BOX | {"attributes": {"rotation": 30}},
    ],
}
VOC = """<?xml version='1.0' encoding='ISO-8859-1'?>
<annotation><!-- checked --><Object><name>café</name><pose>Left</pose>
  <part><bndbox><xmin>1</xmin></bndbox></part>
  <bndbox><ymin>21</ymin><xmin>11</xmin><xmax>50</xmax><ymax>70</ymax></bndbox></Object></annotation>"""
YOLO = "\r\n0 0.3 0.45 0.4 0.5 0.93\r\n0 0.1 0.2 0.5 0.2 0.5 0.7 0.1 0.7\r\n0 0.3 0.45 0.4 0.5 0.93"


def mend(tmp_path, files, given=""):
    """Ask to move every box's left edge 2.5 pixels to the right. Only the first is a plain box."""
    (root := tmp_path / "set" / "images").mkdir(parents=True)
    Image.new("RGB", (100, 100)).save(root / "a.png")
    for name, content in files.items():
        (file := root.parent / name).parent.mkdir(exist_ok=True)
        file.write_bytes(content)
    folder = DatasetFolder(root.parent / given)
    [image] = folder.load(folder.splits[0]).images
    boxes = zip(image.places, image.boxes.tolist(), strict=True)
    moves = [Move(where, tuple(box), (box[0] + 2.5, *box[1:]), (100, 100)) for where, box in boxes]
    path, made = write_mended(folder, {image.label_file: moves}, tmp_path / "copy")
    [mended] = load_dataset(path).images
    np.testing.assert_allclose(mended.boxes, [[12.5, 20, 50, 70], *image.boxes[1:]], atol=1e-4)
    assert (
        all((root.parent / name).read_bytes() == content for name, content in files.items())
        and len(made) == 1
    )
    return tmp_path / "copy"


@pytest.mark.parametrize("given", ["", "annotations.json"])
def test_coco(tmp_path, given):
    copy = mend(tmp_path, {"annotations.json": json.dumps(COCO).encode(), "notes.md": b"mine"}, given)
    annotations = [BOX | {"bbox": [12.5, 20, 37.5, 50]}, *COCO["annotations"][1:]]
    assert json.loads((copy / "annotations.json").read_text()) == COCO | {"annotations": annotations}
    assert (copy / "notes.md").exists() == (not given)


def test_voc(tmp_path):
    copy = mend(tmp_path, {"Annotations/a.xml": VOC.encode("latin-1")})
    assert (copy / "Annotations" / "a.xml").read_bytes() == VOC.replace(">11<", ">13.5<").encode("latin-1")


def test_yolo_and_its_description_names_the_copy(tmp_path):
    description = f"path: {tmp_path / 'set'}\ntrain: images\nnames: [cat]\n"
    copy = mend(tmp_path, {"labels/a.txt": YOLO.encode(), "data.yaml": description.encode()}, "data.yaml")
    assert (copy / "labels" / "a.txt").read_bytes() == YOLO.replace(
        "0.3 0.45 0.4", "0.31250000 0.45 0.37500000"
    ).encode()
    assert f"path: {copy}\n" in (copy / "data.yaml").read_text()


def test_the_original_and_other_files_are_never_written_to(scenes, tmp_path):
    (tmp_path / "mine.txt").touch()
    for target in (scenes, scenes / "new", tmp_path, tmp_path / "mine.txt"):
        with pytest.raises(UserError, match="another --fix"):
            check_target(DatasetFolder(scenes), target)
