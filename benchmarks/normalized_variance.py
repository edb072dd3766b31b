"""Curves, maps and regression on real cells, beside NumPy that takes each distance once.

The baseline works in float32 on all cores, in blocks that fit a core's cache, and reuses a block's
distances for every bandwidth. Both sides get the 10 most variable genes and the same 25 bandwidths.

On a UMAP, float32 does not resolve the narrowest bandwidths, so the baseline's feature sizes are
mostly rounding there. Ours are those of float64, and the row gives no difference.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from anndata import read_h5ad
from joblib import cpu_count
from scipy.sparse import csr_array
from threadpoolctl import threadpool_limits

import cellfacet as cf

from .timing import side_by_side

BLOCK_QUERIES = 64


def all_pairs(
    points: np.ndarray, values: np.ndarray, bandwidths: np.ndarray, leave_out: bool = False
) -> np.ndarray:
    """The kernel regression at every cell: cells x bandwidths x variables."""
    points = (points - points.mean(axis=0)).astype(np.float32)
    norms = (points**2).sum(axis=1)
    factors = np.column_stack([-2 * points, np.ones_like(norms)])
    terms = np.vstack([points.T, norms])
    columns = np.column_stack([values, np.ones(len(values))]).astype(np.float32)
    sums = np.empty((len(points), len(bandwidths), columns.shape[1]), np.float32)

    def block(first: int) -> None:
        rows = slice(first, first + BLOCK_QUERIES)
        squared = factors[rows] @ terms
        if leave_out:
            np.fill_diagonal(squared[:, rows], np.inf)
        squared -= squared.min(axis=1, keepdims=True)
        weights = np.empty_like(squared)
        for b, bandwidth in enumerate(bandwidths):
            np.multiply(squared, np.float32(-1 / bandwidth**2), out=weights)
            np.maximum(weights, -60, out=weights)  # subnormal weights would be many times slower
            sums[rows, b] = np.exp(weights, out=weights) @ columns

    with threadpool_limits(1), ThreadPoolExecutor(cpu_count()) as pool:
        list(pool.map(block, range(0, len(points), BLOCK_QUERIES)))
    return sums[..., :-1] / sums[..., -1:]


def tasks(points: np.ndarray, values: np.ndarray) -> dict[str, tuple[Callable, Callable]]:
    """Ours and the baseline for each task. `values` are standardised."""
    curves = cf.normalized_variance(points, values, scale=None)
    widths = curves.bandwidths
    best = np.median(curves.best_bandwidth)

    def plain_errors(leave_out: bool = False) -> np.ndarray:
        return (values[:, None] - all_pairs(points, values, widths, leave_out)) ** 2

    def our_maps() -> np.ndarray:
        found = cf.normalized_variance(points, values, widths, None, sample_variance=True)
        return found.feature_size_map("variance", start=widths[-2])

    def plain_maps() -> np.ndarray:
        errors = plain_errors()[:, 1:-1]
        varies = errors > errors.max(axis=0) / 100
        varies[:, -1] = True
        return widths[1:-1][varies.argmax(axis=1)]

    def plain_tuned() -> np.ndarray:
        chosen = widths[[plain_errors(leave_out=True).mean(axis=(0, 2)).argmin()]]
        return all_pairs(points, values, chosen)[:, 0]

    return {
        "Curves": (
            lambda: cf.normalized_variance(points, values, widths, None).variance,
            lambda: plain_errors().mean(axis=0),
        ),
        "Feature size maps": (our_maps, plain_maps),
        "Regression, bandwidth by leave-one-out": (
            lambda: cf.KernelRegression().fit(points, values).predict(points),
            plain_tuned,
        ),
        "Regression, one given bandwidth": (
            lambda: cf.KernelRegression(best).fit(points, values).predict(points),
            lambda: all_pairs(points, values, np.array([best]))[:, 0],
        ),
    }


def compare(ours: Callable, plain: Callable) -> dict[str, str]:
    ours()
    seconds, found = side_by_side({"ours": lambda _: ours(), "plain": lambda _: plain()}, rounds=5)
    return {
        "Ours": f"{seconds['ours']:.3f} s",
        "NumPy": f"{seconds['plain']:.2f} s",
        "Speed-up": f"{seconds['plain'] / seconds['ours']:.1f}",
        "Mean difference": f"{abs(found['ours'][0] - found['plain'][0]).mean():.0e}",
    }


def rows(files: list[Path]) -> Iterator[dict[str, str]]:
    """On the first file that has genes and a UMAP."""
    studies = (read_h5ad(file) for file in files if file.suffix == ".h5ad")
    adata = next(each for each in studies if each.n_vars and "X_umap" in each.obsm)
    genes = csr_array(adata.X).toarray()
    values = genes[:, np.argsort(-genes.var(axis=0))[:10]].astype(float)
    values = (values - values.mean(axis=0)) / values.std(axis=0)
    for points in adata.obsm["X_umap"], adata.obsm["X_pca"][:, :30]:
        for task, (ours, plain) in tasks(points, values).items():
            row = {"Task": task, "Data": "{:,} x {}".format(*points.shape), **compare(ours, plain)}
            is_rounding = task == "Feature size maps" and points.shape[1] == 2
            yield row | {"Mean difference": ""} if is_rounding else row
