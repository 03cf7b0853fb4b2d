import pytest

from softer_iou.data import generate_scenes, load_dataset


@pytest.fixture(scope="session")
def scene_folder(tmp_path_factory):
    """A generated dataset whose splits both number their images from 1."""
    folder = tmp_path_factory.mktemp("scene_folder")
    generate_scenes(folder, {"train": 4, "val": 100, "test": 60})
    return folder


@pytest.fixture(scope="session")
def splits(scene_folder):
    return [load_dataset(scene_folder, name) for name in ("val", "test")]


@pytest.fixture
def small_splits(splits):
    return [dataset.subset(range(12)) for dataset in splits]
