"""Marginals and conditionals as users call them: columns by name, and checked unless they are traced."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgmm.core import algebra
from jaxgmm.core.backend import is_traced
from jaxgmm.core.columns import Names, positions, unnamed
from jaxgmm.core.compilation import keeps_float64
from jaxgmm.core.model import GMM
from jaxgmm.fitting.data.frames import Frame
from jaxgmm.fitting.data.rows import like
from jaxgmm.fitting.data.tables import read_table
from jaxgmm.fitting.inference import call, finite
from jaxgmm.fitting.validation import as_numbers, check_model

Columns = int | str | Iterable[int | str]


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


def _names(model: GMM, columns: Iterable[int]) -> Names:
    return model.columns and tuple(model.columns[column] for column in columns)


def _derived(function: Any, model: GMM, host: GMM | None, *values: Any, columns: tuple[int, ...]) -> GMM:
    """A concrete model is small, so it is worked on in float64."""
    if host is None or is_traced(values):
        return call(
            function, True, unnamed(model), *(jnp.asarray(v, model.dtype) for v in values), options=(columns,)
        )
    result = call(function, False, host.astype(np.float64), *values, options=(columns,))
    finite(result.weights, model, "values")
    return like(model, result.astype(model.dtype))


@keeps_float64
def marginal(model: GMM, columns: Columns) -> GMM:
    """The mixture over these columns, in this order. They are names or positions."""
    host = check_model(model)
    kept = column_positions(columns, model.columns, model.num_dimensions)
    return _derived(algebra.marginal, model, host, columns=kept).replace(columns=_names(model, kept))


@keeps_float64
def condition(model: GMM, columns: Columns, values: Any) -> GMM:
    """The mixture over the other columns, in their order, given that these have these values.

    ``values`` has one number for each column. A table of N such rows gives a stack of N models.
    """
    host = check_model(model)
    given = column_positions(columns, model.columns, model.num_dimensions)
    rest = [column for column in range(model.num_dimensions) if column not in given]
    if not rest:
        raise ValueError("columns must leave at least one column for the conditional mixture")
    values = _as_values(values, _names(model, given), len(given))
    if values.ndim == 2 and model.is_stack:
        raise ValueError(f"a stack takes one value for each column; got shape {values.shape}")
    if values.ndim == 2:
        model, host = model[None], host and host[None]
    values = values[None] if model.is_stack and values.ndim == 1 else values
    return _derived(algebra.condition, model, host, values, columns=given).replace(
        columns=_names(model, rest)
    )


def _as_values(values: Any, names: Names, count: int) -> Any:
    if is_traced(values):
        values = jnp.atleast_1d(jnp.asarray(values))
    else:
        if (frame := Frame.of(values)) is not None and not frame.is_series:
            values = read_table(frame, "values", count, names, ignore_others=True).rows
        elif hasattr(values, "keys") and names and all(isinstance(key, str) for key in values.keys()):  # noqa: SIM118 (a Series yields its values)
            positions(tuple(values.keys()), names, "values")
            values = [values[name] for name in names]
        elif isinstance(values, Mapping):
            raise ValueError("values can be matched by name only for a model that has column names")
        values = np.atleast_1d(as_numbers(values, "values")).astype(np.float64)
        if not np.isfinite(values).all():
            raise ValueError("values must be finite; leave an unknown column out of columns")
    if values.ndim > 2 or values.shape[-1] != count or not values.size:
        raise ValueError(f"values must have shape ({count},) or (rows, {count}); got {values.shape}")
    return values
