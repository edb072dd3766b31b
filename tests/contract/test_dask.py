"""Cells in Dask or in a file give the result of cells in memory, without being loaded whole."""

import contextlib
import os
from types import SimpleNamespace

import anndata
import dask
import dask.array as da
import numpy as np
import pytest
from anndata import AnnData
from distributed import Client, LocalCluster, get_task_stream
from scipy import sparse
from tools import Tool, analyse, assert_same_numbers, each_tool

import cellfacet as cf
from cellfacet._core.parallel.workers import Workers

pytestmark = pytest.mark.filterwarnings("ignore:.*zarr")


@contextlib.contextmanager
def two_workers():
    # The scheduler serves HTTP even without a dashboard, and by default on the fixed port 8787.
    quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "scheduler_kwargs": quiet}
    with (
        LocalCluster(n_workers=2, **options) as cluster,
        Client(cluster, set_as_default=False) as it,
    ):
        yield it


@pytest.fixture(scope="module")
def client():
    with two_workers() as it:
        yield it


@pytest.fixture(autouse=True)
def short_tasks(monkeypatch):
    monkeypatch.setattr("cellfacet._core.parallel.dask_graphs._TASK_ROWS", 100)


def crash_once(folder):
    """A function of a block that ends the first worker to call it."""

    def crash(block):
        with contextlib.suppress(FileExistsError):
            (folder / "crashed").touch(exist_ok=False)
            os._exit(1)
        return block

    return crash


def chunked(adata, chunks):
    lazy = adata.copy()
    lazy.X = da.from_array(adata.X, chunks, asarray=False)
    lazy.obsm.update({name: da.from_array(values, chunks) for name, values in adata.obsm.items()})
    return lazy


@each_tool()
def test_any_chunking_gives_the_result_from_memory(tool, adata):
    mask = np.arange(adata.n_obs) % 9 > 0
    expected = tool.run(adata.copy(), mask=mask)
    chunkings = {np.asarray: (77, 3), sparse.csr_matrix: (128, -1), sparse.csc_matrix: (-1, 5)}
    for layout, chunks in chunkings.items():
        stored = adata.copy()
        stored.X = layout(adata.X)
        assert_same_numbers(tool.run(chunked(stored, chunks), mask=mask), expected)


def test_a_cluster_gives_the_result_from_memory(adata, client, tmp_path):
    adata.X = sparse.csr_matrix(adata.X)
    adata.write_zarr(tmp_path / "cells.zarr")
    with dask.config.set(scheduler=client), get_task_stream(client) as stream:
        found = analyse(anndata.experimental.read_lazy(tmp_path / "cells.zarr"))
    assert_same_numbers(found, analyse(adata))
    assert len({task["worker"] for task in stream.data}) == 2


def test_a_cluster_reads_a_csc_store_by_column(adata, client, tmp_path, monkeypatch):
    adata.X = sparse.csc_matrix(adata.X)
    adata.write_zarr(tmp_path / "cells.zarr")
    monkeypatch.setattr("cellfacet._core.parallel.dask_graphs._SCATTERED", 0)
    with client.as_current(), dask.config.set(scheduler=client):
        found = analyse(anndata.experimental.read_lazy(tmp_path / "cells.zarr"))
    assert_same_numbers(found, analyse(adata))


def test_no_task_holds_all_columns_of_a_csc_matrix(monkeypatch):
    monkeypatch.setattr("cellfacet._core.parallel.matrices.BLOCK_ENTRIES", 50)
    matrix = da.from_array(sparse.csc_matrix(np.ones((100, 12))), (-1, 4), asarray=False)
    shapes = Workers().gene_sums(lambda block: block.shape, matrix, join=list)
    assert shapes == [(100, 4)] * 3


@pytest.mark.filterwarnings("error:Sending large graph")
def test_per_cell_arrays_stay_out_of_the_graph_and_survive_a_lost_worker(tmp_path, monkeypatch):
    monkeypatch.setattr("cellfacet._core.parallel.dask_graphs._TASK_ROWS", 50_000)
    cells = da.ones(400_000, chunks=50_000).map_blocks(crash_once(tmp_path), meta=np.empty(0))
    with two_workers() as client, dask.config.set(scheduler=client):
        sums = Workers().total(np.matmul, 10_000, cells, np.full((400_000, 8), 2.0))
    assert (tmp_path / "crashed").exists()
    np.testing.assert_array_equal(sums, [800_000] * 8)


@pytest.mark.parametrize("n_dims", [2, 4])
@pytest.mark.parametrize(
    ("name", "options"),
    [("local_quality", {"smooth": "median"}), ("kernel_smooth", {"keys": ["G1", "donor", "G7"]})],
)
def test_parts_are_mapped_on_the_workers(adata, client, monkeypatch, name, options, n_dims):
    def run(cells):
        getattr(cf.tl, name)(cells, use_rep="pca", n_dims=n_dims, part_size=100, **options)
        return {name: getattr(cf.get, name)(cells)}

    adata.X = sparse.csr_matrix(adata.X)
    lazy, expected = chunked(adata, (77, -1)), run(adata)
    monkeypatch.setattr("cellfacet._core.parallel.exchange._PARTITIONS", 2)
    monkeypatch.delattr("cellfacet._core.variance.inputs.Space.points")  # in this process alone
    with dask.config.set(scheduler=client):
        assert_same_numbers(run(lazy), expected)
    assert lazy.uns[name]["n_parts"] == 3


def test_genes_are_scanned_on_the_workers(adata, client, monkeypatch):
    adata.X, tool = sparse.csr_matrix(adata.X), Tool("wasserstein_scan")
    lazy, expected = chunked(adata, (77, -1)), tool.run(adata)
    monkeypatch.setattr("cellfacet._core.parallel.exchange._PARTITIONS", 5)
    monkeypatch.delattr("cellfacet._core.wasserstein.scan.nonzeros")  # in this process alone
    with dask.config.set(scheduler=client):
        assert_same_numbers(tool.run(lazy), expected)


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize(("free_bytes", "n_passes"), [(0, 3), (2**40, 1)])
def test_the_scans_passes_do_not_grow_with_the_matrix(
    adata, monkeypatch, tmp_path, layout, free_bytes, n_passes
):
    """With room on disk it takes one, and leaves no file behind. One more reads a sample."""
    reads = []
    adata.X, tool = layout(adata.X), Tool("wasserstein_scan")
    expected = tool.run(adata)
    matrix = da.from_array(adata.X, -1, asarray=False)
    adata.X = matrix.map_blocks(lambda block: reads.append(1) or block, meta=matrix._meta)
    monkeypatch.setattr("cellfacet._core.wasserstein.genes._HELD_BYTES", 1)
    monkeypatch.setattr("cellfacet._core.wasserstein.genes._MOST_PASSES", 3)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free_bytes))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert_same_numbers(tool.run(adata), expected)
    assert len(reads) == 1 + n_passes
    assert not list(tmp_path.iterdir())


def test_a_clusters_workers_get_no_temporary_file(adata, client, monkeypatch):
    adata.X, tool = sparse.csr_matrix(adata.X), Tool("wasserstein_scan")
    lazy, expected = chunked(adata, (77, -1)), tool.run(adata)
    monkeypatch.setattr("cellfacet._core.wasserstein.genes._HELD_BYTES", 1)
    monkeypatch.setattr("cellfacet._core.wasserstein.genes._MOST_PASSES", 2)
    with dask.config.set(scheduler=client):
        assert_same_numbers(tool.run(lazy), expected)


def test_the_scan_names_a_gene_with_nan_in_a_chunk_outside_its_sample():
    values = np.random.default_rng(0).random((4000, 3))
    values[3999, 1] = np.nan
    obs = {"donor": np.arange(4000) % 4}
    lazy = AnnData(da.from_array(values, (500, -1)), obs, {"var_names": list("ABC")})
    with pytest.raises(ValueError, match=r"'B' has NaN or inf in 1 of 4,?000 cells"):
        cf.tl.wasserstein_scan(lazy, "donor")


def test_a_fit_survives_the_loss_of_a_worker(client, tmp_path):
    adata = cf.datasets.simulate_archetypes(30_000, 3, 4)
    lazy = adata.copy()
    points = da.from_array(adata.obsm["X_pca"], (7000, -1))
    lazy.obsm["X_pca"] = points.map_blocks(crash_once(tmp_path), meta=np.empty((0, 0)))
    with dask.config.set(scheduler=client):
        cf.tl.archetypes(lazy, 3)
    cf.tl.archetypes(adata, 3)
    assert (tmp_path / "crashed").exists()
    np.testing.assert_allclose(lazy.obsm["archetypes"], adata.obsm["archetypes"], atol=1e-9)
