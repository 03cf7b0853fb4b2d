import json

import pytest
from PIL import Image


@pytest.fixture
def coco_folder(tmp_path):
    """A function that writes a two-image COCO set under the given ids, and returns its label file."""

    def write(image_ids=(1, 2), category_ids=(1, 2), box=(10, 10, 30, 20)):
        for index in range(2):
            Image.new("RGB", (100, 80)).save(tmp_path / f"{index}.png")
        labels = {
            "images": [{"id": i, "file_name": f"{n}.png"} for n, i in enumerate(image_ids)],
            "categories": [
                {"id": i, "name": n} for i, n in zip(category_ids, ("cat", "[bold]dog"), strict=True)
            ],
            "annotations": [
                {"id": n, "image_id": image_ids[n], "category_id": category_ids[n], "bbox": box}
                for n in range(2)
            ],
        }
        (tmp_path / "labels.json").write_text(json.dumps(labels))
        return tmp_path / "labels.json"

    return write
