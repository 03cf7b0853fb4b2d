#!/usr/bin/env bash
# Install the wheel outside the checkout and use it, with Detectron2 and without.
set -euo pipefail
wheel=$(realpath "$1") conda=$PWD/.conda
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# A plain venv. It links the environment's other packages, so that torch is not downloaded again.
"$conda/bin/python" -m venv --without-pip venv
site=$(echo venv/lib/python3*/site-packages)
packages=$("$conda/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
for path in "$packages"/*; do
    case $(basename "$path") in
        detectron2* | fvcore* | iopath* | timm* | torchvision* | pycocotools* | tools | *softer_iou*) ;;
        *) ln -s "$path" "$site/" ;;
    esac
done
venv/bin/python -m pip install -q --no-index --no-deps "$wheel"

PYTHONPATH=$work/$site "$conda/bin/python" -m softer_iou demo SOLVER.MAX_ITER 60 >/dev/null
test -s runs/demo/ablation/report.html

data=runs/demo/scenes results=runs/demo/inference/coco_instances_results.json
venv/bin/softer-iou check-data $data
venv/bin/softer-iou evaluate $results --data $data
venv/bin/softer-iou ablate --detections runs/demo/ablation/candidates.npz --data $data >/dev/null
if venv/bin/softer-iou train --config r18_cpu 2>message; then exit 1; fi
grep "needs Detectron2" message
echo "The wheel works with Detectron2 and without."
