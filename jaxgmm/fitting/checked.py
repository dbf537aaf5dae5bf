"""The core's functions as users call them.

Concrete input is checked as ``fit`` checks it, and padded so that many lengths share few compilations.
Traced input goes straight through, so each function stays pure under ``jit``, ``vmap`` and ``grad``.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgmm.core import axes as core_axes
from jaxgmm.core import densities, expectation, starts
from jaxgmm.core.columns import unnamed
from jaxgmm.core.maximisation import PARAMETERS, map_step
from jaxgmm.core.model import GMM, free_parameters
from jaxgmm.core.populations import stack
from jaxgmm.core.precision import is_traced, keeps_float64
from jaxgmm.core.spacing import traced_spacing
from jaxgmm.core.statistics import Stats
from jaxgmm.fitting import inputs
from jaxgmm.fitting.audits import in_enough_precision
from jaxgmm.fitting.hosts import Cluster
from jaxgmm.fitting.jobs import FLOAT64, Job
from jaxgmm.fitting.padding import COARSE_LIMIT, pad, padded_length
from jaxgmm.fitting.plans import make_plan
from jaxgmm.fitting.sources import ArraySource
from jaxgmm.fitting.tables import read_table
from jaxgmm.protocols import Trainer

Models = GMM | Sequence[GMM]

_all_finite = jax.jit(lambda x: jnp.isfinite(x).all())


def as_models(models: Models, name: str = "models") -> GMM:
    models = stack(models) if isinstance(models, list | tuple) else models
    inputs.check_model(models, name)
    assert isinstance(models, GMM)
    return models


def _is_ready(model: GMM, x: Any) -> bool:
    """A long array on a device stays there: a trip to the host would cost more than the pass."""
    if not (isinstance(x, Array) and x.ndim == 2 and len(x) > COARSE_LIMIT and x.dtype == model.dtype):
        return False
    if len(x.devices()) > 1:  # blocks cannot be cut from a sharded axis
        return False
    inputs.check_table_shape(x.shape, "x", model.num_dimensions)
    with jax.core.eval_context():  # even inside a caller's trace, these rows are concrete
        return bool(_all_finite(x))


def prepared(
    model: GMM,
    x: Any,
    weights: Any,
    names: tuple[str, str] = ("x", "weights"),
    growth: int = 4,
    may_be_empty: bool = False,
) -> tuple[Any, Any, int]:
    """Rows and weights for compiled code, and how many of the rows are the caller's."""
    if is_traced((x, weights)):
        x = expectation.rows_for(model, x)
        return x, expectation.weights_for(x, weights), len(x)
    ready = _is_ready(model, x)
    if not ready:
        table = read_table(x, names[0], model.num_dimensions, model.columns)
        table.check_finite()
        x = table.rows
    weights = inputs.as_weights(weights, len(x), names[1])
    if not may_be_empty and not total_weight(x, weights):
        raise ValueError(f"{names[0]} has no rows with weight")
    if weights is not None and 0 < weights.max(initial=0) < np.finfo(model.dtype).tiny ** 0.5:
        raise ValueError(f"{names[1]} are too small for {model.dtype}; scale them up")
    if ready:
        return x, np.ones(len(x), model.dtype) if weights is None else weights.astype(model.dtype), len(x)
    return *pad(x, weights, padded_length(len(x), growth), model.dtype), len(x)


def total_weight(x: Any, weights: Any) -> Any:
    if weights is None:
        return len(x)
    return weights.sum() if is_traced(weights) else np.asarray(weights, np.float64).sum()


def finite(values: Any, model: GMM, name: str = "x") -> Any:
    """Finite input gives a non-finite likelihood only by overflow."""
    if not is_traced(values) and not np.isfinite(values).all():
        raise ValueError(
            f"{name}, or its weights, lie too far from the model for {model.dtype} to hold the likelihood; "
            "check the units, or use model.astype('float64')"
        )
    return values


def _per_row(function: Callable[[GMM, Array], Array], model: GMM, x: Any) -> Array:
    rows, _, count = prepared(model, x, None, may_be_empty=True)
    values, kept = function(unnamed(model), rows), (slice(None),) * (model.weights.ndim - 1) + (slice(count),)
    if is_traced(values):
        return values[kept]
    return values if count == len(rows) else jax.device_put(np.asarray(values)[kept])


@keeps_float64
def log_prob(model: Models, x: Any) -> Array:
    """(N,) each row's log-density; for a stack or a list of models, (S, N)."""
    model = as_models(model, "model")
    return finite(_per_row(densities.log_prob, model, x), model)


@keeps_float64
def component_log_probs(model: Models, x: Any) -> Array:
    """(N, K) the log of each component's weight times its density."""
    return _per_row(densities.component_log_probs, as_models(model, "model"), x)


@keeps_float64
def responsibilities(model: Models, x: Any) -> Array:
    """(N, K) the probability that each row came from each component."""
    model = as_models(model, "model")
    return finite(_per_row(densities.responsibilities, model, x), model)


@keeps_float64
def predict(model: Models, x: Any) -> Array:
    """(N,) each row's likeliest component."""
    model = as_models(model, "model")
    labels = _per_row(densities.predict, model, x)
    finite(labels if is_traced(labels) else np.where(np.asarray(labels) < 0, np.nan, 0), model)
    return labels


@keeps_float64
def sample(key: Any, model: GMM, n: int, *, labels: bool = False) -> Any:
    """(n, D) rows drawn from the model; with ``labels``, also the component that each came from."""
    inputs.check_model(model, single=True)
    drawn = densities.sample(inputs.as_key(key), unnamed(model), inputs.as_count(n, "n", 0))
    return drawn if labels else drawn[0]


@keeps_float64
def e_step(model: GMM, x: Any, weights: Any = None, moments: str | None = None) -> Stats:
    """The statistics of ``x`` under a model, or under each of a stack, from one blocked pass.

    ``moments`` is "diagonal", "scatter" (for ``principal_axes``) or "full"; by default, the family's need.
    """
    inputs.check_model(model)
    stats = expectation.e_step(unnamed(model), *prepared(model, x, weights, may_be_empty=True)[:2], moments)
    finite(stats.total_log_likelihood, model)
    return stats.replace(model=model)


@keeps_float64
def evaluate_population(models: Models, x: Any, weights: Any = None) -> Array:
    """(P,) each model's mean log-likelihood, by ``vmap``."""
    models = as_models(models)
    return finite(expectation.evaluate_population(unnamed(models), *prepared(models, x, weights)[:2]), models)


def penalised(criterion: str, model: GMM, log_likelihood: Any, rows: Any) -> Any:
    """BIC or AIC from a mean log-likelihood. A stack's padding is not counted as parameters."""
    if not is_traced(rows) and rows < 1.001:
        raise ValueError(
            f"{criterion} counts weights as rows, and these sum to {rows:g}; scale them to the rows"
        )
    used = ((model.weights if is_traced(model) else np.asarray(model.weights)) > 0).sum(-1)
    parameters = free_parameters(model.covariance, used, model.num_dimensions)
    cost = 2 if criterion == "aic" else jnp.log(rows) if is_traced(rows) else math.log(rows)
    if is_traced((log_likelihood, parameters, rows)):
        return cost * parameters - 2 * rows * log_likelihood
    value = cost * parameters - 2 * rows * np.asarray(log_likelihood, np.float64)
    return value if value.ndim else float(value)


def _criterion(name: str, model: Models, x: Any, weights: Any) -> Any:
    model = as_models(model, "model")
    return penalised(name, model, evaluate_population(model, x, weights), total_weight(x, weights))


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
    inputs.check_model(background, "background")
    if not is_traced(relevance) and not 0 <= relevance < math.inf:
        raise ValueError(f"relevance must be a finite number, zero or more; got {relevance}")
    stats = e_step(background, x, weights)
    if not is_traced(stats) and not np.all(stats.total_weight):
        raise ValueError("x has no rows with weight")
    return map_step(stats, relevance, update)


def rotate(model: GMM, axes: Any) -> GMM:
    """The ``common-axes`` model along these orthogonal (D, D) axes.

    Means stay where they are. Each component's variances become those that it has along the new axes.
    """
    rotated = core_axes.rotate(model, axes)
    if not is_traced(axes):
        inputs.check_orthogonal(np.asarray(axes), "axes")
    return rotated


def start(
    key: Any, x: Any, k: int, method: str = "k-means++", covariance: str = "diag", weights: Any = None
) -> GMM:
    """A starting model, by "k-means++" or "lbg": the one that ``fit`` would begin with.

    Concrete rows are first thinned to a weighted sample of a few thousand. Traced rows are all used.
    """
    if is_traced((key, x, weights)):
        x = jnp.asarray(x)
        x = x.reshape(len(x), -1).astype(x.dtype if x.dtype == FLOAT64 else jnp.float32)
        weights = expectation.weights_for(x, weights)
        steps = traced_spacing(x, weights).steps
        return starts.start(inputs.as_key(key), x, weights, steps, k, method, covariance)
    starts.check_method(method)
    plan = make_plan(k, trainer=Trainer(), covariance=covariance, start=method, key=key)
    job, x64 = Job.of(plan, ArraySource.of(x, weights), Cluster()), jax.enable_x64.value
    with jax.core.eval_context():  # even inside a caller's trace, these rows are concrete
        job = in_enough_precision(job, job.starts[0])
        model = job.starts[0].replace(columns=job.columns)
    return model if job.dtype == FLOAT64 and not x64 else jax.device_put(model)
