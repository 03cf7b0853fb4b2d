"""`predict --format`: the dataset that it writes is read back by us and by supervision."""

import numpy as np
import pytest
import supervision as sv
from PIL import Image

from softer_iou import Detections
from softer_iou.cli import main
from softer_iou.data import load_dataset, read_image
from softer_iou.detectors.run import Run
from softer_iou.inference.media import find_files, predict_files


class Finder:
    """Boxes the white pixels, if there are any."""

    class_names = ("unused", "猫 <&> 'x': no")
    run = Run(class_names)

    def __call__(self, images):
        spots = [np.argwhere(rgb.min(axis=2) > 160)[:, ::-1] for rgb in images]
        return [
            Detections([[*at.min(0), *at.max(0) + 1]], [0.9], [1]) if len(at) else Detections([], [], [])
            for at in spots
        ]


@pytest.mark.parametrize("kind", ["coco", "voc", "yolo"])
def test_every_image_comes_back_with_its_boxes(kind, tmp_path):
    (photos := tmp_path / "in" / "more").mkdir(parents=True)
    rgb, turned = np.zeros((64, 96, 3), np.uint8), Image.Exif()
    Image.fromarray(rgb).save(photos / "empty.png")
    rgb[8:24, 16:48], turned[0x0112] = 255, 6
    picture = Image.fromarray(rgb)
    picture.save(photos / "a.JPG", quality=95)
    picture.transpose(Image.ROTATE_90).save(photos.parent / "a.jpg", exif=turned, quality=95)
    picture.save(photos / "pages.tif", save_all=True, append_images=[picture])
    files, out = find_files([photos.parent]), photos / "out"
    assert not predict_files(Finder(), files, out, False, None, kind)
    assert find_files([photos.parent]) == files

    folder = out / "dataset"
    assert main(["check-data", str(folder)]) == 0
    dataset = load_dataset(folder)
    assert sorted(len(image.boxes) for image in dataset.images) == [0, 1, 1, 1, 1] and dataset.format == kind
    for image in dataset.images:
        for box, index in zip(image.boxes, image.classes, strict=True):
            assert (
                box == pytest.approx([16, 8, 48, 24], abs=1e-4)
                and dataset.class_names[index] == Finder.class_names[1]
            )
            assert read_image(image.path, apply_exif=False)[8:24, 16:48].mean() > 240

    load, *paths = {
        "coco": (sv.DetectionDataset.from_coco, "images", "annotations.json"),
        "voc": (sv.DetectionDataset.from_pascal_voc, "JPEGImages", "Annotations"),
        "yolo": (sv.DetectionDataset.from_yolo, "images", "labels", "data.yaml"),
    }[kind]
    theirs = load(*(str(folder / path) for path in paths))
    assert len(theirs) == 5
    np.testing.assert_allclose(
        np.vstack([each.xyxy for _, _, each in theirs]), [[16, 8, 48, 24]] * 4, atol=1.01
    )
