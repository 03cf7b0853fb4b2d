from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real datasets beside the checkout; tests that use it skip without it."""
    path = Path(__file__).parents[2] / "shared" / "data"
    if not path.is_dir():
        pytest.skip("no real datasets beside the checkout")
    return path


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A small generated dataset in COCO's layout."""
    from softer_iou.data import generate_scenes

    folder = tmp_path_factory.mktemp("scenes")
    generate_scenes(folder, {"train": 48, "val": 9, "test": 9})
    return folder


@pytest.fixture(scope="session")
def trained_run(scenes, tmp_path_factory):
    """The demo's detector after a few seconds of training: poor, but it finds things. Do not change it."""
    from running import train

    folder = tmp_path_factory.mktemp("trained") / "run"
    assert train(scenes, folder, steps=120) == 0
    return folder
