"""Matching columns by name."""

import numbers
from collections import Counter
from collections.abc import Iterable
from typing import Any

import jax

from jaxgmm.core.model import GMM

Columns = int | str | Iterable[int | str]
Names = tuple[str, ...] | None
MOST_LISTED = 8


def positions(
    found: tuple[str, ...], expected: tuple[str, ...], name: str, ignore_others: bool = False
) -> list[int] | None:
    """Where each expected column is found; None if each is in its place already."""
    if found == expected:
        return None
    place = {column: index for index, column in enumerate(found)}
    known = set(expected)
    missing, extra = [c for c in expected if c not in place], [c for c in found if c not in known]
    if missing or (extra and not ignore_others):
        kinds = ("lacks", missing), ("has unknown", extra)
        faults = [f"{words} {listed(map(repr, own))}" for words, own in kinds if own]
        raise ValueError(
            f"{name} does not have the expected columns: it {', and '.join(faults)}. "
            "Rename or select them, or pass a plain array to go by position"
        )
    counts = Counter(found) | Counter(expected)
    if repeated := [column for column in expected if counts[column] > 1]:
        raise ValueError(f"{name} cannot be matched by name: several columns are called {repeated[0]!r}")
    return [place[column] for column in expected]


def listed(labels: Iterable[str]) -> str:
    names = list(labels)
    more = f" and {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else ""
    return ", ".join(names[:MOST_LISTED]) + more


def first_names(models: Iterable[GMM]) -> Names:
    return next((model.columns for model in models if model.columns), None)


def in_order(model: GMM, columns: Names, name: str) -> GMM:
    """The same density over these columns. A model without names is taken to have them already."""
    order = positions(model.columns, columns, name) if model.columns and columns else None
    if order is not None and model.axes is None:
        loadings = None if model.loadings is None else model.loadings[..., order, :]
        means, variances = model.means[..., order], model.variances[..., order]
        model = model.replace(means=means, variances=variances, loadings=loadings)
    elif order is not None and model.axes is not None:
        model = model.replace(means=model.means[..., order], axes=model.axes[..., order, :])
    return model.replace(columns=columns or model.columns)


def unnamed(model: GMM) -> GMM:
    """For compiled code, which would be compiled again for each set of names."""
    return model.replace(columns=None)


def column_positions(columns: Columns, names: Names, dims: int) -> tuple[int, ...]:
    """Of different columns, given by name or by position."""

    def position(column: Any) -> int:
        if isinstance(column, str) and names and names.count(column) == 1:
            return names.index(column)
        if (
            isinstance(column, numbers.Integral)
            and not isinstance(column, bool)
            and -dims <= int(column) < dims
        ):
            return int(column) % dims
        named = f"names among {', '.join(map(repr, names))}, or " if names else ""
        raise ValueError(f"columns must be {named}numbers from 0 to {dims - 1}; got {column!r}")

    if isinstance(columns, jax.core.Tracer):
        raise ValueError("columns must be known while tracing: make them a static argument")
    listed: Any = columns.tolist() if hasattr(columns, "tolist") else columns
    found = tuple(
        map(position, listed if isinstance(listed, Iterable) and not isinstance(listed, str) else [listed])
    )
    if not found or len(set(found)) < len(found):
        raise ValueError(f"columns must list at least one column, and none twice; got {columns!r}")
    return found


def shown_columns(model: GMM, columns: Columns | None) -> tuple[int, ...] | None:
    """For a summary: None leaves the choice to it."""
    return None if columns is None else column_positions(columns, model.columns, model.num_dimensions)
