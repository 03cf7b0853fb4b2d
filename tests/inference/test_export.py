import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from correctors import write_corrector
from PIL import Image
from stock_models import save_stock_run

from softer_iou import Predictor
from softer_iou.cli import main
from softer_iou.data import load_dataset
from softer_iou.detectors.opening import open_run
from softer_iou.files import write_text
from softer_iou.postprocess.learned.remover import Remover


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
    program = re.findall(r"```python\n(.*?)```", manual, re.S)[1]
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


@pytest.mark.parametrize("corrects", [False, True])
def test_with_its_pipeline_the_file_gives_the_predictors_boxes(trained_run, photo, tmp_path, corrects):
    torch.manual_seed(0)
    corrector = write_corrector(tmp_path / "corrector.pth", spread=0.1)
    spec = (
        f"correct('{corrector}') | soft_nms | calibrate(2)"
        if corrects
        else str(Predictor(trained_run).pipeline)
    )
    run = shutil.copytree(trained_run, tmp_path / "run")
    write_text(run / "ablation" / "best.yaml", open_run(run).best_yaml(spec, 0.02))
    assert export(run, "--with-pipeline") == 0
    rgb = np.array(Image.open(photo).resize((301, 233)))
    runtime = onnxruntime.InferenceSession(run / "model.onnx")
    names, expected = [output.name for output in runtime.get_outputs()], Predictor(run, device="cpu")(rgb)
    found = dict(zip(names, runtime.run(None, {"image": rgb}), strict=True))
    assert len(expected) > 3 and found["scores"].min() >= 0.02 and "box_std" in found
    for name, column in found.items():
        np.testing.assert_allclose(
            column[:5], getattr(expected, name)[:5], atol=0.3 if "box" in name else 5e-3
        )


@pytest.mark.parametrize("corrects", [False, True])
def test_an_image_without_candidates_gives_no_boxes(trained_run, tmp_path, corrects, monkeypatch):
    monkeypatch.setattr("softer_iou.inference.export.compare", lambda *_, **__: None)  # it would find nothing
    run = shutil.copytree(trained_run, tmp_path / "run")
    config = (run / "config.yaml").read_text()
    write_text(run / "config.yaml", config.replace("SCORE_THRESH_TEST: 0.05", "SCORE_THRESH_TEST: 0.999"))
    flags = ["--pipeline", f"correct('{write_corrector(tmp_path / 'c.pth')}') | soft_nms"] * corrects
    assert export(run, "--with-pipeline", *flags) == 0
    runtime = onnxruntime.InferenceSession(run / "model.onnx")
    assert runtime.run(["boxes"], {"image": np.zeros((90, 120, 3), np.uint8)})[0].shape == (0, 4)


def test_a_stage_that_onnx_cannot_hold_is_refused_by_name(trained_run, tmp_path, capsys):
    Remover("yesnet").save(tmp_path / "remover.pth")
    flags = ["--with-pipeline", "--pipeline", f"yesnet('{tmp_path / 'remover.pth'}')"]
    assert export(trained_run, "--output", tmp_path / "model.onnx", *flags) == 2
    assert "the stage 'yesnet'" in capsys.readouterr().err and not (tmp_path / "model.onnx").exists()
