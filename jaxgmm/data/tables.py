"""Callers' tables as rows of numbers, with their columns matched by name and bad cells named."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from jaxgmm.core.columns import Names, positions
from jaxgmm.data.frames import Frame
from jaxgmm.data.validation import as_flag, as_numbers, as_weights, check_table_shape

CHECKED_AT_ONCE = 2**18
GAPS_REMEDY = ", or pass missing=True to treat NaN as unobserved"


class Table(NamedTuple):
    """(N, D) ``rows``, not yet known to be finite, and what the caller calls them, their columns and rows.

    ``missing`` is whether NaN cells are allowed; None where the caller has no such option.
    ``batch_shape`` is the shape that the N rows had, if the caller's array was not 2-D.
    """

    rows: np.ndarray
    name: str
    columns: Names = None
    labels: Any = None
    missing: bool | None = None
    batch_shape: tuple[int, ...] | None = None

    def cell(self, row: int, column: int) -> str:
        if self.batch_shape:
            return f"row {tuple(map(int, np.unravel_index(row, self.batch_shape)))}, column {column}"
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


def read_table(
    x: Any,
    name: str = "x",
    width: int | None = None,
    expected: Names = None,
    missing: bool | None = None,
    ignore_others: bool = False,
    batch_shape: tuple[int, ...] | None = None,
) -> Table:
    """An array, nested lists, or a DataFrame. A 1-D array is one column.

    If both the table and ``expected`` have names, the columns are put in the expected order. Any other column
    is an error, unless ``ignore_others``.
    """
    if (frame := Frame.of(x)) is None:
        table = Table(np.empty(0), name, missing=missing, batch_shape=batch_shape)
        rows = as_numbers(_unmasked(x, name, missing), name, table.cell)
    else:
        columns, names = frame_columns(frame, name, expected, ignore_others)
        table = Table(np.empty(0), name, names, frame.row_labels, missing)
        rows = frame.to_numpy(columns, name, table.cell)
        rows = rows[:, 0] if frame.is_series else rows
    check_table_shape(rows.shape, name, width)
    return table._replace(rows=rows[:, None] if rows.ndim == 1 else rows)


def check_data(
    x: Any, weights: Any = None, *, missing: bool | None = None, names: tuple[str, str] = ("x", "weights")
) -> tuple[Any, np.ndarray | None]:
    """Check that each value and weight is a usable number, for code that does not, such as ``run``.

    Args:
        x: (N, D) rows, as an array or a DataFrame.
        weights: (N,) how much each row counts.
        missing: whether NaN cells are unobserved. With False, and not with None, an error suggests True.
        names: what errors call the two arguments.

    Returns:
        The rows and the weights as NumPy arrays. A DataFrame stays one: collected if it was lazy, and without
        any stored pandas index.

    Raises:
        ValueError: naming the row and the column of a bad cell, or the row of a bad weight.

    Example:
        >>> jaxgmm.check_data([[1.0, 2.0], [3.0, np.inf]])
        Traceback (most recent call last):
        ValueError: x holds an infinite value in row 1, column 1; drop or fill such rows
    """
    frame = Frame.of(x)
    table = read_table(frame or x, names[0], missing=None if missing is None else as_flag(missing, "missing"))
    table.check_finite()
    return frame.to_native() if frame else table.rows, as_weights(weights, len(table.rows), names[1])


def frame_columns(frame: Frame, name: str, expected: Names, ignore_others: bool) -> tuple[list[int], Names]:
    """The positions of the columns to read, in order, and their names."""
    labels = [frame.labels[position] for position in frame.features]
    names = tuple(map(str, labels))
    numbered = labels == list(range(len(labels)))  # as pandas numbers columns that have no names
    if frame.is_series or (numbered and Counter(names) != Counter(expected or ())):
        return frame.features, None
    order = positions(names, expected, name, ignore_others) if expected else None
    return (frame.features, names) if order is None else ([frame.features[at] for at in order], expected)


def _unmasked(x: Any, name: str, missing: bool | None) -> Any:
    if not np.ma.is_masked(x):
        return x
    if not missing:
        raise ValueError(
            f"{name} has masked entries; drop or fill them{GAPS_REMEDY if missing is False else ''}"
        )
    return np.ma.filled(x.astype(np.result_type(x.dtype, np.float32)), np.nan)
