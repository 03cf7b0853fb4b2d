"""Stages that run a network with weights of its own, which `softer_iou.nn` defines."""
