"""DataFrames of pandas, Polars, Arrow and any other library that narwhals knows."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np
from jax import Array

from jaxgmm.data.validation import as_numbers

if TYPE_CHECKING:
    from narwhals.stable.v2 import DataFrame

UNNAMED_INDEX = re.compile(r"__index_level_\d+__")  # what Arrow and Parquet call a pandas index
EXACT_INTEGERS = 2**53  # in float64


def _narwhals() -> Any:
    """It takes three times as long to import as jaxgmm does, so it waits for the first table."""
    return import_module("narwhals.stable.v2")


@dataclass(frozen=True)
class Frame:
    """A caller's table. ``features`` are the positions of its columns, less any stored pandas index."""

    data: DataFrame[Any]
    labels: Any  # of all the columns, as the caller has them
    features: list[int]
    is_series: bool = False

    @classmethod
    def of(cls, x: Any) -> Frame | None:
        """None for anything that is no table. A lazy one is collected."""
        if isinstance(x, Frame):
            return x
        if isinstance(x, np.ndarray | Array | list | tuple):
            return None
        nw = _narwhals()
        if nw.dependencies.is_pandas_like_dataframe(x):  # its labels may repeat, which narwhals refuses
            data = nw.from_native(x.set_axis(list(map(str, range(x.shape[1]))), axis=1), eager_only=True)
            return cls(data, x.columns, list(range(x.shape[1])))
        if (arrow := nw.dependencies.get_pyarrow()) is not None and isinstance(x, arrow.RecordBatch):
            x = arrow.Table.from_batches([x])
        data = nw.from_native(x, pass_through=True, allow_series=True)
        if isinstance(data, nw.Series):
            return cls(data.alias("0").to_frame(), [0], [0], is_series=True)
        data = data.collect() if isinstance(data, nw.LazyFrame) else data
        if not isinstance(data, nw.DataFrame):
            return None
        metadata = x.schema.pandas_metadata if nw.dependencies.is_pyarrow_table(x) else None
        index = (metadata or {}).get("index_columns", [])
        features = [
            position
            for position, name in enumerate(data.columns)
            if name not in index and not UNNAMED_INDEX.fullmatch(name)
        ]
        return cls(data, data.columns, features)

    @property
    def row_labels(self) -> Any:
        return _narwhals().maybe_get_index(self.data)

    def to_native(self) -> Any:
        """The features, as a table of the caller's library."""
        if self.is_series:
            return self.data[:, 0].to_native()
        return self._relabelled(
            self.data if len(self.features) == len(self.labels) else self.data[:, self.features]
        )

    def _relabelled(self, data: DataFrame[Any]) -> Any:
        native = data.to_native()
        return native.set_axis(self.labels, axis=1) if data.implementation.is_pandas_like() else native

    def to_numpy(self, columns: list[int], name: str, cell: Callable[[int, int], str]) -> np.ndarray:
        """(N, D) the numbers in the columns at these positions, with NaN for nulls."""
        chosen = self.data if columns == list(range(len(self.labels))) else self.data[:, columns]
        dtypes = chosen.schema.dtypes()
        for position, dtype in zip(columns, dtypes, strict=True):
            if dtype.is_temporal() or dtype.is_nested():
                raise ValueError(
                    f"column {str(self.labels[position])!r} of {name} holds {dtype}, not numbers; "
                    "drop it, or convert it to numbers"
                )
        if len(set(dtypes)) == 1 and dtypes[0].is_float() and (rows := chosen.to_numpy()).dtype.kind == "f":
            return rows
        arrays = [
            _column_to_numpy(series, name, lambda row, _, at=at: cell(row, at))  # type: ignore[misc]
            for at, series in enumerate(chosen.iter_columns())
        ]
        return np.array(arrays).T if arrays else np.empty((len(chosen), 0))

    def filled(self, columns: list[int], rows: np.ndarray, expected: Any) -> Any:
        """The caller's kind of table, with ``expected`` in those columns wherever ``rows`` is NaN."""
        nw, changed = _narwhals(), []
        for at in np.flatnonzero(np.isnan(rows).any(0)):
            series, missing = self.data[:, columns[at]], np.isnan(rows[:, at])
            if series.dtype.is_integer():
                values = filled_cells(series.fill_null(0).to_numpy(), missing, expected[:, at])
            else:
                values = np.where(missing, expected[:, at], rows[:, at])
                values = values.astype(np.float32) if series.dtype == nw.Float32 else values
            changed.append(nw.new_series(series.name, values, backend=self.data.implementation))
        return self._relabelled(self.data.with_columns(changed))


def _column_to_numpy(series: Any, name: str, cell: Callable[[int, int], str]) -> np.ndarray:
    nw = _narwhals()
    values = (series.cast(nw.Float64) if series.dtype in (nw.Int128, nw.UInt128) else series).to_numpy()
    if values.dtype.kind in "OUT":
        values = np.where(series.is_null().to_numpy(), np.nan, values.astype(object))
    return as_numbers(values, name, cell)


def filled_cells(observed: Any, missing: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Integers become floats. If that would alter one, as with nanoseconds, the imputations are rounded."""
    if observed.dtype.kind in "iu" and (np.abs(observed[~missing]) > EXACT_INTEGERS).any():
        return np.where(missing, np.rint(np.where(missing, expected, 0)).astype(observed.dtype), observed)
    return np.where(missing, expected, observed)


def collected(x: Any) -> Any:
    """A table as a ``Frame``, so that a lazy one is computed only once; anything else as it is."""
    return Frame.of(x) or x


def groups_by_key(grouped: Any) -> Mapping[Any, Any] | None:
    """The groups of a mapping, or of pandas or Polars, less the columns that were grouped by."""
    if isinstance(grouped, Mapping):
        return grouped
    if hasattr(grouped, "ngroups"):
        keys = list(grouped.exclusions)  # pandas leaves these in each group, unless others were picked
        return {
            key: group.drop(columns=keys, errors="ignore") if group.ndim == 2 else group
            for key, group in grouped
            if len(group)
        }
    if type(grouped).__name__ == "LazyGroupBy":
        raise ValueError("the groups of a LazyFrame cannot be read one by one; collect() it before group_by")
    if type(grouped).__name__ == "TableGroupBy":
        raise ValueError(
            "Arrow's groups cannot be read one by one; group with pandas or Polars, or pass a dict"
        )
    if not hasattr(grouped, "named_by"):
        return None
    # A computed key, such as `pl.col("a") > 0`, has its column's name, but that column is still a feature.
    plain = [key for key in grouped.by if not hasattr(key, "meta") or key.meta.is_column()]
    by = grouped.df.head(0).select(*plain).columns
    return {key[0] if len(key) == 1 else key: group.drop(by, strict=False) for key, group in grouped}
