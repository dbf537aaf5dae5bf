"""The core's functions as users call them.

Concrete input is checked as ``fit`` checks it, and takes the route that suits its size. Traced input goes
straight through, so each function stays pure under ``jit``, ``vmap`` and ``grad``.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgmm.core import axes as core_axes
from jaxgmm.core import densities, expectation
from jaxgmm.core.backend import is_traced
from jaxgmm.core.columns import unnamed
from jaxgmm.core.compilation import compiled, keeps_float64
from jaxgmm.core.maximisation import PARAMETERS, map_step
from jaxgmm.core.model import GMM
from jaxgmm.core.populations import stack
from jaxgmm.core.statistics import Stats
from jaxgmm.fitting import validation
from jaxgmm.fitting.data.frames import Frame, collected, filled_cells
from jaxgmm.fitting.data.rows import Rows, like, rows_for
from jaxgmm.fitting.data.tables import frame_columns, read_table
from jaxgmm.fitting.execution.routes import compiles_scoring

Models = GMM | Sequence[GMM]


def as_models(models: Models) -> Any:
    return stack(models) if isinstance(models, list | tuple) else models


@compiled("function", "options")
def _compiled(*arguments: Any, function: Callable[..., Any], options: tuple[Any, ...]) -> Any:
    return function(*arguments, *options)


def call(function: Callable[..., Any], compiles: bool, *arguments: Any, options: tuple[Any, ...] = ()) -> Any:
    """A pure function of arrays, and then of static ``options``, by either route."""
    if compiles:
        return _compiled(*arguments, function=function, options=options)
    with np.errstate(all="ignore"):
        return function(*arguments, *options)


def _ready(model: GMM, host: GMM | None, rows: Rows, missing: bool) -> tuple[bool, GMM, Any, Any]:
    """Whether to compile, and the model, rows and weights for that route."""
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


def _per_row(
    function: Callable[..., Array],
    model: Models,
    x: Any,
    missing: bool,
    sound: Callable[[Any], Any] | None = None,
) -> Any:
    """Where ``sound`` tells a bad row by its answer, the rows are searched only once there is a fault."""
    models, missing = as_models(model), validation.as_flag(missing, "missing")
    host, x = validation.check_model(models), collected(x)
    rows = rows_for(models, x, None, may_be_empty=True, checked=missing or sound is None, missing=missing)
    compiles, ready, padded, _ = _ready(models, host, rows, missing)
    values = call(function, compiles, ready, padded, options=(missing,))
    if len(padded) != len(rows.x):
        kept = (slice(None),) * (models.weights.ndim - 1) + (slice(len(rows.x)),)
        values = values[kept] if is_traced(values) else np.asarray(values)[kept]
    if is_traced(values):
        rows_for(models, x, None, may_be_empty=True, missing=missing)
    elif sound is not None and not sound(np.asarray(values)).all():
        rows_for(models, x, None, missing=missing)
        finite(np.nan, models)
    return like(models, values, x)


@keeps_float64
def log_prob(model: Models, x: Any, *, missing: bool = False) -> Array:
    """(N,) each row's log-density; for a stack or a list of models, (S, N).

    With ``missing``, here and wherever rows are scored, NaN cells are unobserved and the others count.
    """
    return _per_row(densities.log_prob, model, x, missing, np.isfinite)


@keeps_float64
def component_log_probs(model: Models, x: Any, *, missing: bool = False) -> Array:
    """(N, K) the log of each component's weight times its density."""
    return _per_row(densities.component_log_probs, model, x, missing)


@keeps_float64
def responsibilities(model: Models, x: Any, *, missing: bool = False) -> Array:
    """(N, K) the probability that each row came from each component."""
    return _per_row(densities.responsibilities, model, x, missing, lambda shares: np.isfinite(shares[..., 0]))


@keeps_float64
def predict(model: Models, x: Any, *, missing: bool = False) -> Array:
    """(N,) each row's likeliest component."""
    return _per_row(densities.predict, model, x, missing, lambda labels: labels >= 0)


@keeps_float64
def impute(model: GMM, x: Any) -> Any:
    """The rows, with each NaN cell replaced by its expectation given the row's other cells.

    A column of NaN makes this mixture regression. Observed cells are returned exactly as they are, so
    concrete rows give a NumPy array. A DataFrame gives one of its own library, with all its columns.
    """
    validation.check_model(model, single=True)
    x = collected(x)
    expected = _per_row(densities.expectations, model, x, True, np.isfinite)
    if is_traced(expected):
        traced = jnp.asarray(rows_for(model, x, None, may_be_empty=True, missing=True).x, model.dtype)
        return jnp.where(jnp.isnan(traced), expected, traced)
    rows = read_table(x, expected=model.columns, missing=True, ignore_others=True).rows
    if isinstance(x, Frame) and not x.is_series:
        columns, _ = frame_columns(x, "x", model.columns, ignore_others=True)
        return x.filled(columns, rows, expected)
    observed = np.ma.getdata(x).reshape(rows.shape) if np.ma.is_masked(x) else rows
    filled = filled_cells(observed, np.isnan(rows), np.asarray(expected))
    return filled[:, 0] if isinstance(x, Frame) or np.ndim(x) == 1 else filled


@keeps_float64
def sample(key: Any, model: GMM, n: int, *, labels: bool = False) -> Any:
    """(n, D) rows drawn from the model; with ``labels``, also the component that each came from."""
    host, words = validation.check_model(model, single=True), validation.as_key_words(key)
    n = validation.as_count(n, "n", 0)
    compiles = host is None or is_traced(words) or compiles_scoring(host, n, fused=False)
    drawn = call(densities.sample, compiles, words, unnamed(model) if compiles else host, options=(n,))
    return like(model, drawn if labels else drawn[0])


@keeps_float64
def e_step(
    model: GMM, x: Any, weights: Any = None, moments: str | None = None, *, missing: bool = False
) -> Stats:
    """The statistics of ``x`` under a model, or under each of a stack, from one blocked pass.

    ``moments`` is "diagonal", "scatter" (for ``principal_axes``) or "full"; by default, the family's need.
    With ``missing``, they are what the whole rows are expected to have, given their observed cells.
    """
    host, missing = validation.check_model(model), validation.as_flag(missing, "missing")
    rows = rows_for(model, x, weights, may_be_empty=True, missing=missing)
    sums = call(expectation.e_step, *_ready(model, host, rows, missing), options=(moments, missing)).sums
    finite(sums.total_log_likelihood, model)
    return Stats(model, *like(model, sums))


def _evaluate(models: GMM, x: Any, weights: Any, missing: bool) -> tuple[Any, Rows]:
    host, missing = validation.check_model(models, "models"), validation.as_flag(missing, "missing")
    rows = rows_for(models, x, weights, missing=missing)
    ready = _ready(models, host, rows, missing)
    return finite(call(expectation.evaluate_population, *ready, options=(missing,)), models), rows


@keeps_float64
def evaluate_population(models: Models, x: Any, weights: Any = None, *, missing: bool = False) -> Array:
    """(P,) each model's mean log-likelihood, from one pass."""
    stacked, x = as_models(models), collected(x)
    return like(stacked, _evaluate(stacked, x, weights, missing)[0], x)


def check_counts_rows(criterion: str, rows: Any) -> None:
    if not is_traced(rows) and rows < 1.001:
        raise ValueError(
            f"{criterion} counts weights as rows, and these sum to {rows:g}; scale them to the rows"
        )


def penalised(criterion: str, parameters: Any, log_likelihood: Any, rows: Any) -> Any:
    """BIC or AIC from a mean log-likelihood."""
    check_counts_rows(criterion, rows)
    cost = 2 if criterion == "aic" else jnp.log(rows) if is_traced(rows) else math.log(rows)
    if is_traced((log_likelihood, parameters, rows)):
        return cost * jnp.asarray(parameters, log_likelihood.dtype) - 2 * rows * log_likelihood
    value = cost * parameters - 2 * rows * np.asarray(log_likelihood, np.float64)
    return value if value.ndim else float(value)


@keeps_float64
def _criterion(name: str, model: Models, x: Any, weights: Any, missing: bool) -> Any:
    models = as_models(model)
    likelihood, rows = _evaluate(models, x, weights, missing)
    parameters = models.num_parameters
    if isinstance(model, list | tuple):  # a stack has one family, which may be wider than a model's own
        counts = [own.num_parameters for own in model]
        parameters = jnp.stack(counts) if is_traced(counts) else np.array(counts)
    return penalised(name, parameters, likelihood, rows.total_weight)


def bic(model: Models, x: Any, weights: Any = None, *, missing: bool = False) -> Any:
    """The Bayesian information criterion; lower is better. Weights count as repeats of their rows."""
    return _criterion("bic", model, x, weights, missing)


def aic(model: Models, x: Any, weights: Any = None, *, missing: bool = False) -> Any:
    """Akaike's information criterion; lower is better. Weights count as repeats of their rows."""
    return _criterion("aic", model, x, weights, missing)


def adapt(
    background: GMM,
    x: Any,
    relevance: float = 12.0,
    weights: Any = None,
    update: Sequence[str] = PARAMETERS,
    *,
    missing: bool = False,
) -> GMM:
    """The background model moved towards ``x``, each component by ``count / (count + relevance)``.

    ``update`` names the parameters that may move: any of "means", "variances" and "weights".
    """
    validation.check_model(background, "background")
    if not is_traced(relevance) and not 0 <= relevance < math.inf:
        raise ValueError(f"relevance must be a finite number, zero or more; got {relevance}")
    stats = e_step(background, x, weights, missing=missing)
    if not is_traced(stats) and not np.asarray(stats.total_weight).all():
        raise ValueError("x has no rows with weight")
    return map_step(stats, relevance, update)


def rotate(model: GMM, axes: Any) -> GMM:
    """The ``common-axes`` model along these orthogonal (D, D) axes.

    Means stay where they are. Each component's variances become those that it has along the new axes.
    """
    rotated = core_axes.rotate(model, axes)
    if not is_traced(axes):
        validation.check_orthogonal(np.asarray(axes), "axes")
    return rotated
