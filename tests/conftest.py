import gc
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData, read_h5ad
from joblib import cpu_count
from threadpoolctl import threadpool_limits

matplotlib.use("agg")


def pytest_configure(config):
    """The test processes share the cores. Tests of threads give `n_jobs` themselves."""
    if n_processes := config.getoption("numprocesses", 0):
        os.environ.setdefault("OMP_NUM_THREADS", str(max(cpu_count() // n_processes, 1)))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all the objects of the libraries


def in_a_passing_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


@pytest.fixture
def threaded_blas():
    """So that a limit of 1 shows. The thread that sets a limit controls it until it ends."""
    limits = in_a_passing_thread(threadpool_limits, 2, "blas")
    yield
    in_a_passing_thread(limits.restore_original_limits)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def adata(rng):
    """300 cells in a noisy triangle, from 6 donors who lean to different corners."""
    donor = np.arange(300) % 6
    leanings = [np.roll([0.5, 0.5, 0.4 + d / 3], d) for d in range(6)]
    weights = np.array([rng.dirichlet(leanings[d]) for d in donor])
    points = weights @ rng.normal(size=(3, 4)) * 3 + rng.normal(size=(300, 4)) * 0.1
    counts = rng.poisson(weights @ rng.gamma(0.7, 8, size=(3, 12)))
    obs = pd.DataFrame(
        {
            "donor": pd.Categorical([f"d{d}" for d in donor]),
            "condition": pd.Categorical(np.where(donor < 3, "CD4+/ctrl", "$tim_{ $5")),
            "depth": counts.sum(axis=1),
        },
        index=[f"cell{i}" for i in range(300)],
    )
    var = pd.DataFrame(index=[f"G{j}" for j in range(12)])
    obsm = {"X_pca": points, "X_noise": rng.normal(size=(300, 2))}
    return AnnData(counts.astype(float), obs, var, obsm=obsm)


@cache
def _real(name):
    if name == "pbmc":
        import scanpy as sc

        return sc.datasets.pbmc68k_reduced().raw.to_adata()
    (file,) = (Path(__file__).parents[1] / "data").glob(f"{name}*.h5ad")
    return read_h5ad(file)


def _copy_of(name):
    return pytest.fixture(name=name)(lambda: _real(name).copy())


# Real cells, read once and copied for each test. data/README.md describes the files.
_droin = _copy_of("droin")
_kang = _copy_of("kang")
_kidney = _copy_of("kidney")
_pancreas = _copy_of("pancreas")
_pbmc = _copy_of("pbmc")
_tian = _copy_of("tian")
_zhang = _copy_of("zhang")
