import pytest
import torch

from softer_iou import Predictor
from softer_iou.data import read_image
from softer_iou.detectors import InputImage


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_batch_gives_what_its_images_give_alone(trained_run, scenes, device):
    predictor = Predictor(trained_run, device=device)
    predictor.run.detectron2.batch_size = 3
    photos = [read_image(file) for file in sorted((scenes / "test").iterdir())[:6]]
    images = [InputImage(rgb[:, :96] if index % 3 == 1 else rgb) for index, rgb in enumerate(photos)]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for image, together in zip(images, predictor.run.detector(images), strict=True):
            [alone] = predictor.run.detector([image])
            final = [predictor.pipeline(each.candidates)[:3] for each in (together, alone)]
            assert len(final[0]) == 3
            torch.testing.assert_close(*(each.columns() for each in final), atol=0.01, rtol=0)
