# Every target builds ./.conda first, with whichever of micromamba, mamba and conda is installed.
export MAMBA_ALWAYS_YES = true
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
BIN := $(CURDIR)/.conda/bin
ENV := .conda/.ready

.PHONY: env demo test lint wheel bench gpu peers

env: $(ENV)

$(ENV): environment.yml pyproject.toml
	@test -n "$(CONDA)" || { echo "Install micromamba, mamba or conda first." >&2; exit 1; }
	if [ -d .conda/conda-meta ]; then "$(CONDA)" env update -q -p "$(CURDIR)/.conda" -f environment.yml; \
	else "$(CONDA)" env create -y -q -p "$(CURDIR)/.conda" -f environment.yml; fi
	"$(BIN)/python" -m pip install -q -e ".[dev,export,transformers]"
	touch $@

demo: $(ENV)
	"$(BIN)/softer-iou" demo

test: $(ENV)
	OMP_NUM_THREADS=1 "$(BIN)/python" -m pytest -q -n 2 --dist loadfile

lint: $(ENV)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

wheel: $(ENV)
	"$(BIN)/python" -m build --outdir dist .

bench: $(ENV)
	test -d .conda-mmcv || "$(CONDA)" env create -y -q -p "$(CURDIR)/.conda-mmcv" -f benchmarks/environment-mmcv.yml
	"$(BIN)/python" benchmarks/run.py $(ARGS)

# For benchmarks/tiles.py, ensembles.py and labels.py. SAHI's dependencies would bring a second OpenCV.
peers: $(ENV)
	"$(BIN)/python" -m pip install -q cleanlab ensemble-boxes fire shapely
	"$(BIN)/python" -m pip install -q --no-deps sahi

# Every CUDA test and benchmark, with no download, in the active environment or that of PYTHON.
PYTHON = python
gpu:
	$(PYTHON) -c "import torch; print(torch.cuda.get_device_name())"
	$(PYTHON) -m pytest -q -m cuda
	$(PYTHON) benchmarks/run.py --only cuda $(ARGS)

include projects/results.mk
