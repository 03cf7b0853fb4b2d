import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from correctors import write_corrector
from stock_models import save_stock_run

from softer_iou import Predictor
from softer_iou.cli import main
from softer_iou.data import load_dataset


@pytest.fixture(scope="module")
def photo(scenes):
    return load_dataset(scenes).images[0].path


def export(*arguments):
    return main(["export", *map(str, arguments)])


@pytest.mark.parametrize("corrects", [False, True])
def test_the_manuals_program_gives_the_predictors_result_without_detectron2(
    trained_run, photo, tmp_path, corrects
):
    torch.manual_seed(0)
    corrector = write_corrector(tmp_path / "corrector.pth", spread=0.3)
    spec = f"correct('{corrector}') | soft_nms" if corrects else str(Predictor(trained_run).pipeline)
    assert (
        export(trained_run, "--output", tmp_path / "model.onnx", "--sample", photo, "--pipeline", spec) == 0
    )
    expected = Predictor(trained_run, spec, score_threshold=0, device="cpu")(photo)[:5].columns()
    corrector.unlink()  # the exported file needs no other
    (tmp_path / "photo.jpg").write_bytes(photo.read_bytes())
    manual = (Path(__file__).parents[2] / "docs" / "export.md").read_text(encoding="utf-8")
    program = re.search(r"```python\n(.*?)```", manual, re.S)[1]
    script = f"import sys, torch\nsys.modules['detectron2'] = None\n{program}"
    script += "torch.save(final.columns(), 'out.pt')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    found = {name: column[:5] for name, column in torch.load(tmp_path / "out.pt").items()}
    torch.testing.assert_close(found, {name: expected[name] for name in found}, atol=0.02, rtol=0)


@pytest.mark.parametrize("kind", ["faster", "cascade", "retinanet"])
def test_stock_models_export(kind, tmp_path):
    save_stock_run(kind, tmp_path)
    assert export(tmp_path) == 0 and (tmp_path / "model.onnx").exists()


def test_refine_is_refused_with_the_reason(trained_run, tmp_path, capsys):
    assert export(trained_run, "--output", tmp_path / "model.onnx", "--pipeline", "nms | refine") == 2
    assert "gradient" in capsys.readouterr().err and not any(tmp_path.iterdir())
