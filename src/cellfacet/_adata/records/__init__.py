"""The typed records that results are stored as. The modules beside this one define them."""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields
from functools import cache
from typing import Any, ClassVar, Self, get_args, get_origin, get_type_hints

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

_NUMBERS = ("integer", "floating", "mixed-integer-float")
_type_hints: Callable[[type], dict[str, Any]] = cache(get_type_hints)


@dataclass(frozen=True, kw_only=True)
class Record:
    """The contents of an `uns` entry, or of a part of one.

    A record's field names are the file format. No algorithm uses a record, so the core can rename
    whatever it likes. A field holds a number, a string, an array, a `list`, a `dict`, a DataFrame
    (whose columns come back in any order), another record, or `None`, which is not stored.
    """

    tool: ClassVar[str]
    """The function in `tl` that writes this record."""
    slots: ClassVar[Mapping[str, tuple[str, str]]] = {}
    """For each per-cell part: `"obs"` or `"obsm"`, and its name, with `{}` for the result's key."""

    @classmethod
    def upgrade(cls, entry: dict[str, Any]) -> dict[str, Any]:
        """Migrate an entry of format version 1 to the fields that this record has now."""
        return entry

    @classmethod
    def from_stored(cls, entry: Mapping[str, Any]) -> Self:
        """Raises `KeyError` for a field that is needed and absent."""
        hints = _type_hints(cls)
        values = {}
        for field in fields(cls):
            hint = hints[field.name]
            is_optional = type(None) in get_args(hint)
            if field.name in entry:
                kind = get_args(hint)[0] if is_optional else hint
                values[field.name] = _restored(kind, entry[field.name])
            elif field.default is MISSING and field.default_factory is MISSING:
                if not is_optional:
                    raise KeyError(field.name)
                values[field.name] = None
        return cls(**values)


def plain(value: Any) -> Any:
    """Copy into the few types that anndata's writers give back unchanged, omitting `None`.

    A failed write can destroy the file that it replaces. So whatever is not a number becomes text,
    with "" for a missing one, and what cannot become either is refused before it is stored.
    """
    if isinstance(value, Record):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping | pd.DataFrame):
        for key in value:
            if not is_storable_name(key):
                raise ValueError(f"{key!r} cannot be saved as the name of a field.")
        return {key: plain(item) for key, item in value.items() if item is not None}
    array = np.array(value)
    if array.dtype.kind == "O" and infer_dtype(array.ravel()) in _NUMBERS:
        array = np.where(pd.isna(array), np.nan, array).astype(float)
    if array.dtype.kind not in "biuf":
        texts = ["" if pd.isna(item) else str(item) for item in np.array(value, object).flat]
        array = np.array(texts, dtype=object).reshape(array.shape)
    return array.item() if array.ndim == 0 else array


def is_storable_name(name: object) -> bool:
    """Whether `.h5ad` and zarr can hold a key or a column of this name."""
    return isinstance(name, str) and name not in ("", ".", "..", "_index") and "/" not in name


def _restored(kind: Any, value: Any) -> Any:
    """A plain value as the type that its field declares."""
    if get_origin(kind) is list:
        return np.atleast_1d(value).tolist()
    if get_origin(kind) is dict:
        return {name: _restored(get_args(kind)[1], item) for name, item in value.items()}
    if kind is pd.DataFrame:
        return pd.DataFrame(value)
    if isinstance(kind, type) and issubclass(kind, Record):
        return kind.from_stored(value)
    return value
