"""Further comparisons of groups: their clusters, the four methods, and all genes in turn."""

import numpy as np
from anndata import AnnData

from cellfacet._adata import inputs, store, variables
from cellfacet._adata.names import Keys, as_list, not_found
from cellfacet._adata.records import wasserstein as records
from cellfacet._core import checks
from cellfacet._core.parallel.workers import threads
from cellfacet._core.wasserstein import (
    Distributions,
    Groups,
    Marginals,
    Settings,
    compare_methods,
    count_not_finite,
    k_means,
    scan_genes,
)
from cellfacet._docs import shared_parameters

from ._wasserstein_groups import Grouping
from ._wasserstein_pca import stored_modes


@shared_parameters
def wasserstein_clusters(
    adata: AnnData, n_clusters: int, *, uns_key: str = "wasserstein_pca", rng: checks.Seed = 0
) -> None:
    """k-means of the groups in Wasserstein space, on their full distributions and fit weights.

    Parameters
    ----------
    n_clusters
        How many. They are named `"C1"`, `"C2"`, ... in ascending order of their mean.
    rng
        Seeds the starts.

    Returns
    -------
    `uns[uns_key]["follow_ups"]["wasserstein_clusters"]`
        Each group's cluster, which `get.wasserstein_pca` gives as `obs["wasserstein_cluster"]`, and
        each cluster's barycenter, for `get.wasserstein_clusters`.

    Examples
    --------
    >>> import scanpy as sc, cellfacet as cf
    >>> adata = sc.datasets.pbmc68k_reduced().raw.to_adata()
    >>> cf.tl.wasserstein_pca(adata, "NKG7", "bulk_labels")
    >>> cf.tl.wasserstein_clusters(adata, 2)
    """
    fit = records.FittedGroups.read(adata, uns_key)
    fit.result.check_writable()
    fit.refuse_changed_groups()
    clusters = k_means(fit.points(), fit.record.quantiles, fit.record.weights, n_clusters, rng)
    record = records.WassersteinClusters(
        params=records.ClusterParams(n_clusters=n_clusters, rng=store.seed(rng)),
        names=[f"C{number + 1}" for number in range(n_clusters)],
        labels=clusters.labels,
        barycenters=clusters.barycenters,
        radii=clusters.radii,
    )
    fit.result.attach(record)


@shared_parameters
def wasserstein_methods(
    adata: AnnData,
    *,
    uns_key: str = "wasserstein_pca",
    n_jobs: int | None = -1,
    rng: checks.Seed = 0,
) -> None:
    """Compare Euclidean, log, generalized and geodesic PCA on the groups of a fit.

    All use the fit's weights, support, number of components and choice of `nested`, and none is
    smoothed.

    Parameters
    ----------
    rng
        Seeds the sample on which thousands of groups are fitted.

    Returns
    -------
    `uns[uns_key]["follow_ups"]["wasserstein_methods"]`
        See `get.wasserstein_methods` and `pl.wasserstein_methods`.

    Examples
    --------
    >>> import anndata, cellfacet as cf
    >>> pyramids = anndata.AnnData(cf.datasets.un_age_pyramids().rename(columns=str))
    >>> cf.tl.wasserstein_pca(pyramids, histograms=True)
    >>> cf.tl.wasserstein_methods(pyramids)
    """
    fit = records.FittedGroups.read(adata, uns_key)
    fit.result.check_writable()
    fit.refuse_changed_groups()
    stored = fit.record
    if stored.params.projected:
        raise ValueError(f"uns[{uns_key!r}] is a projection. Compare methods on its reference.")
    table = stored.histograms
    sources = [Distributions.from_histograms(table.masses, table.edges)] if table else []
    groups = Groups(stored.keys, Marginals(stored.quantiles, fit.grid, sources), stored.supports)
    settings = Settings(n_components=stored.params.n_comps, nested=stored.params.nested)

    with threads(n_jobs, "Wasserstein methods") as workers:
        fits = compare_methods(groups, stored.scales, stored.weights, settings, rng, workers)

    by_method = {
        method: records.MethodFit(
            variance_ratio=found.variance_ratio,
            n_invalid=int(np.sum(~found.projection.valid)),
            modes=stored_modes(found),
        )
        for method, found in fits.items()
    }
    params = records.MethodsParams(methods=list(fits), rng=store.seed(rng))
    fit.result.attach(records.WassersteinMethods(params=params, **by_method))


@shared_parameters
def wasserstein_scan(
    adata: AnnData,
    groupby: Keys,
    *,
    keys: Keys | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    gene_symbols: str | None = None,
    mask: inputs.Mask = None,
    key_added: str = "wasserstein_scan",
    n_jobs: int | None = -1,
    rng: checks.Seed = 0,
) -> None:
    """Fit one geodesic component to each gene, and rank genes by their variance beyond noise.

    Noise is the variance between groups after the cells are shuffled among them. Each fit is the
    one that `tl.wasserstein_pca` makes with `n_comps=1`.

    Parameters
    ----------
    groupby
        The `obs` column or columns that define the groups. Cells without a label are left out and
        counted.
    keys
        Genes; by default all. Their variances are in their own units, so use normalised values.
    rng
        Seeds the shuffles.

    Returns
    -------
    `uns[key_added]`
        A table of the genes and the groups' scores on each. See `get.wasserstein_scan`.

    Examples
    --------
    >>> import scanpy as sc, cellfacet as cf
    >>> adata = sc.datasets.pbmc68k_reduced().raw.to_adata()
    >>> cf.tl.wasserstein_scan(adata, "bulk_labels", keys=["NKG7", "CD3D", "HES4"])
    """
    selected = inputs.Cells.select(adata, mask)
    result = store.Result(adata, records.WassersteinScan, key_added)
    result.check_writable()
    params = records.ScanParams(
        group_columns=as_list("groupby", groupby),
        layer=layer,
        use_raw=use_raw,
        gene_symbols=gene_symbols,
        **store.run_params(mask, rng),
    )
    grouping = Grouping.read(selected, params.groupby)
    grouping.refuse_few(1, params.groupby)
    grouping.refuse_identifiers(params.groupby)
    cells = grouping.cells
    genes = variables.Genes.select(adata, layer, use_raw, gene_symbols)
    if genes.matrix is None or genes.names.empty:
        raise ValueError("adata has no X to scan. Give a layer.")
    wanted = genes.names if keys is None else as_list("keys", keys)
    for key in wanted:
        if key not in genes.names:
            remedy = variables.remedy(adata, genes, key)
            raise not_found("keys", key, "the genes", genes.names, remedy)
    (chosen,) = genes.names.isin(wanted).nonzero()

    with threads(n_jobs, "Wasserstein scan") as workers:
        try:
            table, scores = scan_genes(
                genes.matrix, chosen, cells.used, grouping.labels.codes, rng, workers
            )
        except FloatingPointError:  # only now is it worth a pass to find the gene
            worst = chosen[count_not_finite(genes.matrix, cells.used, workers)[chosen].argmax()]
            is_bad = ~np.isfinite(genes.columns(cells, [worst], workers)[:, 0])
            cells.refuse(is_bad, f"{genes.names[worst]!r} has NaN or inf")
            raise

    record = records.WassersteinScan(
        params=params,
        groups=grouping.names,
        n_cells=grouping.sizes,
        n_unlabelled=grouping.n_unlabelled,
        genes=genes.names[chosen].tolist(),
        table=table,
        scores=scores,
    )
    result.write(record)
