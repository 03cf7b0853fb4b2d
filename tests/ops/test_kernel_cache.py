import importlib.util
import shutil
from pathlib import Path

import numba
import numpy as np
import pytest

from softer_iou.ops.kernels import sorting


@pytest.fixture
def fresh_import(tmp_path, monkeypatch):
    """Imports a copy of a kernel module, from a folder in which no cache can be made."""
    path = Path(shutil.copy(sorting.__file__, tmp_path))
    (tmp_path / "__pycache__").touch()  # unlike permissions, a file in the way also stops root
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")

    def load(home):
        for variable in ("HOME", "XDG_CACHE_HOME"):
            monkeypatch.setenv(variable, str(home))
        spec = importlib.util.spec_from_file_location(sorting.__name__, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        assert module.by_score(np.arange(2), np.array([0, 1], "f"), np.zeros(2, int)).tolist() == [1, 0]
        return module.by_score.stats

    return load


def test_a_read_only_package_compiles_once(fresh_import, tmp_path):
    first, second = fresh_import(tmp_path / "home"), fresh_import(tmp_path / "home")
    assert first.cache_misses and second.cache_hits and not second.cache_misses


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("share_left", [0, 0.5])
def test_a_damaged_cache_mends_itself(fresh_import, tmp_path, suffix, share_left):
    fresh_import(tmp_path / "home")
    (file,) = (tmp_path / "home").rglob(f"*by_score*.{suffix}")
    file.write_bytes(file.read_bytes()[: int(share_left * file.stat().st_size)])
    assert fresh_import(tmp_path / "home").cache_misses and fresh_import(tmp_path / "home").cache_hits


def test_with_nowhere_to_write_it_works_and_says_what_to_set(fresh_import, tmp_path, caplog):
    fresh_import(tmp_path / "__pycache__")
    assert caplog.text.count("NUMBA_CACHE_DIR") == 1
