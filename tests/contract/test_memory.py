"""A matrix on disk is read in blocks, so it may be larger than the memory that a process has."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import anndata
import numpy as np
import pandas as pd
import pytest
from capped import run_capped
from scipy import sparse

import cellfacet as cf

# The matrix takes 1.12 GiB as it is stored, and 6 GiB if made dense.
STORED = 100_000_000


def atlas(n_cells):
    """Each cell has every eighth gene. Only gene0 differs between donors."""
    rng, cells = np.random.default_rng(0), np.arange(n_cells, dtype=np.int32)
    per_cell = STORED // n_cells
    counts = rng.integers(1, 6, (n_cells, per_cell), np.int8).astype(float)
    counts[::8, 0] += 3 * (cells[::8] % 5)
    genes = 8 * np.arange(per_cell, dtype=np.int32) + cells[:, None] % 8
    starts = per_cell * np.arange(n_cells + 1, dtype=np.int32)
    matrix = sparse.csr_matrix((counts.ravel(), genes.ravel(), starts))
    simulated = cf.datasets.simulate_archetypes(n_cells, 3, 2)
    return anndata.AnnData(
        matrix,
        simulated.obs.assign(donor=pd.Categorical(cells % 5)),
        pd.DataFrame(index=[f"gene{j}" for j in range(8 * per_cell)]),
        obsm={"X_pca": simulated.obsm["X_pca"]},
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps a process's allocations")
@pytest.mark.filterwarnings("ignore:.*zarr")
@pytest.mark.parametrize(("kind", "n_cells"), [("h5ad", 400_000), ("zarr", 100_000)])
def test_a_matrix_larger_than_memory_is_analysed(tmp_path, kind, n_cells):
    adata = atlas(n_cells)
    getattr(adata, f"write_{kind}")(path := tmp_path / f"atlas.{kind}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        stored = adata.X.data.nbytes + adata.X.indices.nbytes
        assert pool.submit(run_capped, adata[:3000].copy(), path, stored).result() == "gene0"
