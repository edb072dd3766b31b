"""What `tl.archetypes` stores, and that fit together with the cells that it still describes."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from cellfacet._adata import inputs, provenance, store
from cellfacet._adata.records import Record
from cellfacet._core import checks
from cellfacet._core.norms import residual_norms
from cellfacet._core.parallel.workers import Workers

_BLOCK_ROWS = 10_000
# Weights that differ by less are tied, after saving in float32.
_TIE = 1e-6


@dataclass(frozen=True, kw_only=True)
class ArchetypesParams(Record):
    n_archetypes: int
    use_rep: str
    n_dims: inputs.Dims
    delta: float
    robust: str | None
    coreset: float | None
    coreset_method: str
    n_init: int | None
    max_iter: int
    mask: str | bool
    rng: int | None


@dataclass(frozen=True, kw_only=True)
class Archetypes(Record):
    """The result of `tl.archetypes`, whose fields are the attributes of `ArchetypalAnalysis`.

    A projection copies it, with its own cells' `rss`, `variance_explained` and `n_cells`.
    """

    tool = "archetypes"
    slots: ClassVar = {
        "weights": ("obsm", "{}"),
        "members": ("obsm", "{}_members"),
        "heaviest": ("obs", "{}"),
        "residual": ("obs", "{}_residual"),
        "robust_weight": ("obs", "{}_robust_weight"),
        "coordinates": ("obsm", "{}_coordinates"),
    }

    params: ArchetypesParams
    names: list[str]
    dimensions: list[str]
    coordinates: np.ndarray
    """(archetypes, dimensions)."""
    mean: np.ndarray
    spread: float
    alpha: np.ndarray
    robust_scale: float | None
    rss: float
    variance_explained: float
    losses: np.ndarray
    converged: bool
    n_cells: int
    projected: bool | None = None
    genes: list[str] | None = None
    """Of a projection by genes: those that it used."""
    gene_accuracy: np.ndarray | None = None
    """(archetypes,): their weights' correlation with the fitted ones, in held-out cells."""


@dataclass(frozen=True)
class Fit:
    """A stored fit and its cells. `embedding` and `weights` have a row per used cell."""

    result: store.Result[Archetypes]
    record: Archetypes
    cells: inputs.Cells
    embedding: inputs.Embedding
    weights: np.ndarray
    n_fitted: int

    @classmethod
    def read(
        cls,
        adata: AnnData,
        uns_key: str,
        mask: inputs.Mask = None,
        max_cells: int | None = None,
        workers: Workers | None = None,
    ) -> Self:
        """The fitted cells in `mask`, or a random `max_cells` of them. Refuses any that moved."""
        result = store.Result(adata, Archetypes, uns_key)
        record = result.read()
        residuals = result.per_cell("residual").to_numpy(float, na_value=np.nan)
        cells = provenance.covered_cells(result, ~np.isnan(residuals), mask)
        n_fitted = int(cells.used.sum())
        if max_cells is not None:
            cells = cells.sample(checks.count("max_cells", max_cells), np.random.default_rng(0))

        params = record.params
        embedding = inputs.embedding(cells, "use_rep", params.use_rep, params.n_dims, lazy=True)
        weights = np.asarray(cells.take(np.asarray(result.per_cell("weights"))), float)
        stored = cells.take(residuals)
        now = np.zeros(0)
        if weights.shape[1] == len(record.names):
            task = partial(residual_norms, vertices=record.coordinates)
            blocks = (workers or Workers()).over(task, _BLOCK_ROWS, embedding.values, weights)
            now = np.concatenate(list(blocks))
        scale = abs(record.coordinates).max() + stored
        provenance.require_unchanged(result, inputs.describe(embedding.name), now, stored, scale)
        return cls(result, record, cells, embedding, weights, n_fitted)

    @property
    def names(self) -> list[str]:
        return self.record.names

    def among(self, fewer: inputs.Cells, values: np.ndarray) -> np.ndarray:
        """The rows for `fewer` cells, of a row per used cell."""
        return inputs.Cells(fewer.adata, self.cells.take(fewer.used)).take(values)


def labels(count: int) -> list[str]:
    return [f"A{k + 1}" for k in range(count)]


def per_cell(
    cells: inputs.Cells,
    names: list[str],
    weights: np.ndarray,
    residuals: np.ndarray,
    robust_weights: np.ndarray,
) -> dict[str, Any]:
    """The per-cell slots that a fit and a projection both fill, from a row per used cell."""
    heaviest = cells.expand(weights.argmax(axis=1), -1)
    return {
        "weights": weights if cells.used.all() else cells.expand(weights),
        "heaviest": pd.Categorical.from_codes(heaviest, names),
        "residual": cells.expand(residuals),
        "robust_weight": cells.expand(robust_weights),
    }


def require_own_labels(result: store.Result[Archetypes], names: list[str] | None = None) -> None:
    """Refuse to replace a fit's column of labels if the user has changed it, unless to `names`."""
    adata = result.adata
    if not result.exists() or result.is_fragment():
        return
    if result.key not in adata.obs or result.key not in adata.obsm:
        return
    weights = np.asarray(result.per_cell("weights"), float)
    heaviest = result.per_cell("heaviest")
    stored = result.read().names
    if weights.shape[1] != len(stored):
        return
    largest = weights.max(axis=1)
    for known in stored, names or stored:
        codes = pd.Index(known).get_indexer(heaviest)
        is_heaviest = weights[np.arange(len(codes)), codes] >= largest - _TIE
        if np.where(heaviest.isna(), np.isnan(largest), is_heaviest & (codes >= 0)).all():
            return
    raise ValueError(
        f"obs[{result.key!r}] was edited since the fit, and the edits would be lost. Move it to "
        "another column, or choose another key_added. To name archetypes, use "
        "cf.tl.rename_archetypes."
    )


def checksum(values: Any) -> float:
    """A number that changes with an embedding's cells or coordinates, but not with their order."""
    return float(abs(provenance.signatures(values, 0, Workers())).sum())
