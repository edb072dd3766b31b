"""The Wasserstein scan of all genes, from memory and from zarr, beside scanpy's Wilcoxon test."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata
import numpy as np
import scanpy as sc

import cellfacet as cf

from .timing import side_by_side


def compare(name: str, adata: anndata.AnnData) -> dict[str, str]:
    adata = anndata.AnnData(adata.X, adata.obs[["sample"]], adata.var[[]])
    with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        adata.write_zarr(Path(folder) / "cells.zarr")
        lazy = anndata.experimental.read_lazy(Path(folder) / "cells.zarr")
        programs = {
            "ours": lambda _: cf.tl.wasserstein_scan(adata, "sample"),
            "zarr": lambda _: cf.tl.wasserstein_scan(lazy, "sample"),
            "wilcoxon": lambda _: sc.tl.rank_genes_groups(adata, "sample", method="wilcoxon"),
        }
        side_by_side(programs, rounds=1)
        seconds, _ = side_by_side(programs, rounds=2)
    return {
        "Data": name,
        "Cells x genes": f"{adata.n_obs:,} x {adata.n_vars:,}",
        "Groups": str(adata.obs["sample"].nunique()),
        "Ours": f"{seconds['ours']:.2f} s",
        "From zarr": f"{seconds['zarr']:.2f} s",
        "Wilcoxon": f"{seconds['wilcoxon']:.2f} s",
        "Ratio": f"{seconds['ours'] / seconds['wilcoxon']:.1f}",
        "Leading genes": ", ".join(cf.get.wasserstein_scan(adata).index[:4]),
    }


def rows(files: list[Path]) -> Iterator[dict[str, str]]:
    adata = anndata.read_h5ad(Path(__file__).parents[1] / "data/kang2018_pbmc.h5ad")
    adata.obs["sample"] = adata.obs["cell_type"].str.cat(adata.obs["condition"]).astype("category")
    yield compare("kang2018_pbmc", adata)
    drawn = np.random.default_rng(0).integers(adata.n_obs, size=200_000)
    obs = adata.obs.iloc[drawn].set_index(np.arange(len(drawn)).astype(str))
    yield compare("kang2018_pbmc, enlarged", anndata.AnnData(adata.X[drawn], obs, adata.var))
    for file in (file for file in files if file.suffix == ".h5ad"):
        adata = anndata.read_h5ad(file)
        if "sample" in adata.obs and adata.n_vars >= 1000:
            yield compare(file.stem, adata)
