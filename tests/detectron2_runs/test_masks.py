import pytest
import torch
from detectron2.structures import Instances
from pycocotools.coco import COCO

from softer_iou.data import load_dataset
from softer_iou.detectors.detectron2.masks import encode_shapes, score_shapes


def test_cocos_own_masks_score_100(shared_data, tmp_path):
    dataset = load_dataset(shared_data / "coco_sample").subset(range(15))
    truth, per_image = COCO(shared_data / "coco_sample" / "annotations" / "instances_val2017.json"), []
    for image in dataset.images:
        labels = [label for label in truth.imgToAnns[image.id] if not label["iscrowd"]]
        found = Instances((image.height, image.width), scores=torch.ones(len(labels)))
        found.pred_classes = torch.tensor([dataset.category_ids.index(a["category_id"]) for a in labels])
        found.pred_masks = torch.stack(
            [torch.from_numpy(truth.annToMask(a)) for a in labels] or [torch.ones(1)]
        )[: len(labels)]
        per_image.append(encode_shapes(found))
    assert score_shapes(per_image, dataset, tmp_path)["segm_AP"] == pytest.approx(100)
