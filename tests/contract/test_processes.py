"""The tools leave the process as they found it, and work wherever a pipeline calls them."""

import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import matplotlib
import numba
import numpy as np
import pytest
from threadpoolctl import threadpool_info
from tools import TOOLS, analyse, assert_same_numbers

import cellfacet as cf

pytestmark = pytest.mark.usefixtures("threaded_blas")


def global_state():
    return {
        "numpy's generator": np.random.get_state(),  # noqa: NPY002
        "numpy's errors": np.geterr(),
        "python's generator": random.getstate(),
        "matplotlib": repr(matplotlib.rcParams),
        "thread limits": {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()},
        "numba's threads": numba.config.NUMBA_NUM_THREADS,
        "warning filters": repr(warnings.filters),
        "environment": dict(os.environ),
    }


def test_no_global_state_changes(adata):
    analyse(adata.copy())  # libraries set filters of their own when they are first imported
    before = global_state()
    analyse(adata)
    for tool in TOOLS:
        for plot in tool.readers("pl").values():
            plot(adata)
    np.testing.assert_equal(global_state(), before)


def test_calls_from_several_threads_agree_and_change_no_global_state(adata):
    expected, before = analyse(adata.copy()), global_state()
    with ThreadPoolExecutor(3) as pool:
        for tables in pool.map(analyse, [adata.copy() for _ in range(3)]):
            assert_same_numbers(tables, expected, 0)
    # pandas and scikit-learn call warnings.catch_warnings, which Python leaves open to races.
    unguarded = {"warning filters": None}
    np.testing.assert_equal(global_state() | unguarded, before | unguarded)


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("start", multiprocessing.get_all_start_methods()[:2])
def test_a_worker_process_gives_the_same(adata, start):
    expected = analyse(adata.copy())  # so that the parent has used its threads
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as pool:
        assert_same_numbers(pool.submit(analyse, adata).result(timeout=600), expected)


def test_kernels_compile_where_no_cache_can_be_written(tmp_path):
    """Files stand where the folders would go, since permissions do not bind a superuser."""
    installed = shutil.copytree(
        Path(cf.__file__).parent,
        tmp_path / "cellfacet",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    for folder in {file.parent for file in installed.rglob("*.py")}:
        (folder / "__pycache__").touch()
    (home := tmp_path / "home").touch()
    code = """
import cellfacet as cf
cf.tl.archetypes, cf.tl.embedding_quality
shifts = cf.Distributions.from_samples([[0, 1], [1, 2], [5, 6]])
print(cf.__file__, round(float(abs(cf.WassersteinPCA(1).fit_transform(shifts)).max()), 6))
"""
    unset = {"NUMBA_CACHE_DIR", "XDG_CACHE_HOME"}
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    environment.update(HOME=str(home), PYTHONPATH=str(tmp_path))
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.split() == [str(installed / "__init__.py"), "3.0"]
    assert not list(tmp_path.rglob("*.nbi"))
