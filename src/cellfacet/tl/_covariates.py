"""Test columns of `obs` against archetypes' weights and against Wasserstein components."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pandas as pd
from anndata import AnnData

from cellfacet._adata import depth, inputs, store, variables
from cellfacet._adata.design import Samples, adjusted_columns, cell_values, depth_column
from cellfacet._adata.names import Keys, as_known, as_list
from cellfacet._adata.observations import Observations, observe
from cellfacet._adata.records.archetypes import Archetypes, Fit
from cellfacet._adata.records.covariates import (
    ArchetypeCovariates,
    CovariatesParams,
    WassersteinCovariates,
)
from cellfacet._adata.records.wasserstein import FittedGroups
from cellfacet._core import checks, stats
from cellfacet._core.parallel.workers import threads
from cellfacet._docs import shared_parameters

from ._covariate_tables import Tables, Thinned, joined, results, run_tests
from ._thinned_fits import thinned_groups, thinned_weights

_NO_SAMPLES = "No p-value: give sample_key, or independent_cells=True if each cell is a replicate."


@shared_parameters
def archetype_covariates(
    adata: AnnData,
    keys: Keys,
    *,
    sample_key: Keys | None = None,
    pair_key: str | None = None,
    adjust: Keys | None = None,
    reference: Keys | None = None,
    adjust_depth: bool = True,
    independent_cells: bool = False,
    n_permutations: int | None = None,
    mask: inputs.Mask = None,
    uns_key: str = "archetypes",
    n_jobs: int | None = -1,
    rng: checks.Seed = 0,
) -> None:
    """Find how each archetype's weight changes with columns of `obs`, and test it between samples.

    See {doc}`/study-design`.

    Parameters
    ----------
    keys
        Columns of labels or numbers, or `"n_cells"` for the samples' sizes. One that varies inside
        samples, like a cell type or a pseudotime, is tested by how well samples agree on its
        effect. Cells where a key is missing are left out of it and counted.
    sample_key
        The column or columns that name each cell's sample. Without it there are only effects.
    reference
        The label that a key's others are compared with, or one for each of several keys. By default
        the first of two labels; with more, each is compared with the rest.
    independent_cells
        In place of `sample_key`: declares that each row is a replicate, as wells or bulk samples
        are. Cells of one donor are not.

    Returns
    -------
    `uns[uns_key]["follow_ups"]["archetype_covariates"]`
        Read it with `get.archetype_covariates`.

    Examples
    --------
    >>> import cellfacet as cf
    >>> adata = cf.datasets.simulate_archetypes(300, 3, 2)
    >>> adata.obs["score"] = adata.obsm["true_weights"][:, 0]
    >>> adata.obs["mouse"] = list("abcde") * 60
    >>> cf.tl.archetypes(adata, 3)
    >>> cf.tl.archetype_covariates(adata, "score", sample_key="mouse")
    >>> int((cf.get.archetype_covariates(adata)["ci_low"] > 0).sum())
    1
    """
    seed = _seed(n_permutations, rng)
    if sample_key is None and pair_key is not None:
        raise ValueError("pair_key pairs samples, so it needs a sample_key.")
    if sample_key is not None and independent_cells:
        raise ValueError("Give either sample_key or independent_cells=True, not both.")
    params = CovariatesParams(
        keys=as_list("keys", keys),
        sample_key=None if sample_key is None else as_list("sample_key", sample_key),
        pair_key=pair_key,
        adjust=adjusted_columns(adjust) or None,
        reference=_as_labels(reference),
        adjust_depth=adjust_depth and sample_key is not None,
        independent_cells=independent_cells,
        n_permutations=n_permutations,
        **store.run_params(mask, rng),
    )
    with threads(n_jobs, "Archetype covariates") as workers:
        fit = Fit.read(adata, uns_key, mask, workers=workers)
        thinned = cache(partial(_thinned_means, fit, seed))
        if sample_key is not None:
            samples = Samples.read(fit.cells, sample_key, pair_key, adjust)
            test = partial(_between_samples, fit, samples, thinned, params, seed)
        elif independent_cells:
            samples = Samples.single(fit.cells, adjust)
            test = partial(_between_samples, fit, samples, thinned, params, seed)
        else:
            test = partial(_effects_only, fit, adjusted_columns(adjust))
        references = _references(fit.cells, params)
        by_key = workers.map(lambda name: test(name, references[name]), params.keys)
        parts = [part for each in by_key for part in each]
    record = ArchetypeCovariates(params=params, **joined(parts))
    store.Result(adata, Archetypes, uns_key).attach(record)


@shared_parameters
def wasserstein_covariates(
    adata: AnnData,
    keys: Keys,
    *,
    pair_key: str | None = None,
    adjust: Keys | None = None,
    reference: Keys | None = None,
    adjust_depth: bool = True,
    n_permutations: int | None = None,
    uns_key: str = "wasserstein_pca",
    rng: checks.Seed = 0,
) -> None:
    """Test what is known about the groups against each component, and against the full distances.

    The fit's groups are the samples. See {doc}`/study-design`.

    Parameters
    ----------
    keys
        `obs` columns with one label per group, numbers, which count by their mean in the group, or
        `"n_cells"`. Groups without a value are left out and counted.
    reference
        The label that a key's others are compared with, or one for each of several keys. By default
        the first of two labels; with more, each is compared with the rest.

    Returns
    -------
    `uns[uns_key]["follow_ups"]["wasserstein_covariates"]`
        Read it with `get.wasserstein_covariates`.

    Examples
    --------
    >>> import scanpy as sc, cellfacet as cf
    >>> adata = sc.datasets.pbmc68k_reduced().raw.to_adata()
    >>> adata.obs["CD4"] = adata.obs["bulk_labels"].str.startswith("CD4")
    >>> cf.tl.wasserstein_pca(adata, "CD3D", "bulk_labels")
    >>> cf.tl.wasserstein_covariates(adata, "CD4")
    """
    fit = FittedGroups.read(adata, uns_key)
    fit.result.check_writable()
    fit.refuse_changed_groups(allow_removed=True)
    seed = _seed(n_permutations, rng)
    params = CovariatesParams(
        keys=as_list("keys", keys),
        pair_key=pair_key,
        adjust=adjusted_columns(adjust) or None,
        reference=_as_labels(reference),
        adjust_depth=adjust_depth,
        n_permutations=n_permutations,
        rng=store.seed(rng),
    )
    thinned = cache(partial(_thinned_scores, fit, seed))
    of_embedding = fit.record.params.use_rep is not None
    parts: list[Tables] = []
    with threads(1):  # on matrices this small, the threads of BLAS cost more than they save
        scores, points = _without_size_bias(fit)
        for found in _observations(fit, params, scores):
            table, samples = run_tests(found, thinned, n_permutations, seed, points, of_embedding)
            table["n_missing"] = len(fit.names) - found.study.design.averaging.nnz
            parts.append((table, samples))
    fit.result.attach(WassersteinCovariates(params=params, **joined(parts)))


def group_observations(
    fit: FittedGroups, params: CovariatesParams, values: np.ndarray
) -> list[Observations]:
    """`_observations` for values that cannot be thinned, so that depth is regressed out."""
    return [
        replace(found, study=depth.regressed(found.samples, found.study))
        if found.adjust_depth
        else found
        for found in _observations(fit, params, values)
    ]


def _observations(
    fit: FittedGroups, params: CovariatesParams, values: np.ndarray
) -> list[Observations]:
    """Each key's study of the groups that still have cells. `values` has a row for each."""
    cells = inputs.Cells(fit.result.adata, fit.codes >= 0)
    codes, present = pd.factorize(cells.take(fit.codes), sort=True)
    source = fit.record.params
    columns = source.groupby or ["rows"]
    samples = Samples(
        cells, codes, fit.names[present], columns, params.pair_key, params.adjust or []
    )
    noise = np.ones(len(present)) if source.histograms else 1 / samples.sizes
    adjust_depth = (
        params.adjust_depth
        and not source.histograms
        and depth_column(cells) not in (source.keys or [])
    )
    found = []
    for name, reference in _references(cells, params).items():
        key = samples.column("keys", name)
        study = samples.study_of(key, reference)
        found.append(Observations(samples, study, key, values, noise, adjust_depth))
    return found


def _without_size_bias(fit: FittedGroups) -> tuple[np.ndarray, np.ndarray]:
    """The scores of the groups that still have cells, and points whose distances are their W2."""
    record = fit.record
    present = fit.sizes > 0
    scores = record.scores[present]
    quantiles = record.quantiles[present]
    edges = record.slice_borders / record.slice_borders[-1]
    factors = (record.scales[:, None] * np.sqrt(np.diff(edges))).ravel()
    points = quantiles.reshape(len(quantiles), -1) * factors
    if not record.params.histograms:
        bias = stats.quantile_bias(quantiles, record.n_cells[present], edges)
        bias = bias.reshape(points.shape) * factors
        if record.method != "euclidean" and bias.any():
            components = record.components * factors
            scores = stats.unbiased_scores(
                scores, components, points, bias, record.weights[present]
            )
        points -= bias
    return scores, stats.fewest_dimensions(points)


def _thinned_scores(
    fit: FittedGroups, seed: int, samples: Samples
) -> tuple[np.ndarray, np.ndarray] | None:
    even = thinned_groups(fit, samples, seed)
    return None if even is None else _without_size_bias(even)


def _thinned_means(fit: Fit, seed: int, samples: Samples) -> tuple[np.ndarray, None] | None:
    weights = thinned_weights(fit, samples, seed)
    return None if weights is None else (samples.means(weights), None)


def _between_samples(
    fit: Fit,
    samples: Samples,
    thinned: Thinned,
    params: CovariatesParams,
    seed: int,
    name: str,
    reference: str | None,
) -> list[Tables]:
    weights = fit.among(samples.cells, fit.weights)
    parts = []
    for found in observe(samples, name, weights, reference, params.adjust_depth):
        table, compared = run_tests(found, thinned, params.n_permutations, seed)
        n_used = found.samples.sizes[found.study.design.averaging.indices].sum()
        parts.append((table.assign(n_missing=len(fit.weights) - n_used), compared))
    return parts


def _effects_only(fit: Fit, adjust: list[str], name: str, reference: str | None) -> list[Tables]:
    values = cell_values(fit.cells, "keys", name)
    others = pd.DataFrame(
        {each: cell_values(fit.cells, "adjust", each) for each in adjust}, values.index
    )
    known = (values.notna() & others.notna().all(axis=1)).to_numpy()
    if values[known].nunique() < 2:
        raise ValueError(f"keys: {name!r} does not vary, so it can have no effect.")
    study = stats.Study(values[known], adjust=others[known], reference=reference)
    effect = stats.effects_over_cells(study, fit.weights if known.all() else fit.weights[known])
    table = results(study, effect=effect).assign(
        design="cells",
        unit="cells",
        n_units=known.sum(),
        pair_key="",
        adjusted_for=", ".join(adjust),
        n_missing=np.sum(~known),
        note=_NO_SAMPLES,
    )
    return [(table, None)]


def _seed(n_permutations: int | None, rng: checks.Seed) -> int:
    if n_permutations is not None:
        checks.count("n_permutations", n_permutations, most=stats.MOST_PERMUTATIONS)
    return int(np.random.default_rng(rng).integers(2**63))


def _as_labels(reference: object) -> list[str] | None:
    if reference is None:
        return None
    return list(map(str, reference)) if isinstance(reference, list | tuple) else [str(reference)]


def _references(cells: inputs.Cells, params: CovariatesParams) -> dict[str, str | None]:
    """Each key's reference: the first of those given that is among its labels."""
    found: dict[str, str | None] = dict.fromkeys(params.keys)
    if params.reference is None:
        return found
    columns = [cell_values(cells, "keys", name) for name in params.keys if name != "n_cells"]
    labels = {
        str(each.name): list(each.cat.categories)
        for each in columns
        if variables.is_categorical(each)
    }
    known = [label for own in labels.values() for label in own]
    for reference in as_known("reference", params.reference, "the keys' labels", known)[::-1]:
        found |= {name: reference for name, own in labels.items() if reference in own}
    return found
