"""The only writer of an AnnData, and the owner of the stored names. See docs/stored-results.md."""

import sys
from collections.abc import Iterable, Mapping, MutableMapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any, Generic, Self, TypeVar

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.sparse import issparse

from cellfacet._core.parallel.dask_graphs import computed
from cellfacet._core.parallel.matrices import in_memory

from .names import load_column
from .records import Record, is_storable_name, plain

FORMAT_VERSION = 2

Kind = TypeVar("Kind", bound=Record)
FollowUp = TypeVar("FollowUp", bound=Record)

# Saving in float32 moves a value by a tenth of this fraction.
_ROUNDING = 1e-6


class IncompleteResultError(ValueError):
    """A stored result lacks some of its fields, or has some of another."""


@dataclass(frozen=True)
class Result(Generic[Kind]):
    """The place of one result in an AnnData: a record in `uns[key]`, and its per-cell slots."""

    adata: AnnData
    kind: type[Kind]
    key: str

    def __post_init__(self) -> None:
        check_anndata(self.adata)

    @property
    def tool(self) -> str:
        return self.kind.tool

    def exists(self) -> bool:
        return _tool_of(self.adata.uns.get(self.key)) == self.tool

    def read(self) -> Kind:
        """A copy of the record, the same from memory, `.h5ad` and zarr."""
        return self._record(self.kind, self._entry())

    def has(self, kind: type[Record]) -> bool:
        """Whether this follow-up has run."""
        return kind.tool in self._follow_ups()

    def attached(self, kind: type[FollowUp]) -> FollowUp:
        """A copy of what a follow-up stored."""
        if not self.has(kind):
            raise KeyError(
                f"uns[{self.key!r}] holds no result of tl.{kind.tool}. Run cf.tl.{kind.tool} first."
            )
        return self._record(kind, self._follow_ups()[kind.tool])

    def roles(self) -> list[str]:
        """The per-cell parts that the stored result has."""
        return list(self._summaries())

    def slot(self, role: str) -> tuple[str, str]:
        """Where a per-cell part lives: `"obs"` or `"obsm"`, and its name there."""
        attribute, pattern = self.kind.slots[role]
        return attribute, pattern.format(self.key)

    def per_cell(self, role: str) -> Any:
        """One of the result's `obs` columns or `obsm` entries."""
        attribute, name = self.slot(role)
        if name not in getattr(self.adata, attribute):
            raise KeyError(f"{attribute}[{name!r}] was removed. Run cf.tl.{self.tool} again.")
        if attribute == "obs":
            return load_column(self.adata.obs, name)
        return in_memory(self.adata.obsm[name])

    def check_writable(self) -> None:
        """Refuse a key that cannot be saved, or that would overwrite anything but a former run."""
        if not is_storable_name(self.key):
            raise ValueError(f"key_added={self.key!r} cannot be saved. Give a name without '/'.")
        _refuse_backed_view(self.adata)
        if not self.exists() and self.key in self.adata.uns:
            raise self._occupied([f"uns[{self.key!r}]"])
        if not self.is_fragment():
            self._check_slots(self.kind.slots)

    def projection(self, adata: AnnData, key: str | None) -> Self:
        """The place for new cells on this fit: by default under its key, but never its own."""
        result = replace(self, adata=adata, key=self.key if key is None else key)
        result.check_writable()
        if adata is self.adata and result.key == self.key:
            raise ValueError("This would replace the fit that it projects on. Give a key_added.")
        return result

    def write(self, record: Kind, **per_cell: Any) -> None:
        """Store a finished result, with its per-cell parts by role, in place of all of the last."""
        removed = dict.fromkeys(self.kind.slots if self.is_fragment() else self.roles())
        self._store(_stored(record), {}, {}, {**removed, **per_cell})
        self._log(f"uns[{self.key!r}]", per_cell)

    def attach(self, record: Record, **per_cell: Any) -> None:
        """Store a follow-up inside this result, so that a rerun of the fit removes it.

        Its per-cell parts are among the `slots` of the fit's record.
        """
        _refuse_backed_view(self.adata)
        self._check_slots(per_cell)
        follow_ups = {**self._follow_ups(), record.tool: _stored(record)}
        self._store(self._entry(), follow_ups, self._summaries(), per_cell)
        self._log(f"uns[{self.key!r}]['follow_ups'][{record.tool!r}]", per_cell)

    def update(self, record: Kind, **per_cell: Any) -> None:
        """Replace the record and these per-cell parts, and keep the others and the follow-ups."""
        _refuse_backed_view(self.adata)
        self._store(_stored(record), self._follow_ups(), self._summaries(), per_cell)
        self._log(f"uns[{self.key!r}]", per_cell)

    def _store(
        self,
        entry: Mapping[str, Any],
        follow_ups: dict[str, Any],
        kept: dict[str, Any],
        per_cell: dict[str, Any],
    ) -> None:
        """Write the entry and the per-cell parts, of which `None` deletes one."""
        summaries = {
            role: None if values is None else _summary(values) for role, values in per_cell.items()
        }
        header = {
            "tool": self.tool,
            "slots": plain({**kept, **summaries}),
            "follow_up_tools": " ".join(sorted(follow_ups)),
        }
        if follow_ups:
            header["follow_ups"] = follow_ups
        changes = {("uns", self.key): {**entry, **header}}
        changes |= {self.slot(role): values for role, values in per_cell.items()}
        _apply(self.adata, changes)

    def _log(self, entry: str, per_cell: dict[str, Any]) -> None:
        """Name the slots at scanpy's verbosity "info". Unless it was imported, nobody set that."""
        if "scanpy" in sys.modules:
            slots = [self.slot(role) for role, values in per_cell.items() if values is not None]
            written = [entry, *(f"{attribute}[{name!r}]" for attribute, name in slots)]
            sys.modules["scanpy"].logging.info(f"cellfacet added {', '.join(written)}")

    def _check_slots(self, roles: Iterable[str]) -> None:
        written = self._summaries()
        occupied = []
        for role in roles:
            attribute, name = self.slot(role)
            if name in getattr(self.adata, attribute):
                if role not in written or not _matches_summary(self.per_cell(role), written[role]):
                    occupied.append(f"{attribute}[{name!r}]")
            elif attribute == "obs" and _is_gene(self.adata, name):
                raise ValueError(
                    f"obs[{name!r}] would hide the gene of that name from scanpy. "
                    "Choose another key_added."
                )
        if occupied:
            raise self._occupied(occupied)

    def is_fragment(self) -> bool:
        """Whether concatenation has left only a part of the record, which a rerun may replace."""
        if not self.exists():
            return False
        try:
            self.read()
        except IncompleteResultError:
            return True
        return False

    def _follow_ups(self) -> dict[str, Any]:
        """Those that were run on this fit. `anndata.concat` can add those of another."""
        entry = self._entry()
        held = entry.get("follow_ups", {})
        own = plain(entry.get("follow_up_tools", " ".join(held))).split()
        return {tool: held[tool] for tool in own if tool in held}

    def _summaries(self) -> dict[str, Any]:
        return plain(self._entry().get("slots", {})) if self.exists() else {}

    def _entry(self) -> Mapping[str, Any]:
        if not self.exists():
            others = [key for key, entry in self.adata.uns.items() if _tool_of(entry) == self.tool]
            raise KeyError(
                f"uns[{self.key!r}] holds no result of tl.{self.tool}. Run cf.tl.{self.tool} first"
                + (f", or give one of {others} as uns_key." if others else ".")
            )
        entry = self.adata.uns[self.key]
        self._version(entry)
        return entry

    def _version(self, entry: Mapping[str, Any]) -> int:
        version = int(entry.get("format_version", 1))  # follow-ups of version 1 do not state it
        if version > FORMAT_VERSION:
            raise ValueError(
                f"uns[{self.key!r}] has format version {version}, and this "
                f"cellfacet reads up to {FORMAT_VERSION}. Upgrade cellfacet."
            )
        return version

    def _record(self, kind: type[FollowUp], entry: Mapping[str, Any]) -> FollowUp:
        stored = plain(computed({**entry, "follow_ups": None, "slots": None}))
        is_old = self._version(entry) == 1
        n_fields = _count_fields([stored.get(field.name) for field in fields(kind)])
        if stored.get("n_fields", n_fields) == n_fields:
            with suppress(KeyError):
                return kind.from_stored(kind.upgrade(stored) if is_old else stored)
        raise IncompleteResultError(
            f"uns[{self.key!r}] holds parts of a result of tl.{kind.tool}, as after concatenating "
            f"objects with different results. Run cf.tl.{kind.tool} again."
        )

    def _occupied(self, places: list[str]) -> ValueError:
        return ValueError(
            f"tl.{self.tool} would overwrite {' and '.join(places)}, with values of yours or of "
            "another object's result. Choose another key_added, or delete them first."
        )


def results(adata: AnnData, kind: type[Kind]) -> list[Result[Kind]]:
    """All results of one kind that the AnnData holds."""
    places = (Result(adata, kind, key) for key in adata.uns)
    return [result for result in places if result.exists()]


def check_anndata(adata: object) -> None:
    if not isinstance(adata, AnnData):
        raise TypeError(f"adata must be an AnnData, not {type(adata).__name__}.")


def run_params(mask: object, rng: object = None) -> dict[str, Any]:
    """A mask as its column's name or whether there was one, and the `seed`."""
    return {"mask": mask if isinstance(mask, str) else mask is not None, "rng": seed(rng)}


def seed(rng: object) -> int | None:
    """The seed if it is a number that a file can hold, or else `None`."""
    return int(rng) if isinstance(rng, Integral) and int(rng) < 2**63 else None


def own_obsm(adata: AnnData) -> set[str]:
    """The `obsm` entries that are results of cellfacet."""
    found = (
        result for kind in Record.__subclasses__() if kind.slots for result in results(adata, kind)
    )
    slots = (result.slot(role) for result in found for role in result.roles())
    return {name for attribute, name in slots if attribute == "obsm"}


def _stored(record: Record) -> dict[str, Any]:
    """A record as an entry of `uns`.

    `anndata.concat` merges nested entries key by key, so it can drop a table's columns or bring in
    another object's. `n_fields` shows that.
    """
    entry = plain(record)
    return {**entry, "format_version": FORMAT_VERSION, "n_fields": _count_fields(entry.values())}


def _count_fields(values: Iterable[Any]) -> int:
    """How many are not `None`, counting the contents of nested ones."""
    return sum(
        _count_fields(value.values()) if isinstance(value, Mapping) else value is not None
        for value in values
    )


def _is_gene(adata: AnnData, name: str) -> bool:
    return name in adata.var_names or (adata.raw is not None and name in adata.raw.var_names)


def _refuse_backed_view(adata: AnnData) -> None:
    if adata.is_view and adata.isbacked:
        raise ValueError("A view of a backed file cannot hold a result. Use mask= instead.")


def _apply(adata: AnnData, changes: Mapping[tuple[str, str], Any]) -> None:
    """Set each slot, or delete it for `None`: all of them, or after an error or Ctrl-C none."""
    if adata.is_view:  # setting uns makes it an object of its own
        adata.uns = deepcopy(dict(adata.uns))
    before = {
        (place, name): held[name] if name in (held := getattr(adata, place)) else None
        for place, name in changes
    }
    try:
        _set(adata, changes)
    except BaseException:
        _set(adata, before)
        raise


def _set(adata: AnnData, changes: Mapping[tuple[str, str], Any]) -> None:
    for (attribute, name), values in changes.items():
        held = getattr(adata, attribute)
        if values is not None:
            held[name] = values
        elif name in held:
            del (held if isinstance(held, MutableMapping | pd.DataFrame) else held.ds)[name]


def _tool_of(entry: object) -> str | None:
    if isinstance(entry, Mapping) and "format_version" in entry:
        return str(entry.get("tool"))
    return None


def _summary(values: Any) -> dict[str, Any]:
    """The labels, or the width and range, of a per-cell part.

    Any subset or order of the cells stays within it, and a user's own annotation or score under the
    same name does not.
    """
    if values.dtype.kind != "f":
        return {"labels": [str(label) for label in pd.Series(values).dropna().unique()]}
    numbers = np.append(values.data, 0) if issparse(values) else np.asarray(values)
    return {
        "width": values.shape[1] if values.ndim > 1 else 1,
        "low": np.fmin.reduce(numbers, axis=None, initial=np.inf),
        "high": np.fmax.reduce(numbers, axis=None, initial=-np.inf),
    }


def _matches_summary(values: Any, written: Mapping[str, Any]) -> bool:
    if "labels" in written:
        return set(_summary(values).get("labels", [None])) <= set(written["labels"])
    if values.dtype.kind != "f" or not {"width", "low", "high"} <= written.keys():
        return False
    now = _summary(values.astype(float) if isinstance(values, pd.Series) else values)
    slack = _ROUNDING * max(abs(written["low"]), abs(written["high"]))
    return (
        now["width"] == written["width"]
        and now["low"] >= written["low"] - slack
        and now["high"] <= written["high"] + slack
    )
