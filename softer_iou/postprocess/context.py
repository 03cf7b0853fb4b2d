"""What a stage may ask of the network."""

from typing import Protocol

from torch import Tensor


class Context(Protocol):
    """The IoU branch, bound to the feature maps of the images in one `Detections`."""

    @property
    def input_scale(self) -> Tensor:
        """(images, 2) network-input pixels per original pixel, x then y, on the network's device."""

    @property
    def image_sizes(self) -> Tensor:
        """(images, 2) original width and height."""

    def predict_iou(self, boxes: Tensor, classes: Tensor, images: Tensor, start_boxes: Tensor) -> Tensor:
        """The predicted IoU (n,) of `boxes`, differentiable in them.

        Boxes are in original-image pixels. `start_boxes` choose the pyramid level, so that it stays the
        same while a box moves.
        """
