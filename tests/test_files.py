import subprocess
import sys

import pytest

from softer_iou.errors import UserError
from softer_iou.files import claim_folder, is_empty, load_yaml

HOLD = """
import sys
from softer_iou.files import claim_folder
with claim_folder(sys.argv[1]):
    with claim_folder(sys.argv[1]):
        pass
    print("held", flush=True)
    input()
"""


def test_a_folder_has_one_writer_until_that_one_dies(tmp_path):
    folder = tmp_path / "out"
    (tmp_path / "link").symlink_to(folder)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD, folder], **pipes) as first:
        assert first.stdout.readline().strip() == b"held"
        for name in (folder, tmp_path / "link"):
            with pytest.raises(UserError, match="Another command is writing"), claim_folder(name):
                pass
        first.kill()
    with claim_folder(folder):
        assert is_empty(folder)
        (folder / "result").touch()
        assert not is_empty(folder)
    assert [each.name for each in folder.iterdir()] == ["result"]


def test_a_claim_that_wrote_nothing_leaves_nothing(tmp_path):
    with pytest.raises(KeyError), claim_folder(tmp_path / "runs" / "new") as folder:
        assert folder.is_dir()
        raise KeyError
    with claim_folder(tmp_path):
        pass
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("level", ["[{0}, {0}, {0}, {0}]", "{{<<: [{0}, {0}, {0}, {0}]}}"])
def test_aliases_that_multiply_are_refused(level):
    lines = ["a0: &a0 {x: 1}", *(f"a{n}: &a{n} " + level.format(f"*a{n - 1}") for n in range(1, 30))]
    with pytest.raises(UserError, match=r"x\.yaml has YAML aliases"):
        load_yaml("\n".join(lines), "x.yaml")


@pytest.mark.parametrize("text", ["&a [*a]", "[" * 5000, "a: !!python/name:os.getcwd", "a: [", b"\xff"])
def test_other_bad_yaml_is_a_users_error(text):
    with pytest.raises(UserError, match="YAML"):
        load_yaml(text)


def test_ordinary_anchors_work():
    assert load_yaml("a: &x {n: 1}\nb: {<<: *x, m: no}") == {"a": {"n": 1}, "b": {"n": 1, "m": False}}
    assert load_yaml("[no, 007]", as_text=True) == ["no", "007"]
    assert load_yaml("") is None
