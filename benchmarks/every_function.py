"""Every public function from 1,000 to 1,000,000 cells, and the tools beside `sc.pp.neighbors`."""

from collections.abc import Callable, Iterator
from functools import partial
from io import BytesIO
from pathlib import Path

import scanpy as sc
from anndata import AnnData

import cellfacet as cf

from . import _atlas
from ._watching import seconds, seconds_and_gib

SIZES = 1000, 100_000, 1_000_000
# A shorter call is repeated, since loading a kernel or a stall of the machine would dominate it.
REPEATED_SECONDS = 2


def draw(plot: Callable) -> None:
    plot().save(BytesIO(), format="png", verbose=False)


def calls(adata: AnnData) -> Iterator[tuple[str, Callable]]:
    yield from ((f"tl.{name}", call) for name, call in _atlas.tools(adata).items())
    yield from ((f"get.{name}", call) for name, call in _atlas.readers(adata, cf.get).items())
    for name, plot in _atlas.readers(adata, cf.pl).items():
        yield f"pl.{name}", partial(draw, plot)
    yield from _atlas.on_arrays(adata).items()


def cost(call: Callable) -> tuple[float, float]:
    """The seconds of the quickest call, and the GiB of the first."""
    first, gib = seconds_and_gib(call)
    later = [seconds(call) for _ in range(2 if first < REPEATED_SECONDS else 0)]
    return min([first, *later]), gib


def measure(n_cells: int) -> dict[str, tuple[float, float]]:
    return {name: cost(call) for name, call in calls(_atlas.atlas(n_cells))}


def rows(files: list[Path]) -> Iterator[dict[str, str]]:
    measure(12_000)  # loads the kernels
    sc.pp.neighbors(_atlas.atlas(12_000))
    neighbors = seconds(partial(sc.pp.neighbors, _atlas.atlas(100_000)))
    *_, large, largest = measured = [measure(size) for size in SIZES]
    for name in largest:
        yield {
            "Function": f"`{name}`",
            **{f"{n:,}": f"{at[name][0]:.2f} s" for n, at in zip(SIZES, measured, strict=True)},
            "Last tenfold": f"{largest[name][0] / large[name][0]:.1f}",
            "GiB": f"{largest[name][1]:.2f}",
            f"Over neighbors ({neighbors:.1f} s)": f"{large[name][0] / neighbors:.2f}",
        }
