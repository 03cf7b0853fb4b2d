# The peers that pin their own torch or Numba. The suppression benchmark runs them in a subprocess:
#   micromamba create -y -p ./.conda-mmcv -f benchmarks/environment-mmcv.yml
channels:
  - conda-forge
dependencies:
  - mmcv=2.2.0=cpu*
  - pip
  - pip:
      - lsnms==0.5.0
      - opencv-python-headless
      - powerboxes==0.3.1
