"""Kernel sums in which each query's near cells count exactly, and its far cells through a sample.

This is importance sampling, with Horvitz-Thompson weights. A kernel wide enough to reach the far
cells averages over so many that the sample adds about 0.001 of their variance to the error. Far
cells are drawn in proportion to `rates`, whose mean is 1.
"""

from functools import partial
from itertools import chain, pairwise

import numpy as np
from scipy.sparse import csr_array

from cellfacet._core import checks
from cellfacet._core.parallel.jit import kernel
from cellfacet._core.parallel.workers import Workers, row_blocks

from ..inputs import Scaling, Space
from .lists import ListBackend, Lists
from .neighbours import (
    Pairs,
    RadiusSearch,
    by_query,
    product_factors,
    product_terms,
    squared_distances,
    tile_rows,
)
from .products import shifted_weights
from .tree import TREE_DIMS

# Shells: about how many near cells count exactly, which is also the size of each shell's sample,
# and the most by which one shell is sampled more thinly than the last. A shell's inner radius is a
# quantile of the last number of its distances.
_NEAR_CELLS = 1024
_THINNING = 8
_QUANTILE_SAMPLE = 128
# Cells per block of a pass, the same where each block gets a tree, and queries per task.
_BLOCK_CELLS = 8192
_TREE_BLOCK_CELLS = 50_000
_TASK_QUERIES = 64

# Clusters: their mean size, and the most queries per task.
_CLUSTER_CELLS = 160
_CLUSTER_TASK_QUERIES = 256
# The cells nearest to a cluster that count exactly, and as many in the uniform sample: at least
# this many, or more while that makes fewer pairs than the second number.
_FEWEST_NEAR_CELLS = 540
_EXACT_PAIRS = 2 * 10**7


class SampledClusters(ListBackend):
    """For cells in memory: the queries in each cluster of k-means share one sample of the cells.

    The cell of rank r by distance from the cluster's centre is drawn with probability `(k / r)^2`,
    so the nearest k always are. A uniform sample, stratified by cluster, serves the widest kernels.
    So a query costs the same however many cells there are.
    """

    _zero_bits = 50
    """4 bins per octave. Their error in a weight, 3e-3, is well below that of sampling."""

    def __init__(
        self,
        points: np.ndarray,
        query_weights: np.ndarray,
        rates: np.ndarray,
        workers: Workers,
        rng: np.random.Generator,
    ) -> None:
        super().__init__(query_weights, _CLUSTER_TASK_QUERIES, workers)
        n_cells = len(points)
        self.needed = np.ones(n_cells, bool)
        self._terms = product_terms(points)
        self._clusters, centres = _kmeans(points, -(-n_cells // _CLUSTER_CELLS), workers, rng)
        by_cluster = np.lexsort([rng.random(n_cells), self._clusters])
        self._query_cells = by_cluster[query_weights[by_cluster] > 0]
        edges = np.searchsorted(self._clusters[self._query_cells], range(len(centres) + 1))
        self._blocks = [
            slice(start + block.start, start + block.stop)
            for start, stop in pairwise(edges)
            for block in row_blocks(stop - start, _CLUSTER_TASK_QUERIES)
        ]

        n_near = max(_EXACT_PAIRS / n_cells, _FEWEST_NEAR_CELLS)
        # Systematic sampling: take a cell where the running sum of probabilities passes an integer.
        p_uniform = np.minimum(rates * n_near / n_cells, 1)
        n_taken = np.floor(rng.random() + np.cumsum(p_uniform[by_cluster]))
        # A cell is in a cluster's sample if its rank there, counted from 0, is at most this.
        last_ranks = np.minimum(n_near / np.sqrt(1 - rng.random(n_cells)), n_cells).astype(int) - 1
        last_ranks[by_cluster[np.diff(n_taken, prepend=0) > 0]] = n_cells - 1

        def draw(clusters: slice) -> list[tuple[np.ndarray, np.ndarray]]:
            """Each cluster's sampled cells and their weights. Tied cells share the lowest rank."""
            tile = squared_distances(centres[clusters], self._terms)[0].astype(np.float32)
            samples = []
            for cluster, row in enumerate(tile, clusters.start):
                # Its own cells come first: a rare population may lie far from the centre.
                members = np.flatnonzero(self._clusters == cluster)
                row[members[row[members].argsort()]] = np.arange(-len(members), 0)
                ascending = np.sort(row)
                cells = np.flatnonzero(row <= ascending[last_ranks])
                ranks = np.searchsorted(ascending, row[cells]) + 1
                p_near = np.minimum(n_near / ranks, 1) ** 2
                samples.append((cells, 1 / (1 - (1 - p_near) * (1 - p_uniform[cells]))))
            return samples

        drawn = workers.map(draw, row_blocks(len(centres), tile_rows(n_cells)))
        self._samples = list(chain.from_iterable(drawn))

    def held_out_errors(
        self, values: np.ndarray, bandwidths: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Each query's weighted sum of squared leave-one-out errors, by cell.

        `bandwidths` and `weights` have an entry per variable. With one bandwidth each, a matrix
        product takes a third of the time of binning.
        """
        errors = np.zeros(len(values))

        def task(block: slice) -> None:
            own = self._query_cells[block]
            cells, cell_weights, tile, nearest = self._tile(own)
            weighted = values[cells] * cell_weights[cells, None]
            for bandwidth in np.unique(bandwidths):
                columns = np.flatnonzero(bandwidths == bandwidth)
                kernels = shifted_weights(tile, nearest, bandwidth, self.dtype)
                sums = kernels @ weighted[:, [*columns, -1]]
                residuals = values[own][:, columns] - sums[:, :-1] / sums[:, -1:]
                errors[own] += residuals**2 @ weights[columns]

        self._workers.run(task, self._blocks)
        return errors

    def _lists(self, block: slice) -> tuple[np.ndarray, list[Lists]]:
        cells, weights, tile, nearest = self._tile(self._query_cells[block])
        starts = np.arange(len(tile) + 1) * len(cells)
        return nearest, [Lists(starts, cells, tile.ravel(), weights)]

    def _tile(self, own: np.ndarray) -> tuple[np.ndarray, ...]:
        """For queries of one cluster: its sample, all cells' weights, and `squared_distances`."""
        sampled, sample_weights = self._samples[self._clusters[own[0]]]
        weights = np.zeros(len(self._terms), np.float32)
        weights[sampled] = sample_weights
        weights[own] = 1
        cells = np.flatnonzero(weights > 0).astype(np.uint32)
        terms = self._terms.take(cells, axis=0)
        tile, nearest = squared_distances(self._terms[own, :-2], terms, cells.searchsorted(own))
        return cells, weights, tile, nearest


class SampledShells(ListBackend):
    """A few thousand queries against any number of cells, which may stay on a cluster.

    Around a query's near cells lie shells, each with several times as many cells as the last. They
    are found from the outside in, by one pass each, which searches a denser sample within the radii
    that the last pass gave.
    """

    def __init__(
        self,
        space: Space,
        query_weights: np.ndarray,
        rates: np.ndarray,
        workers: Workers,
        rng: np.random.Generator,
    ) -> None:
        own = np.flatnonzero(query_weights)
        n_shells = max(int(np.ceil(np.log(len(space) / _NEAR_CELLS) / np.log(_THINNING))), 1)
        thinning = (len(space) / _NEAR_CELLS) ** (1 / n_shells)
        checks.memory(
            "The cells' lists", (len(own), 3 * n_shells * _NEAR_CELLS), "Lower max_cells."
        )
        self.needed = query_weights > 0
        queries = space.points(workers, self.needed)
        draws = rng.random(len(space))
        rows = np.arange(len(space), dtype=np.uint32)
        block_cells = _TREE_BLOCK_CELLS if space.n_dims <= TREE_DIMS else _BLOCK_CELLS

        shells = []
        squared_radii = np.full(len(own), np.inf)
        for shell in range(n_shells, -1, -1):  # shell 0 holds the near cells
            probability = np.minimum(rates / thinning**shell, 1) if shell else np.ones(len(space))
            search = partial(_pairs_in_block, space.scaling, RadiusSearch(queries, squared_radii))
            found = workers.over(search, block_cells, space.coordinates, rows, draws < probability)
            starts, cells, squared = by_query(
                list(chain.from_iterable(found)), len(own), len(space)
            )
            lists = Lists(starts, cells, squared, (1 / probability).astype(np.float32))
            if shell:
                squared_radii = _inner_radii(lists, round(_NEAR_CELLS / thinning), squared_radii)
            else:
                squared_radii = np.zeros(len(own))
            n_kept = _drop_inner_cells(lists, own, squared_radii, self.needed)
            shells.append(lists._replace(cells=cells[:n_kept], squared_distances=squared[:n_kept]))

        super().__init__(query_weights[self.needed], _TASK_QUERIES, workers)
        positions = (np.cumsum(self.needed) - 1).astype(np.uint32)

        def among_needed(lists: Lists) -> Lists:
            positions.take(lists.cells, out=lists.cells, mode="clip")
            return lists._replace(weights=lists.weights[self.needed])

        self._shells = list(workers.map(among_needed, shells))
        self._nearest = np.min(list(workers.map(Lists.minima, self._shells)), axis=0)

    def _lists(self, block: slice) -> tuple[np.ndarray, list[Lists]]:
        shells = []
        for all_starts, cells, squared, weights in self._shells:
            starts = all_starts[block.start : block.stop + 1]
            entries = slice(starts[0], starts[-1])
            shells.append(Lists(starts - starts[0], cells[entries], squared[entries], weights))
        return self._nearest[block], shells


def _kmeans(
    points: np.ndarray, n_clusters: int, workers: Workers, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Each point's cluster, and their centres, after two of Lloyd's steps from random points."""

    def assign(terms: np.ndarray, block: np.ndarray) -> np.ndarray:
        return (product_factors(block) @ terms.T).argmin(axis=1)

    centres = points[rng.choice(len(points), n_clusters, replace=False)]
    for _ in range(2):
        nearest = workers.over(partial(assign, product_terms(centres)), 1024, points)
        clusters = np.unique(np.concatenate(list(nearest)), return_inverse=True)[1]
        means = csr_array((1 / np.bincount(clusters)[clusters], (clusters, np.arange(len(points)))))
        centres = means @ points
    return clusters, centres


def _pairs_in_block(
    scaling: Scaling, search: RadiusSearch, block: np.ndarray, rows: np.ndarray, sampled: np.ndarray
) -> list[Pairs]:
    """The pairs of a query and a sampled cell of this block within its radius."""
    return search.pairs(scaling(block[sampled]), rows[sampled]) if sampled.any() else []


def _inner_radii(lists: Lists, n_inner: int, outer: np.ndarray) -> np.ndarray:
    """Squared radii that hold about `n_inner` entries of each list, or `outer` for a shorter one.

    Cells at one distance stay together: outside, if they are enough for a sample.
    """
    long = np.flatnonzero(np.diff(lists.starts) > n_inner)
    sizes = np.diff(lists.starts)[long]
    offsets = sizes[:, None] * np.arange(_QUANTILE_SAMPLE) // _QUANTILE_SAMPLE
    sample = np.sort(lists.squared_distances[lists.starts[long, None] + offsets])
    quantiles = sample[np.arange(len(long)), n_inner * _QUANTILE_SAMPLE // sizes]
    has_many_ties = (sample <= quantiles[:, None]).mean(axis=1) * sizes > _NEAR_CELLS / 2
    inner = outer.copy()
    inner[long] = np.where(has_many_ties, quantiles, np.nextafter(quantiles, np.inf))
    return inner


@kernel
def _drop_inner_cells(
    lists: Lists, own: np.ndarray, squared_radii: np.ndarray, needed: np.ndarray
) -> int:
    """Compact the lists, without each query's `own` cell or those inside its radius (queries,).

    Marks all listed cells in `needed` (cells,), and returns how many entries remain.
    """
    starts, cells, squared, _ = lists
    n_kept = start = 0
    for i in range(len(own)):
        for entry in range(start, starts[i + 1]):
            cells[n_kept] = cells[entry]
            squared[n_kept] = squared[entry]
            needed[cells[entry]] = True
            n_kept += (squared[entry] >= squared_radii[i]) & (cells[entry] != own[i])
        start = starts[i + 1]
        starts[i + 1] = n_kept
    return n_kept
