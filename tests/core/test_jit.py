"""Kernels are cached by the package's source, and work without a cache."""

import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from numba.core.caching import IndexDataCacheFile
from numba.core.errors import TypingError

from cellfacet._core.parallel import jit

KERNEL = """
from .constants import FACTOR
from .parallel.jit import kernel

@kernel
def scaled(x):
    return FACTOR * x
"""
CALL = """
from core.kernels import scaled
print(scaled(1), scaled(0.5), sum(scaled.stats.cache_hits.values()))
"""


def python(code, folder=None, **environment):
    command = [sys.executable, "-B", "-c", code]
    environment = {**os.environ, **environment}
    return subprocess.check_output(command, cwd=folder, env=environment, text=True).split()


def test_a_constant_in_another_file_renews_the_cache(tmp_path):
    core = tmp_path / "core"
    (core / "parallel").mkdir(parents=True)
    shutil.copy(jit.__file__, core / "parallel")
    (core / "kernels.py").write_text(KERNEL)
    (core / "constants.py").write_text("FACTOR = 2")
    assert python(CALL, tmp_path) == ["2", "1.0", "0"]
    assert python(CALL, tmp_path) == ["2", "1.0", "2"]
    (core / "constants.py").write_text("FACTOR = 4")
    assert python(CALL, tmp_path) == ["4", "2.0", "0"]


@pytest.fixture
def doubled(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    return jit.kernel(lambda x: 2 * x)


def test_each_form_of_a_kernel_has_files_of_its_own(doubled, tmp_path):
    """So processes that compile different forms at once cannot mix them up."""
    assert [doubled(1), doubled(0.5)] == [2, 1]
    assert len(list(Path(tmp_path).rglob("*.nbi"))) == 2


def test_a_full_disk_does_not_fail_a_kernel(doubled, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(IndexDataCacheFile, "_save_data", full)
    assert doubled(3) == 6


def test_the_tools_load_with_the_compiler_turned_off():
    code = "import cellfacet.tl as tl; print(tl.archetypes.__name__)"
    assert python(code, NUMBA_DISABLE_JIT="1") == ["archetypes"]


@pytest.mark.parametrize("enabled", [True, False])
def test_compiling_leaves_the_garbage_collector_as_it_was(doubled, enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        doubled(1)
        with pytest.raises(TypingError):
            doubled(None)
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
