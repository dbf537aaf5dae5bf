"""Where a caller's arguments meet the core's pure functions, which trust them.

Each decorator here validates concrete input, reads tables, picks the dtype and the route, and converts the
result. Traced input goes straight through, so the functions stay pure under ``jit``, ``vmap`` and ``grad``.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgmm.core.columns import column_positions, positions, unnamed
from jaxgmm.core.model import GMM
from jaxgmm.core.population import stack
from jaxgmm.core.statistics import Stats
from jaxgmm.data.frames import Frame, collected
from jaxgmm.data.rows import Rows, like, rows_for
from jaxgmm.data.tables import read_table
from jaxgmm.data.validation import as_count, as_flag, as_key_words, as_numbers, check_model
from jaxgmm.runtime.arrays import is_traced
from jaxgmm.runtime.dispatch import call, keeps_float64
from jaxgmm.runtime.routes import compiles_scoring

R = TypeVar("R")
Models = GMM | Sequence[GMM]


class RowFunction(Protocol):
    def __call__(self, model: Models, x: Any, *, missing: bool = False) -> Array: ...


def as_models(models: Models) -> Any:
    """A list of models as a stack."""
    return stack(models) if isinstance(models, list | tuple) else models


def public(function: Callable[..., Any]) -> Callable[[Callable[..., R]], Callable[..., R]]:
    """Gives a checked version of a core function its name, its documentation and float64 where needed."""
    return lambda checked: wraps(function)(keeps_float64(checked))


def per_row(function: Callable[..., Array], is_valid: Callable[[Any], Any] | None = None) -> RowFunction:
    """For a function with a result for each row.

    ``is_valid`` tells a bad row by its result. The rows are then searched only once there is a fault.
    """

    @public(function)
    def checked(model: Models, x: Any, *, missing: bool = False) -> Array:
        models, x = as_models(model), collected(x)
        missing = as_flag(missing, "missing")
        host = check_model(models)
        check_first = missing or is_valid is None
        rows = rows_for(models, x, None, may_be_empty=True, checked=check_first, missing=missing)

        compiles, ready, padded, _ = _routed(models, host, rows, missing)
        values = call(function, compiles, ready, padded, missing=missing)
        traced = is_traced(values)
        if len(padded) != len(rows.x):
            unpadded = (slice(None),) * (models.weights.ndim - 1) + (slice(len(rows.x)),)
            values = values[unpadded] if traced else np.asarray(values)[unpadded]

        if traced:  # the results cannot be checked, but the rows may be concrete
            rows_for(models, x, None, may_be_empty=True, missing=missing)
        elif is_valid is not None and not is_valid(np.asarray(values)).all():
            rows_for(models, x, None, missing=missing)
            finite(np.nan, models)
        return like(models, values, x)

    return checked


def over_rows(function: Callable[..., R], may_be_empty: bool) -> Callable[..., R]:
    """For a function of a model, rows and their weights, and then static options, that sums over the rows."""
    signature = inspect.signature(function)
    model_name = next(iter(signature.parameters))

    @public(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        options = signature.bind(*args, **kwargs).arguments
        models, x = as_models(options.pop(model_name)), collected(options.pop("x"))
        missing = as_flag(options.pop("missing", False), "missing")
        host = check_model(models, model_name)
        rows = rows_for(models, x, options.pop("weights", None), may_be_empty=may_be_empty, missing=missing)

        result = call(function, *_routed(models, host, rows, missing), missing=missing, **options)
        if isinstance(result, Stats):
            finite(result.total_log_likelihood, models)
            return Stats(models, *like(models, result.accumulator))
        return like(models, finite(result, models), x)

    return checked


def sampling(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that draws ``n`` rows."""

    @public(function)
    def checked(key: Any, model: GMM, n: int, *, labels: bool = False) -> Any:
        host = check_model(model, single=True)
        words, n = as_key_words(key), as_count(n, "n", 0)
        compiles = host is None or is_traced(words) or compiles_scoring(host, n, fused=False)
        ready = unnamed(model) if compiles else host
        return like(model, call(function, compiles, words, ready, n=n, labels=bool(labels)))

    return checked


def of_columns(function: Callable[..., GMM]) -> Callable[..., GMM]:
    """For a function of a model, some of its columns and perhaps their ``values``, that gives a model."""
    signature = inspect.signature(function)

    @public(function)
    def checked(*args: Any, **kwargs: Any) -> GMM:
        arguments = signature.bind(*args, **kwargs).arguments
        model, host = arguments["model"], check_model(arguments["model"])
        columns = column_positions(arguments["columns"], model.columns, model.num_dimensions)
        values = [_as_values(arguments["values"], model, columns)] if "values" in arguments else []
        if host is None or is_traced(values):
            return function(jax.tree.map(jnp.asarray, model), columns, *map(jnp.asarray, values))
        # A concrete model is small, so it is worked on in float64.
        wide = host.astype(np.float64).replace(columns=model.columns)
        result = call(function, False, wide, columns, *values)
        finite(result.weights, model, "values")
        return like(model, result.astype(model.dtype))

    return checked


def _routed(model: GMM, host: GMM | None, rows: Rows, missing: bool) -> tuple[bool, GMM, Any, Any]:
    """Whether to compile; and the model, the rows and their weights as that route takes them."""
    if host is None or isinstance(rows.x, Array) or compiles_scoring(host, len(rows.x), missing=missing):
        return True, unnamed(model), *rows.for_jax(model.dtype)
    return False, host, *rows.for_numpy(model.dtype)


def finite(values: Any, model: GMM, name: str = "x") -> Any:
    """Finite input gives a non-finite likelihood only by overflow."""
    if not isinstance(values, jax.core.Tracer) and not np.isfinite(values).all():
        raise ValueError(
            f"{name}, or its weights, lie too far from the model for {model.dtype} to hold the likelihood; "
            "check the units, or use model.astype('float64')"
        )
    return values


def _as_values(values: Any, model: GMM, columns: tuple[int, ...]) -> Any:
    """One value for each of these columns, or rows of such values, matched by name if they have names."""
    names, count = model.columns and tuple(model.columns[column] for column in columns), len(columns)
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
