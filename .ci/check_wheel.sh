#!/usr/bin/env bash
# Install the wheel outside the checkout and use it, with Detectron2 and without.
set -euo pipefail
wheel=$(realpath "$1") conda=$PWD/.conda
python=$(command -v "python$(cat .python-version)")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# The demo, from the wheel, beside the environment's Detectron2.
"$conda/bin/python" -m pip install -q --no-index --no-deps --target site "$wheel"
PYTHONPATH=$work/site "$conda/bin/python" -m softer_iou demo SOLVER.MAX_ITER 60 >/dev/null
test -s runs/demo/ablation/report.html

# A fresh venv, in which pip resolves the wheel's dependencies at their latest.
"$python" -m venv venv
venv/bin/pip install -q --no-compile "$wheel" transformers
data=runs/demo/scenes boxes=runs/demo/ablation/candidates.npz
venv/bin/softer-iou check-data $data
venv/bin/softer-iou evaluate runs/demo/inference/coco_instances_results.json --data $data
venv/bin/softer-iou fit --detections $boxes --data $data --output runs/boxes >/dev/null
venv/bin/softer-iou predict runs/boxes $data/test --detections $boxes --no-pictures

venv/bin/python - <<'PYTHON'
import torch
import transformers as hf

torch.manual_seed(0)
backbone = hf.ResNetConfig(hidden_sizes=[8] * 4, depths=[1] * 4, embedding_size=8, out_indices=[4])
small = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 10}
config = hf.DetrConfig(backbone_config=backbone, id2label=dict(enumerate(["disc", "tile", "wedge"])), **small)
hf.DetrForObjectDetection(config).save_pretrained("detr")
hf.DetrImageProcessor(size={"shortest_edge": 128, "longest_edge": 128}).save_pretrained("detr")
PYTHON
venv/bin/softer-iou fit --model hf:detr --data $data --max-images 40 --steps 10 --output runs/model >/dev/null
venv/bin/softer-iou predict runs/model $data/test/000001.jpg
test -s runs/boxes/ablation/report.html -a -s runs/model/ablation/report.html

if venv/bin/softer-iou train --config r18_cpu 2>message; then exit 1; fi
grep "needs Detectron2" message
echo "The wheel works with Detectron2 and without."
