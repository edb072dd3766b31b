"""Data as users hold it gives the result of clean data."""

import sys
from concurrent.futures import ThreadPoolExecutor as Pool
from itertools import zip_longest
from unittest.mock import patch

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from tools import TOOLS, assert_same_numbers, each_tool

import cellfacet as cf
from cellfacet._core.parallel.workers import row_blocks


def with_x(convert):
    return lambda adata: setattr(adata, "X", convert(adata.X))


def with_obsm(convert):
    return lambda a: a.obsm.update({name: convert(a, value) for name, value in a.obsm.items()})


def with_column(name, convert):
    return lambda a: setattr(a, "obs", a.obs.assign(**{name: convert(a.obs[name])}))


def with_donors(convert):
    return with_column("donor", convert)


def unsorted_halves(x):
    """A CSR matrix that stores each entry as two halves, out of order."""
    both = sparse.csr_matrix(np.hstack([x, x]) / 2)
    return sparse.csr_matrix((both.data, both.indices % x.shape[1], both.indptr), x.shape)


def at_least_three_blocks(n_rows, most):
    return row_blocks(n_rows, min(most, n_rows // 3))


THREADED_IN_BLOCKS = "wasserstein_pca", "wasserstein_methods", "wasserstein_scan"
X_FORMS = {
    "csr matrix": with_x(sparse.csr_matrix),
    "csr array of float32": with_x(lambda x: sparse.csr_array(x, dtype=np.float32)),
    "csc matrix of integers": with_x(lambda x: sparse.csc_matrix(x, dtype=np.int32)),
    "csc array": with_x(sparse.csc_array),
    "repeated entries": with_x(unsorted_halves),
    "small integers": with_x(lambda x: x.astype(np.uint8)),
    "objects": with_x(lambda x: x.astype(object)),
    "masked": with_x(np.ma.masked_invalid),
}
EMBEDDING_FORMS = {
    "float32": with_obsm(lambda _, value: value.astype(np.float32)),
    "big-endian": with_obsm(lambda _, value: value.astype(">f8")),
    "long doubles": with_obsm(lambda _, value: value.astype(np.longdouble)),
    "repeated columns": with_obsm(lambda a, v: pd.DataFrame(v, a.obs_names, ["x"] * v.shape[1])),
    "fortran": with_obsm(lambda _, value: np.asfortranarray(value)),
    "frames": with_obsm(lambda a, value: pd.DataFrame(value, a.obs_names)),
    "bare name": lambda adata: adata.obsm.update(pca=adata.obsm.pop("X_pca")),
}
DONOR_FORMS = {
    "text groups": with_donors(lambda donor: donor.astype(str)),
    "integer groups": with_donors(lambda donor: donor.cat.codes),
    "nullable groups": with_donors(lambda donor: donor.cat.codes.astype("Int64")),
    "unused groups": with_donors(lambda donor: donor.cat.add_categories("absent")),
    "awkward groups": with_donors(lambda donor: donor.cat.rename_categories("供体 $/{}$".format)),
}
OBS_FORMS = {
    "bytes": with_column("condition", lambda labels: labels.astype(object).map(str.encode)),
    "nullable text": with_column("condition", lambda labels: labels.astype("string")),
    "nullable numbers": with_column("depth", lambda depth: depth.astype("Int64")),
    "repeated names": lambda adata: setattr(adata, "obs_names", ["cell"] * adata.n_obs),
}
# These change different parts of the object, so a run takes one of each.
PARTS = X_FORMS.items(), EMBEDDING_FORMS.items(), DONOR_FORMS.items(), OBS_FORMS.items()
FORMS = [dict(filter(None, together)) for together in zip_longest(*PARTS)]


@pytest.fixture
def adata(adata):
    """With coordinates that float32 holds exactly."""
    adata.obsm.update({k: v.astype(np.float32).astype(float) for k, v in adata.obsm.items()})
    return adata


def test_every_public_function_is_under_contract():
    # One stores no result of its own, and the other is no ggplot. Both have their own tests.
    exempt = {"rename_archetypes", "archetypes_3d"}
    assert {tool.name for tool in TOOLS} == set(cf.tl.__all__) - exempt
    for namespace in "get", "pl":
        covered = {name for tool in TOOLS for name in tool.readers(namespace)}
        assert covered == set(getattr(cf, namespace).__all__) - exempt


@each_tool()
@pytest.mark.filterwarnings("ignore:Observation names are not unique")
def test_the_form_of_the_data_does_not_matter(tool, adata):
    expected = tool.run(adata.copy())
    for forms in FORMS:
        converted = adata.copy()
        try:
            for convert in forms.values():
                convert(converted)
            assert_same_numbers(tool.run(converted), expected, 1e-5)
            for plot in tool.readers("pl").values():
                plot(converted)
        except Exception as error:
            error.add_note(f"With {', '.join(forms)}")
            raise


@each_tool("layer")
@pytest.mark.parametrize("options", [{"layer": "counts"}, {"use_raw": True}], ids=str)
def test_genes_may_be_in_a_layer_or_in_raw(tool, adata, options):
    expected = tool.run(adata.copy())
    adata.layers["counts"], adata.raw = adata.X.copy(), adata.copy()
    adata.X = None if "layer" in options else np.zeros(adata.shape)
    assert_same_numbers(tool.run(adata, **options), expected)


@each_tool("gene_symbols")
def test_gene_symbols_may_be_in_a_column(tool, adata):
    expected = tool.run(adata.copy())
    adata.var = pd.DataFrame({"symbol": pd.Categorical(adata.var_names)}, "id" + adata.var_names)
    assert_same_numbers(tool.run(adata, gene_symbols="symbol"), expected)


@each_tool(
    where=lambda tool: (
        tool.name not in ("archetype_dimensions", "archetype_markers", "wasserstein_scan")
        and tool.name != "differential_distributions"
        and tool.name not in ("archetype_crosstalk", "archetype_diagnostics", "archetype_sweep")
    )
)
def test_x_may_be_absent_where_no_gene_is_used(tool, adata):
    def run(cells):
        call = tool.prepare(cells, keys="depth")
        call(cells, **{"keys": "condition"} if "covariates" in tool.name else {})
        return tool.tables(cells)

    assert_same_numbers(run(anndata.AnnData(obs=adata.obs, obsm=dict(adata.obsm))), run(adata))


@each_tool("n_jobs")
def test_threads_do_not_change_the_result(tool, adata):
    assert_same_numbers(tool.run(adata.copy(), n_jobs=3), tool.run(adata, n_jobs=1), 0)


@each_tool("n_jobs", lambda tool: tool.projects or tool.name in THREADED_IN_BLOCKS)
def test_threads_do_not_change_a_result_that_takes_several_blocks(tool, adata, monkeypatch):
    """These tools do 300 cells in one task, unless their blocks are made smaller."""
    for name, module in list(sys.modules.items()):
        if name.startswith("cellfacet.") and vars(module).get("row_blocks") is row_blocks:
            monkeypatch.setattr(module, "row_blocks", at_least_three_blocks)
    monkeypatch.setattr("cellfacet._core.wasserstein.cells._BLOCK_VALUES", 700)
    expected = tool.run(adata.copy(), n_jobs=1)
    call = tool.prepare(adata, n_jobs=3)
    with patch.object(Pool, "submit", autospec=True, side_effect=Pool.submit) as submit:
        call(adata)
    assert submit.call_count >= 3
    assert_same_numbers(tool.tables(adata), expected, 0)


@each_tool()
def test_a_backed_file_gives_the_same(tool, adata, tmp_path):
    expected = tool.run(adata.copy())
    for layout in np.asarray, sparse.csr_matrix, sparse.csc_matrix:
        stored = adata.copy()
        stored.X = layout(adata.X)
        stored.write_h5ad(file := tmp_path / f"{layout.__name__}.h5ad")
        assert_same_numbers(tool.run(anndata.read_h5ad(file, backed="r")), expected)


@each_tool("mask")
def test_a_mask_gives_the_result_of_the_subset(tool, adata):
    adata.obs["keep"] = np.arange(adata.n_obs) % 5 > 0
    adata.obsm["X_pca"][0] = adata.X[0] = np.nan
    expected = tool.run(adata[adata.obs["keep"]].copy())
    for mask in "keep", adata.obs["keep"].to_numpy(), adata.obs["keep"][::-1]:
        assert_same_numbers(tool.run(adata, mask=mask), expected)
    if tool.key in adata.obsm:
        missing = np.isnan(np.asarray(adata.obsm[tool.key])).all(axis=1)
        assert (missing == ~adata.obs["keep"]).all()


@pytest.mark.parametrize(("offset", "scale"), [(1e8, 1), (0, 1e-8)])
def test_a_huge_offset_or_a_tiny_scale_changes_no_finding(adata, offset, scale):
    def findings(cells, unit):
        cf.tl.archetypes(cells, 3)
        cf.tl.archetype_markers(cells)
        cf.tl.archetype_sweep(cells, [2, 3, 4], n_bootstrap=3, n_permutations=19)
        cf.tl.embedding_quality(cells)
        cf.tl.local_quality(cells, "X_pca")
        cf.tl.wasserstein_pca(cells, "G1", "donor", support=(-np.inf, np.inf))
        return {
            "weights": pd.DataFrame(cells.obsm["archetypes"]),
            "effects": cf.get.archetype_profiles(cells, statistic="effect") / unit,
            "specificities": cf.get.archetype_profiles(cells),
            "sweep": cf.get.archetype_sweep(cells)[["variance_explained", "suggested"]],
            "quality": cf.get.embedding_quality(cells)[["score", "cost"]],
            "errors": cells.obs[["local_quality_error"]],
            "scores": pd.DataFrame(cells.obsm["wasserstein_pca"] / unit),
        }

    moved = adata.copy()
    moved.X, moved.obsm["X_pca"] = (offset + scale * v for v in (adata.X, adata.obsm["X_pca"]))
    assert_same_numbers(findings(moved, scale), findings(adata, 1), 1e-3)
