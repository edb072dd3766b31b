"""Check whether each archetype is a biological state or an artefact."""

import numpy as np
import pandas as pd
from anndata import AnnData

from cellfacet._adata import inputs, store, variables
from cellfacet._adata.design import Samples, depth_column
from cellfacet._adata.linear_genes import LinearGenes
from cellfacet._adata.names import Keys, as_list
from cellfacet._adata.records.archetype_diagnostics import Diagnostics, DiagnosticsParams
from cellfacet._adata.records.archetypes import Fit
from cellfacet._core.archetypes import Corners
from cellfacet._core.parallel.workers import threads
from cellfacet._docs import shared_parameters

# The obs columns in which scanpy and Seurat keep this.
_MITO_PERCENT_COLUMNS = "pct_counts_mt", "percent.mt"


@shared_parameters
def archetype_diagnostics(
    adata: AnnData,
    keys: Keys | None = None,
    *,
    sample_key: Keys | None = None,
    depth_key: str | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    gene_symbols: str | None = None,
    mask: inputs.Mask = None,
    uns_key: str = "archetypes",
    n_jobs: int | None = -1,
) -> None:
    """Find the archetypes that come from depth, damaged cells, one sample or a few outliers.

    Parameters
    ----------
    keys
        Further `obs` columns that should not differ between archetypes, such as a doublet score or
        a batch.
    sample_key
        The `obs` column or columns of samples or donors, to see whether one fills an archetype.
    depth_key
        The `obs` column of each cell's total counts. By default `"total_counts"`, `"n_counts"`,
        `"nCount_RNA"`, `"n_umi"` or `"nUMI"`, or else the sum of the counts.
    layer
        Counts or log-normalised genes. By default `layers["counts"]`, `X` or `raw.X`: the first
        without negative values.
    mask
        The cells to use, of those that were fitted: a boolean array or such an `obs` column.

    Returns
    -------
    `uns[uns_key]["follow_ups"]["archetype_diagnostics"]`
        Read it with `get.archetype_diagnostics`.

    Examples
    --------
    >>> import cellfacet as cf
    >>> adata = cf.datasets.simulate_archetypes(500, 3, 2, n_genes=60)
    >>> cf.tl.archetypes(adata, 3)
    >>> cf.tl.archetype_diagnostics(adata)
    >>> cf.get.archetype_diagnostics(adata)["concerns"].tolist()
    ['', '', '']
    """
    names = [] if keys is None else list(dict.fromkeys(as_list("keys", keys)))
    sample_keys = None if sample_key is None else as_list("sample_key", sample_key)
    with threads(n_jobs) as workers:
        fit = Fit.read(adata, uns_key, mask, workers=workers)
        cells = fit.cells
        residuals = cells.take(fit.result.per_cell("residual").to_numpy(float, na_value=np.nan))
        corners = Corners.of(fit.weights, residuals)
        is_read = np.zeros(len(residuals), bool)
        is_read[corners.rows] = True
        some = inputs.Cells(adata, cells.expand(is_read, False))
        genes = LinearGenes.read(some, layer, use_raw, gene_symbols, workers)

    found = {("n_cells", ""): corners.support()}
    unchecked = []
    if genes.fault:
        unchecked.append(f"distinctness ({genes.fault})")
    elif len(genes.names) < len(fit.names):
        unchecked.append("distinctness (there are fewer genes than archetypes)")
    else:
        found["distinctness", ""] = corners.distinctness(genes.values)
    if (depths := _depths(cells, depth_key, genes, some)) is None:
        unchecked.append("depth (give depth_key, or counts as layer)")
    else:
        found["depth", ""] = corners.depth(depths)
    if (shares := _mitochondrial_shares(cells, genes, some)) is None:
        unchecked.append("mitochondrial share (no obs['pct_counts_mt'], and no usable MT- genes)")
    else:
        found["mito_share", ""] = corners.mitochondria(shares)
    if sample_keys is None:
        unchecked.append("samples (give sample_key)")
    else:
        samples = Samples.read(cells, sample_keys)
        codes = cells.take(samples.cells.expand(samples.codes, -1))
        labels = pd.Categorical.from_codes(codes, samples.names)
        found["sample", ""] = corners.labels(" and ".join(sample_keys), labels)
    for name in names:
        values = variables.obs_values(cells, "keys", name)
        if variables.is_categorical(values):
            found["label", name] = corners.labels(name, values.array)
        else:
            found["number", name] = corners.numbers(name, values.to_numpy())

    findings = pd.DataFrame(
        {"check": check, "key": key, "archetype": position, **finding._asdict()}
        for (check, key), per_archetype in found.items()
        for position, finding in enumerate(per_archetype)
    )
    params = DiagnosticsParams(
        keys=names or None,
        sample_key=sample_keys,
        depth_key=depth_key,
        layer=layer,
        use_raw=use_raw,
        gene_symbols=gene_symbols,
        mask=store.run_params(mask)["mask"],
    )
    record = Diagnostics(
        params=params,
        findings=findings,
        unchecked=f"Not checked: {'; '.join(unchecked)}." if unchecked else "",
        n_cells=len(residuals),
    )
    fit.result.attach(record)


def _depths(
    cells: inputs.Cells, depth_key: str | None, genes: LinearGenes, read: inputs.Cells
) -> np.ndarray | None:
    """Each cell's total counts. If they come from the genes, cells that were not `read` are NaN."""
    column = depth_column(cells) if depth_key is None else depth_key
    if column is not None:
        return _numbers(cells, "depth_key", column)
    if not genes.are_counts:
        return None
    return cells.take(read.expand(genes.values.sum(axis=1)))


def _mitochondrial_shares(
    cells: inputs.Cells, genes: LinearGenes, read: inputs.Cells
) -> np.ndarray | None:
    """Each cell's share of mitochondrial counts, likewise."""
    for name in _MITO_PERCENT_COLUMNS:
        if name in cells.adata.obs:
            return _numbers(cells, "The mitochondrial share", name) / 100
    is_mitochondrial = np.array([str(name).upper().startswith("MT-") for name in genes.names])
    if genes.fault or not is_mitochondrial.any():
        return None
    totals = genes.values.sum(axis=1)
    shares = genes.values @ is_mitochondrial.astype(float) / np.where(totals > 0, totals, np.nan)
    return cells.take(read.expand(shares))


def _numbers(cells: inputs.Cells, argument: str, name: str) -> np.ndarray:
    column = inputs.column(cells.adata, argument, name)
    if column.dtype.kind not in "iuf":
        raise ValueError(f"{argument}: obs[{name!r}] must hold numbers, not {column.dtype}.")
    return cells.take(column.to_numpy(float, na_value=np.nan))
