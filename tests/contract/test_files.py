"""Results survive files, and files from every release open."""

from functools import cache
from io import StringIO
from pathlib import Path

import anndata
import pandas as pd
import plotnine as p9
import pytest
from anndata.tests.helpers import assert_equal
from numpy.random import default_rng
from tools import TOOLS, assert_same_numbers, each_tool, public, read_all, run_all
from zarr.storage import MemoryStore

from cellfacet._adata.store import FORMAT_VERSION

pytestmark = pytest.mark.filterwarnings("ignore:.*zarr")

RELEASED = sorted((Path(__file__).parents[1] / "data").glob("format_*.h5ad"))
read_released = cache(anndata.read_h5ad)


def reopen(adata, place):
    if str(place).endswith(".h5ad"):
        adata.write_h5ad(place)
        return anndata.read_h5ad(place)
    adata.write_zarr(place)
    return anndata.read_zarr(place)


def reopen_each_way(adata, folder):
    """Zarr is read whole and lazily, from a store in memory, which is quicker to write."""
    from_zarr = reopen(adata, store := MemoryStore())
    return reopen(adata, folder / "a.h5ad"), from_zarr, anndata.experimental.read_lazy(store)


def shown_data(adata):
    """Every table of `get`, and the data behind every plot."""
    frames = list(read_all(adata).values())
    for tool in TOOLS:
        for draw in tool.readers("pl").values():
            plot = draw(adata, uns_key=tool.name if tool.projects else tool.key)
            frames += [plot.data, *(layer.geom.data for layer in plot.layers)]
    return [frame for frame in frames if frame is not None]


def assert_same_frames(found, expected):
    """Files may change how text is held, and nothing else."""
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.to_csv(index_label=False) == theirs.to_csv(index_label=False)
        assert_equal(ours.attrs, theirs.attrs)


@pytest.mark.parametrize("kind", ["h5ad", "zarr"])
def test_a_file_gives_the_same_tables_and_plots_and_can_be_rerun_and_saved_again(
    adata, tmp_path, kind
):
    mask = adata.obs_names != "cell3"
    run_all(adata, rng=default_rng(1), mask=mask)
    expected = shown_data(adata)
    reopened = reopen(adata, file := tmp_path / f"a.{kind}")
    assert_same_frames(shown_data(reopened), expected)
    if kind == "zarr":
        assert_same_frames(shown_data(anndata.experimental.read_lazy(file)), expected)

    reopened = reopen(reopened, tmp_path / "a.h5ad")
    run_all(reopened, rng=default_rng(1), mask=mask)
    saved_again = reopen(reopened, MemoryStore() if kind == "zarr" else file)
    assert_same_numbers(read_all(saved_again), read_all(adata))


@each_tool(where=lambda tool: tool.fit)
def test_a_follow_up_or_projection_gives_the_same_from_a_file(tool, adata, tmp_path):
    expected, new = tool.run(adata.copy()), adata.copy()
    public("tl", tool.fit)(adata)
    for reopened in reopen_each_way(adata, tmp_path):
        cells = [new.copy(), reopened] if tool.projects else [reopened]
        public("tl", tool.name)(*cells)
        assert_same_numbers(tool.tables(cells[0]), expected)


def excerpts(adata, tools=TOOLS):
    """Up to about 40 rows of every table, as text."""
    tables = read_all(adata, tools)
    return {name: t.iloc[:: len(t) // 40 + 1].to_csv() for name, t in tables.items()}


def tools_in(released):
    """The tools that existed when this file was written."""
    names = {name.split(".")[0] for name in released.uns["tables"]}
    return [tool for tool in TOOLS if tool.name in names]


def test_a_file_of_the_current_format_is_kept(adata, tmp_path):
    name = f"format_{FORMAT_VERSION}.h5ad"
    if name not in [file.name for file in RELEASED]:
        run_all(adata)
        adata.uns["tables"] = excerpts(adata)
        adata.write_h5ad(tmp_path / name, compression="gzip")
        pytest.fail(f"Copy {tmp_path / name} into tests/data.")


@pytest.mark.parametrize("file", RELEASED, ids=lambda file: file.stem)
def test_a_released_file_gives_the_tables_that_it_gave_then(file):
    stored = read_released(file)
    tables = excerpts(stored, tools_in(stored))
    for name, text in stored.uns["tables"].items():
        then, now = (pd.read_csv(StringIO(each)) for each in (text, tables[name]))
        pd.testing.assert_frame_equal(now[then.columns], then, atol=1e-9, obj=name)


@pytest.mark.parametrize("file", RELEASED, ids=lambda file: file.stem)
@each_tool(where=lambda tool: not tool.projects)
def test_every_plot_of_a_released_file_draws_and_can_be_extended(tool, file):
    stored = read_released(file)
    if tool not in tools_in(stored):
        pytest.skip("The tool is newer than the file.")
    for plot in tool.readers("pl").values():
        figure = (plot(stored) + p9.labs(caption="extended")).draw()
        figure.draw_without_rendering()
        assert "extended" in [text.get_text() for text in figure.texts]
