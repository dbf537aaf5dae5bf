"""Where a caller's arguments meet the core's pure functions, which trust them.

Each decorator here validates concrete input, reads tables, picks the dtype and the route, and converts the
result. Traced input goes straight through, so the functions stay pure under ``jit``, ``vmap`` and ``grad``.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgmm.core.columns import column_positions, positions, unnamed
from jaxgmm.core.model import GMM, normalised
from jaxgmm.core.population import stack
from jaxgmm.core.statistics import Stats
from jaxgmm.data.frames import Frame, collected
from jaxgmm.data.rows import Rows, flattened, like, rows_for
from jaxgmm.data.tables import read_table
from jaxgmm.data.validation import as_count, as_flag, as_key_words, as_numbers, check_model
from jaxgmm.runtime.arrays import is_traced
from jaxgmm.runtime.dispatch import call, keeps_float64, to_host
from jaxgmm.runtime.routes import compiles_normal_tails, compiles_scoring

R = TypeVar("R")
Models = GMM | Sequence[GMM]


class RowFunction(Protocol):
    def __call__(self, model: Models, x: Any, *numbers: Any, missing: bool = False) -> Array: ...


def as_models(models: Models) -> Any:
    """A list of models as a stack. Any log-weights are normalised, since an optimiser may have moved them."""
    model = stack(models) if isinstance(models, list | tuple) else models
    return normalised(model) if isinstance(model, GMM) else model


def public(function: Callable[..., Any]) -> Callable[[Callable[..., R]], Callable[..., R]]:
    """Gives a checked version of a core function its name, its documentation and float64 where needed."""
    return lambda checked: wraps(function)(keeps_float64(checked))


def per_row(function: Callable[..., Array], is_valid: Callable[[Any], Any] | None = None) -> RowFunction:
    """For a function with a result for each of (N, D) rows, which is made to take (..., D).

    ``is_valid`` tells a bad row by its result. The rows are then searched only once there is a fault. Any
    further arguments of the function are numbers, which may be traced.
    """

    signature = inspect.signature(function)

    @public(function)
    def checked(model: Models, x: Any, *numbers: Any, missing: bool = False) -> Array:
        if numbers:
            signature.bind(model, x, *numbers)
        models, missing = as_models(model), as_flag(missing, "missing")
        host = check_model(models)
        x, batch_shape = flattened(models, collected(x))
        read = partial(rows_for, models, x, None, may_be_empty=True, missing=missing, batch_shape=batch_shape)
        rows = read(checked=missing or is_valid is None)
        count, stack_shape = rows.x.shape[0], models.means.shape[:-2]

        values: Any
        if isinstance(count, int):
            compiles, ready, padded, _ = _routed(models, host, rows, missing)
            values = call(function, compiles or is_traced(numbers), ready, padded, *numbers, missing=missing)
        else:
            padded = rows.x
            values = _row_by_row(lambda *own: function(*own, *numbers, missing=missing), models, rows.x)
        traced = isinstance(values, jax.core.Tracer)
        if not traced and not isinstance(rows.x, Array):  # on a device, each new shape would be compiled
            values = np.asarray(values)
        if padded.shape[0] != count:
            values = values[(slice(None),) * len(stack_shape) + (slice(count),)]

        if traced:  # the results cannot be checked, but the rows may be concrete
            read()
        elif is_valid is not None and not is_valid(values).all():
            read()
            finite(np.nan, models)
        if batch_shape is not None:
            values = values.reshape(stack_shape + batch_shape + values.shape[len(stack_shape) + 1 :])
        return like(models, values, x)

    return checked


def _row_by_row(function: Callable[[GMM, Array], Array], model: GMM, x: Array) -> Array:
    """For the symbolic number of rows of ``jax.export``, by which the core could not choose its blocks."""
    model = jax.tree.map(jnp.asarray, model)
    row_axis = model.means.ndim - 2
    values = jax.vmap(lambda row: function(model, row[None]), out_axes=row_axis)(x)
    return values.squeeze(row_axis + 1)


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
        if not isinstance(rows.x.shape[0], int):
            raise ValueError(
                f"{function.__name__} needs a fixed number of rows in x, not a symbolic one; "
                "pad x with rows of zero weight, or sum log_prob"
            )

        result = call(function, *_routed(models, host, rows, missing), missing=missing, **options)
        if isinstance(result, Stats):
            finite(result.total_log_likelihood, models)
            return Stats(models, *like(models, result.accumulator))
        return like(models, finite(result, models), x)

    return checked


def sampling(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that draws ``n`` rows, or rows in that shape."""

    @public(function)
    def checked(key: Any, model: Models, n: int | Sequence[int], *, labels: bool = False) -> Any:
        models = as_models(model)
        host = check_model(models)
        words = as_key_words(key)
        shape = tuple(as_count(size, "n", 0) for size in (n if isinstance(n, list | tuple) else [n]))
        compiles = host is None or is_traced(words) or compiles_scoring(host, math.prod(shape), fused=False)
        ready = unnamed(models) if compiles else host
        return like(models, call(function, compiles, words, ready, n=shape, labels=bool(labels)))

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


def elementwise(function: Callable[..., Array], passes: int, model: GMM, *arrays: Any) -> Array:
    """For a function that evaluates a checked model's CDF so many times on each number of the arrays."""
    if is_traced((model, arrays)) or compiles_normal_tails(passes * model.means.size * arrays[0].size):
        return like(model, call(function, True, unnamed(model), *arrays))
    wide = to_host(model).astype(np.float64)
    return like(model, np.asarray(call(function, False, wide, *arrays), model.dtype))


def _routed(model: GMM, host: GMM | None, rows: Rows, missing: bool) -> tuple[bool, GMM, Any, Any]:
    """Whether to compile; and the model, the rows and their weights as that route takes them."""
    if host is not None and isinstance(rows.x, Array) and not is_traced(rows.x):
        return True, host, *rows.for_jax(model.dtype)  # the model's own arrays may be bound to another device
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
