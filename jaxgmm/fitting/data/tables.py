"""Callers' tables as rows of numbers, with their columns matched by name and bad cells named."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxgmm.core.columns import Names, positions
from jaxgmm.fitting.validation import as_numbers, check_table_shape

CHECKED_AT_ONCE = 2**18
GAPS_REMEDY = ", or pass missing=True to treat NaN as unobserved"


class Table(NamedTuple):
    """(N, D) ``rows``, not yet known to be finite, and what the caller calls them, their columns and rows.

    ``missing`` is whether NaN cells are allowed; None where the caller has no such option.
    """

    rows: np.ndarray
    name: str
    columns: Names = None
    labels: Any = None
    missing: bool | None = None

    def cell(self, row: int, column: int) -> str:
        label = row if self.labels is None else self.labels[row : row + 1].tolist()[0]
        also = "" if isinstance(label, int) and label == row else f" (labelled {label!r})"
        return f"row {row}{also}, column {column if self.columns is None else repr(self.columns[column])}"

    def check_finite(self, begin: int = 0, end: int | None = None) -> None:
        if self.rows.dtype.kind != "f":
            return
        rows, step = self.rows[begin:end], max(1, CHECKED_AT_ONCE // self.rows.shape[1])
        for at in range(0, len(rows), step):
            part = rows[at : at + step]
            if not (finite := ~np.isinf(part) if self.missing else np.isfinite(part)).all():
                row, column = np.argwhere(~finite)[0].tolist()
                found = "NaN" if np.isnan(rows[at + row, column]) else "an infinite value"
                place = self.cell(begin + at + row, column)
                option = GAPS_REMEDY if found == "NaN" and self.missing is not None else ""
                raise ValueError(f"{self.name} holds {found} in {place}; drop or fill such rows{option}")


def _with_nan(x: Any) -> Any:
    """Masked cells, and pandas's own kind of gap, as NaN."""
    if np.ma.is_masked(x):
        return np.ma.filled(x.astype(np.result_type(x.dtype, np.float32)), np.nan)
    if hasattr(x, "iloc") and (cells := np.asarray(x)).dtype == object:
        return np.where(np.asarray(x.isna()), np.nan, cells)
    return x


def read_table(
    x: Any, name: str = "x", width: int | None = None, expected: Names = None, missing: bool | None = None
) -> Table:
    """An array, nested lists, or a table of pandas, Polars or Arrow. A 1-D array is one column.

    If both the table and ``expected`` have names, the columns are put in the expected order.
    """
    listed: Sequence[Any] = getattr(x, "column_names", getattr(x, "columns", ()))
    names = tuple(map(str, listed))
    numbered = list(listed) == list(range(len(names)))  # as pandas numbers columns that have no names
    if numbered and Counter(names) != Counter(expected or ()):
        names = ()
    order = positions(names, expected, name) if names and expected else None
    table = Table(np.empty(0), name, names or None, x.index if hasattr(x, "iloc") else None, missing)
    try:
        rows = as_numbers(_with_nan(x) if missing else x, name, table.cell)
    except ValueError as error:
        if missing is False and (np.ma.is_masked(x) or "holds <NA>" in str(error)):
            raise ValueError(f"{error}{GAPS_REMEDY}") from None
        raise
    check_table_shape(rows.shape, name, width)
    rows = rows[:, None] if rows.ndim == 1 else rows
    return (
        table._replace(rows=rows) if order is None else table._replace(rows=rows[:, order], columns=expected)
    )
