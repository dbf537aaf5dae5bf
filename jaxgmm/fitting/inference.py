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
from jaxgmm.fitting.data.rows import Rows, like, rows_for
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


def _ready(model: GMM, host: GMM | None, rows: Rows) -> tuple[bool, GMM, Any, Any]:
    """Whether to compile, and the model, rows and weights for that route."""
    if host is None or isinstance(rows.x, Array) or compiles_scoring(host, len(rows.x)):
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
    function: Callable[[GMM, Array], Array], model: Models, x: Any, sound: Callable[[Any], Any] | None = None
) -> Any:
    """Where ``sound`` tells a bad row by its answer, the rows are searched only once there is a fault."""
    models = as_models(model)
    host = validation.check_model(models)
    rows = rows_for(models, x, None, may_be_empty=True, checked=sound is None)
    compiles, ready, padded, _ = _ready(models, host, rows)
    values = call(function, compiles, ready, padded)
    if len(padded) != len(rows.x):
        kept = (slice(None),) * (models.weights.ndim - 1) + (slice(len(rows.x)),)
        values = values[kept] if is_traced(values) else np.asarray(values)[kept]
    if is_traced(values):
        rows_for(models, x, None, may_be_empty=True)
    elif sound is not None and not sound(np.asarray(values)).all():
        rows_for(models, x, None)
        finite(np.nan, models)
    return like(models, values)


@keeps_float64
def log_prob(model: Models, x: Any) -> Array:
    """(N,) each row's log-density; for a stack or a list of models, (S, N)."""
    return _per_row(densities.log_prob, model, x, np.isfinite)


@keeps_float64
def component_log_probs(model: Models, x: Any) -> Array:
    """(N, K) the log of each component's weight times its density."""
    return _per_row(densities.component_log_probs, model, x)


@keeps_float64
def responsibilities(model: Models, x: Any) -> Array:
    """(N, K) the probability that each row came from each component."""
    return _per_row(densities.responsibilities, model, x, lambda shares: np.isfinite(shares[..., 0]))


@keeps_float64
def predict(model: Models, x: Any) -> Array:
    """(N,) each row's likeliest component."""
    return _per_row(densities.predict, model, x, lambda labels: labels >= 0)


@keeps_float64
def sample(key: Any, model: GMM, n: int, *, labels: bool = False) -> Any:
    """(n, D) rows drawn from the model; with ``labels``, also the component that each came from."""
    host, words = validation.check_model(model, single=True), validation.as_key_words(key)
    n = validation.as_count(n, "n", 0)
    compiles = host is None or is_traced(words) or compiles_scoring(host, n, fused=False)
    drawn = call(densities.sample, compiles, words, unnamed(model) if compiles else host, options=(n,))
    return like(model, drawn if labels else drawn[0])


@keeps_float64
def e_step(model: GMM, x: Any, weights: Any = None, moments: str | None = None) -> Stats:
    """The statistics of ``x`` under a model, or under each of a stack, from one blocked pass.

    ``moments`` is "diagonal", "scatter" (for ``principal_axes``) or "full"; by default, the family's need.
    """
    host = validation.check_model(model)
    rows = rows_for(model, x, weights, may_be_empty=True)
    sums = call(expectation.e_step, *_ready(model, host, rows), options=(moments,)).sums
    finite(sums.total_log_likelihood, model)
    return Stats(model, *like(model, sums))


def _evaluate(models: GMM, x: Any, weights: Any) -> tuple[Any, Rows]:
    host = validation.check_model(models, "models")
    rows = rows_for(models, x, weights)
    return finite(call(expectation.evaluate_population, *_ready(models, host, rows)), models), rows


@keeps_float64
def evaluate_population(models: Models, x: Any, weights: Any = None) -> Array:
    """(P,) each model's mean log-likelihood, from one pass."""
    stacked = as_models(models)
    return like(stacked, _evaluate(stacked, x, weights)[0])


def penalised(criterion: str, model: GMM, log_likelihood: Any, rows: Any) -> Any:
    """BIC or AIC from a mean log-likelihood. A stack's padding is not counted as parameters."""
    if not is_traced(rows) and rows < 1.001:
        raise ValueError(
            f"{criterion} counts weights as rows, and these sum to {rows:g}; scale them to the rows"
        )
    used = ((model.weights if is_traced(model) else np.asarray(model.weights)) > 0).sum(-1)
    parameters = model.family.free_parameters(used, model.num_dimensions)
    cost = 2 if criterion == "aic" else jnp.log(rows) if is_traced(rows) else math.log(rows)
    if is_traced((log_likelihood, parameters, rows)):
        return cost * jnp.asarray(parameters, model.dtype) - 2 * rows * log_likelihood
    value = cost * parameters - 2 * rows * np.asarray(log_likelihood, np.float64)
    return value if value.ndim else float(value)


@keeps_float64
def _criterion(name: str, model: Models, x: Any, weights: Any) -> Any:
    models = as_models(model)
    likelihood, rows = _evaluate(models, x, weights)
    return penalised(name, models, likelihood, rows.total_weight)


def bic(model: Models, x: Any, weights: Any = None) -> Any:
    """The Bayesian information criterion; lower is better. Weights count as repeats of their rows."""
    return _criterion("bic", model, x, weights)


def aic(model: Models, x: Any, weights: Any = None) -> Any:
    """Akaike's information criterion; lower is better. Weights count as repeats of their rows."""
    return _criterion("aic", model, x, weights)


def adapt(
    background: GMM, x: Any, relevance: float = 12.0, weights: Any = None, update: Sequence[str] = PARAMETERS
) -> GMM:
    """The background model moved towards ``x``, each component by ``count / (count + relevance)``.

    ``update`` names the parameters that may move: any of "means", "variances" and "weights".
    """
    validation.check_model(background, "background")
    if not is_traced(relevance) and not 0 <= relevance < math.inf:
        raise ValueError(f"relevance must be a finite number, zero or more; got {relevance}")
    stats = e_step(background, x, weights)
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
