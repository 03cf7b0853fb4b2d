"""The manual's `sh` and `python` blocks, run page after page in one folder, on a small demo."""

import json
import re
import shlex
import shutil
from contextlib import chdir
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import yaml
from running import results

from softer_iou.cli import main
from softer_iou.data import read_image
from softer_iou.data.scenes import SHAPES, write_mosaic
from softer_iou.inference.video import video_writer
from softer_iou.postprocess import STAGES

ROOT = Path(__file__).parents[1]
FIRST = ["your-checkpoint.md"]  # later pages use its plain model
PAGES = [ROOT / "docs" / name for name in FIRST]
PAGES += [ROOT / "README.md", *sorted(set((ROOT / "docs").glob("*.md")) - set(PAGES))]
SMALLER = {
    "hf:facebook/detr-resnet-50": "hf:tiny_detr",
    "--input-size 480": "--input-size 128",
    "input_size=480": "input_size=128",
    "max_images=1500": "max_images=4, max_epochs=2",
    '"my_dataset", "runs/own"': '"my_dataset", "runs/own", settings=settings',
    '["cat", "dog"]': str(list(SHAPES)),
    "512": "128",
}


def blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = torch.nn.ModuleDict({"layer1": torch.nn.Conv2d(3, 4, 4, 4)})
        self.neck = torch.nn.Conv2d(4, 4, 4, 4)

    def forward(self, pixels):
        self.neck(self.backbone["layer1"](pixels))
        return torch.tensor([[20.0, 20, 60, 60]]), torch.tensor([0.9]), torch.tensor([0])


class Yolo:
    """As much of an Ultralytics model as the manual uses."""

    names = property(lambda self: dict(enumerate(SHAPES)))

    def __call__(self, *_, **__):
        boxes = SimpleNamespace(data=torch.tensor([[0, 0, 9, 9, 0.9, 0]]))
        return [SimpleNamespace(boxes=boxes, obb=None, orig_shape=(128, 128))]


def save_tiny_detr(folder):
    import transformers as hf

    torch.manual_seed(0)
    backbone = hf.ResNetConfig(hidden_sizes=[8] * 4, depths=[1] * 4, embedding_size=8, out_indices=[4])
    small = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 5}
    config = hf.DetrConfig(backbone_config=backbone, id2label=dict(enumerate(SHAPES)), **small)
    hf.DetrForObjectDetection(config).save_pretrained(folder)
    hf.DetrImageProcessor(size={"shortest_edge": 128, "longest_edge": 128}).save_pretrained(folder)


@pytest.fixture(scope="module")
def home(tmp_path_factory, scenes, trained_run):
    """A folder with every file that the manual takes its reader to have."""
    folder, registered = tmp_path_factory.mktemp("manual"), dict(STAGES)
    demo = shutil.copytree(trained_run, folder / "runs" / "demo")
    for link, target in [(demo / "scenes", scenes), ("my_dataset", scenes)]:
        (folder / link).symlink_to(target)
    shutil.copytree(ROOT / "projects", folder / "projects")
    write_mosaic(scenes / "test", demo / "mosaic.jpg", 2)
    shutil.copytree(scenes / "val", folder / "photos")
    photo = shutil.copy(scenes / "test" / "000001.jpg", folder / "photo.jpg")
    with video_writer(folder / "clip.mp4", Fraction(25)) as write:
        write(read_image(photo))
    boxes = [entry | {"file_name": Path(entry["file_name"]).name} for entry in results(trained_run)]
    for name in ("boxes", "first", "second"):
        (folder / f"{name}.json").write_text(json.dumps(results(trained_run)))
        (folder / f"new_{name}.json").write_text(json.dumps(boxes))
    (folder / "their_config.yaml").write_text("MODEL:\n  MASK_ON: false\n")
    save_tiny_detr(folder / "tiny_detr")
    with chdir(folder):
        assert main(["ablate", "runs/demo", "--no-refine"]) == 0
        yield folder
    STAGES.clear()
    STAGES.update(registered)


def run_command(line):
    program, *arguments = shlex.split(line, comments=True)
    if program in ("make", "pip", "python") or arguments == ["demo"]:
        return
    arguments = {"softer-iou": [], "tools/train_net.py": ["train"]}[program] + arguments
    if arguments[0] == "train" and "--data" in arguments and "--eval-only" not in arguments:
        arguments += ["SOLVER.MAX_ITER", "60", "SOLVER.WARMUP_ITERS", "2"]
    elif arguments[0] == "fit" and "--detections" not in arguments:
        arguments += ["--steps", "4", *["--max-images", "4"] * ("--model" in arguments)]
    assert main(arguments) == 0, line


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_commands_and_snippets_run(page, home):
    names = {"boxes": np.array([[20.0, 20, 60, 60]]), "scores": [0.9], "classes": [0], "images": [0]}
    names |= {"width": 128, "height": 128, "their_names": SHAPES, "network": Network(), "model": Yolo()}
    names |= {"output": torch.rand(7, 50), "pad_x": 0, "pad_y": 8, "ratio": 2, "np": np, "__name__": "manual"}
    for language, text in blocks(page):
        for old, new in SMALLER.items():
            text = text.replace(old, new)
        if language == "sh":
            for line in text.replace("\\\n", "").splitlines():
                run_command(line)
        else:
            with patch.dict(STAGES):  # as in a process of its own
                exec(compile(text, str(page), "exec"), names)


def test_the_tuning_of_a_copied_run_writes_into_the_copy(home):
    best = yaml.safe_load((home / "runs" / "demo" / "ablation" / "best.yaml").read_text(encoding="utf-8"))
    assert Path(best["OUTPUT_DIR"]) == home / "runs" / "demo"


def test_links_lead_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("projects/*/README.md")]:
        for link in re.findall(r"\]\(((?!http)[^)\s]+)\)", page.read_text(encoding="utf-8")):
            name, _, anchor = link.partition("#")
            target = page.parent / (name or page.name)
            target = target / "README.md" if target.is_dir() else target
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {link}")
    assert not broken
