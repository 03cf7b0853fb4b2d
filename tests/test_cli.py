import subprocess
import sys

import pytest

from softer_iou.cli import COMMANDS


def run_without(module, *commands):
    calls = "".join(f"\ntry: print('status', main({c!r}))\nexcept SystemExit: pass" for c in commands)
    script = f"import sys\nsys.modules[{module!r}] = None\nfrom softer_iou.cli import main{calls}"
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)


def test_help_imports_nothing_heavy():
    done = run_without("numpy", *([name, "--help"] for name in COMMANDS))
    assert done.stdout.count("usage: softer-iou") == len(COMMANDS)


@pytest.mark.parametrize(
    "command", [["demo"], ["train", "--config", "x"], ["predict", "x", "y"], ["export", "x"]]
)
def test_commands_that_need_detectron2_say_how_to_get_it(command):
    done = run_without("detectron2", command)
    assert "status 2" in done.stdout and "conda-forge detectron2" in done.stderr
