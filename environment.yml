# conda picks Detectron2's CUDA build where the machine has a driver, and the CPU build elsewhere.
name: softer-iou
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - detectron2=0.6
  - pytorch=2.10
  - torchvision
  - numba<0.69
  - timm
  - pycocotools
  - tensorboard
  - matplotlib-base
  - jinja2
  - rich
  - pip
