"""Using a fitted model: the core's functions behind their checks, and those that are built on them."""

import math
from collections.abc import Sequence
from functools import partial, wraps
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgmm import boundary
from jaxgmm.boundary import Models, as_models
from jaxgmm.core import (
    conditioning,
    densities,
    distribution,
    geometry,
    population,
    projection,
    sampling,
    univariate,
)
from jaxgmm.core.columns import in_order, unnamed
from jaxgmm.core.e_step import e_step as unchecked_e_step
from jaxgmm.core.families import family_named
from jaxgmm.core.families.base import redundant_axes
from jaxgmm.core.m_step import PARAMETERS, map_step
from jaxgmm.core.model import GMM
from jaxgmm.data import validation
from jaxgmm.data.frames import Frame, collected, filled_cells
from jaxgmm.data.redundancy import Redundancy
from jaxgmm.data.rows import flattened, like, rows_for
from jaxgmm.data.tables import frame_columns, read_table
from jaxgmm.runtime.arrays import is_traced, namespace
from jaxgmm.runtime.dispatch import call, jitted, keeps_float64, to_host
from jaxgmm.runtime.routes import compiles_scoring


def _is_finite(values: Any) -> Any:
    return namespace(values).isfinite(values)


log_prob = boundary.per_row(densities.log_prob, _is_finite)
component_log_probs = boundary.per_row(densities.component_log_probs)
_responsibilities = boundary.per_row(densities.responsibilities, lambda values: _is_finite(values[..., 0]))
predict = boundary.per_row(densities.predict, lambda labels: labels >= 0)
e_step = boundary.over_rows(unchecked_e_step, may_be_empty=True)
evaluate_population = boundary.over_rows(population.evaluate_population, may_be_empty=False)
sample = boundary.sampling(sampling.sample)
marginal = boundary.of_columns(conditioning.marginal)
condition = boundary.of_columns(conditioning.condition)
column_variances = jitted()(geometry.column_variances)
_conditional_means = boundary.per_row(densities.conditional_means, _is_finite)


@wraps(densities.responsibilities)
def responsibilities(model: Models, x: Any, temperature: Any = 1.0, *, missing: bool = False) -> Array:
    if not is_traced(temperature):
        temperature = validation.as_positive(temperature, "temperature")
    if not is_traced(temperature) and temperature == 1:
        return _responsibilities(model, x, missing=missing)
    return _responsibilities(model, x, temperature, missing=missing)


@keeps_float64
def impute(model: GMM, x: Any) -> Any:
    r"""Replace each missing value by its conditional expectation, given the row's observed values.

    With observed columns o and missing columns m, that is

    .. math:: E[x_m \mid x_o] = \sum_k p(k \mid x_o)
        \left( \mu_{k,m} + \Sigma_{k,mo} \Sigma_{k,oo}^{-1} (x_o - \mu_{k,o}) \right).

    A whole column of NaN makes this Gaussian mixture regression.

    Args:
        model: one model.
        x: (N, D) rows, as an array or a DataFrame. NaN always marks a missing value here.

    Returns:
        The rows, with the observed values exactly as they were. A concrete array gives a NumPy array. A
        DataFrame gives one of its own library, with all its columns. An integer column with missing values
        becomes float64, unless that would alter a value.

    Example:
        >>> model = jaxgmm.GMM.from_covariances([1.0], [[0.0, 0.0]], [[[1.0, 0.5], [0.5, 1.0]]])
        >>> jaxgmm.impute(model, [[2.0, np.nan]]).round(3).tolist()
        [[2.0, 1.0]]

    References:
        Ghahramani and Jordan, "Supervised learning from incomplete data via an EM approach", 1994.
    """
    validation.check_model(model, single=True)
    x = collected(x)
    if flattened(model, x)[1] is not None:
        raise ValueError(f"x must have shape (rows, columns); got {np.shape(x)}. For one row, pass x[None]")
    expected = _conditional_means(model, x, missing=True)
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


@boundary.public(projection.project)
def project(model: GMM, *, covariance: str, rank: int | None = None) -> GMM:
    host = validation.check_model(model, single=True)
    rank = validation.as_rank(rank, model.num_dimensions)
    nearest_to = partial(projection.project, covariance=covariance, rank=rank)
    if host is None or model.family == family_named(covariance):
        return nearest_to(model)
    # As in a fit, constant columns take no part in the family's constraints.
    redundant = np.flatnonzero(redundant_axes(host))
    is_constant = ~Redundancy.of_model(host, redundant).slopes.any(0)
    if not 0 < is_constant.sum() < model.num_dimensions:
        return nearest_to(model)
    constants = Redundancy.of_model(host, redundant[is_constant])
    nearest = constants.restored(nearest_to(constants.removed(host)))
    return like(model, nearest.replace(columns=model.columns))


@boundary.public(distribution.moments)
def moments(model: Models) -> tuple[Array, Array]:
    models = as_models(model)
    validation.check_model(models)
    return distribution.moments(unnamed(models))


@boundary.public(distribution.kl_divergence)
def kl_divergence(key: Any, model: Models, other: Models, n: int = distribution.KL_ROWS) -> Array:
    model, other = as_models(model), as_models(other)
    validation.check_model(model)
    validation.check_model(other, "other")
    if other.num_dimensions != model.num_dimensions:
        raise ValueError(f"other has {other.num_dimensions} columns, but model has {model.num_dimensions}")
    if model.is_stack and other.is_stack and len(model.means) != len(other.means):
        raise ValueError(f"other is a stack of {len(other.means)}, but model is one of {len(model.means)}")
    words, n = validation.as_key_words(key), validation.as_count(n, "n")

    traced = is_traced((words, model, other))
    compiles = traced or compiles_scoring(model, n) or compiles_scoring(other, n)
    dtype = np.result_type(model.dtype, other.dtype)
    first, second = (own if traced else to_host(own) for own in (model, other))
    pair = [unnamed(own).astype(dtype) for own in (first, in_order(second, model.columns, "other"))]
    return like(model, call(distribution.kl_divergence, compiles, words, *pair, n=n))


@boundary.public(univariate.cdf)
def cdf(model: Models, values: Any) -> Array:
    models = _of_one_column(model)
    reals = _as_reals(values, "values", -math.inf, math.inf)
    return like(models, boundary.elementwise(univariate.cdf, 1, models, reals), Frame.of(values))


@keeps_float64
def quantile(model: Models, levels: Any) -> Array:
    r"""The inverse of :func:`cdf`, for a model of one column.

    It is found by bisection in the nearer tail. Between clusters so far apart that the CDF is flat to the
    dtype's range, it is the lowest value at that level. Its derivatives by the level p and the model's
    parameters :math:`\theta` follow from the implicit function theorem: with the CDF F and the density f,

    .. math:: \frac{\partial q}{\partial p} = \frac{1}{f(q)}, \quad
        \frac{\partial q}{\partial \theta} = -\frac{1}{f(q)} \frac{\partial F}{\partial \theta}(q).

    Args:
        model: one model, or a stack or list of S; the result then has a leading axis of S. :func:`marginal`
            gives a model of one column.
        levels: probabilities, of any shape. One outside [0, 1] is an error, or under ``jit`` gives NaN.

    Returns:
        The quantiles, in the shape of ``levels``. Those of 0 and 1 are infinite.

    Example:
        >>> model = jaxgmm.GMM([0.5, 0.5], [[0.0], [10.0]], [[1.0], [1.0]])
        >>> print(jaxgmm.quantile(model, [0.0125, 0.5, 0.75]))
        [-1.96  5.   10.  ]
    """
    models, levels = _of_one_column(model), _as_reals(levels, "levels", 0, 1)
    # The tail's probability is taken before any narrowing, which would round a level near 1 to 1.
    upper = levels > 0.5
    tails = namespace(levels).where(upper, 1 - levels, levels)
    return boundary.elementwise(univariate.tail_quantile, univariate.USUAL_BISECTIONS, models, tails, upper)


def _of_one_column(model: Models) -> GMM:
    models = as_models(model)
    validation.check_model(models)
    if (dims := models.num_dimensions) != 1:
        raise ValueError(f"model must have one column, not {dims}; use jaxgmm.marginal(model, column)")
    return models


def _as_reals(values: Any, name: str, lowest: float, highest: float) -> Any:
    """Floats of any shape. Unless they are traced, they are in float64 and within the bounds."""
    if is_traced(values):
        return jnp.asarray(values, jnp.result_type(float))
    array = validation.as_numbers(values, name).astype(np.float64)
    if not (valid := (array >= lowest) & (array <= highest)).all():
        index = np.argwhere(~valid)[0].tolist()
        place = f"{name}{index}" if index else name
        raise ValueError(f"{name} must lie in [{lowest}, {highest}]; {place} is {array[tuple(index)]}")
    return array


def check_counts_rows(criterion: str, rows: Any) -> None:
    """Refuse weights that were normalised to sum to 1, since a criterion takes their sum for N."""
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
    models, x = as_models(model), collected(x)
    likelihood = evaluate_population(models, x, weights, missing=missing)
    rows = rows_for(models, x, weights, checked=False, missing=missing)
    parameters = models.num_parameters
    if isinstance(model, list | tuple):  # a stack has one family, which may be wider than a model's own
        counts = [own.num_parameters for own in model]
        parameters = jnp.stack(counts) if is_traced(counts) else np.array(counts)
    return penalised(name, parameters, likelihood, rows.total_weight)


def bic(model: Models, x: Any, weights: Any = None, *, missing: bool = False) -> Any:
    r"""The Bayesian information criterion. Lower is better.

    With p free parameters, a total weight of N and the likelihood L, it is

    .. math:: \mathrm{BIC} = p \log N - 2 \log L.

    This is scikit-learn's sign, and the opposite of mclust's.

    Args:
        model: one model, or S of them as a list or a stack. In a list, each counts its own family's
            parameters.
        x: (N, D) rows, as an array or a DataFrame.
        weights: (N,) how many rows each counts as; by default 1. They must not be scaled to sum to 1.
        missing: whether NaNs are missing values.

    Returns:
        A number, or (S,) for several models.

    Example:
        >>> model = jaxgmm.GMM([1.0], [[0.0]], [[1.0]])
        >>> round(jaxgmm.bic(model, [[-1.0], [1.0]]), 2)
        7.06

    References:
        Schwarz, "Estimating the dimension of a model", 1978.
    """
    return _criterion("bic", model, x, weights, missing)


def aic(model: Models, x: Any, weights: Any = None, *, missing: bool = False) -> Any:
    r"""Akaike's information criterion. Lower is better.

    With p free parameters and the likelihood L, it is

    .. math:: \mathrm{AIC} = 2 p - 2 \log L.

    Args:
        model: one model, or S of them as a list or a stack. In a list, each counts its own family's
            parameters.
        x: (N, D) rows, as an array or a DataFrame.
        weights: (N,) how many rows each counts as; by default 1. They must not be scaled to sum to 1.
        missing: whether NaNs are missing values.

    Returns:
        A number, or (S,) for several models.

    Example:
        >>> model = jaxgmm.GMM([1.0], [[0.0]], [[1.0]])
        >>> round(jaxgmm.aic(model, [[-1.0], [1.0]]), 2)
        9.68

    References:
        Akaike, "A new look at the statistical model identification", 1974.
    """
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
    r"""Maximum a posteriori (MAP) adaptation of a background model to the rows.

    This is one :func:`e_step` and one :func:`map_step`. With occupancy :math:`N_k`, the rows' mean
    :math:`\bar x_k` under component k, and the relevance factor r, the adapted mean is

    .. math:: \hat\mu_k = \alpha_k \bar x_k + (1 - \alpha_k) \mu_k, \quad \alpha_k = \frac{N_k}{N_k + r}.

    Second moments and weights are interpolated by the same :math:`\alpha_k`, and the weights are normalised.

    Args:
        background: the prior model, such as a universal background model (UBM); or a stack of them.
        x: (N, D) rows, as an array or a DataFrame.
        relevance: the occupancy at which a component moves half-way to the data. Zero or more.
        weights: (N,) how much each row counts; by default 1.
        update: the parameters that may move: any of "means", "variances" and "weights"; by default all.
        missing: whether NaNs are missing values.

    Returns:
        The adapted model, with the background's family and order of components.

    Example:
        >>> background = jaxgmm.GMM([1.0], [[0.0]], [[1.0]])
        >>> adapted = jaxgmm.adapt(background, np.full((12, 1), 2.0), relevance=12, update=["means"])
        >>> adapted.means.round(3).tolist()
        [[1.0]]

    References:
        Reynolds, Quatieri and Dunn, "Speaker verification using adapted Gaussian mixture models", 2000.
    """
    validation.check_model(background, "background")
    if not is_traced(relevance) and not 0 <= relevance < math.inf:
        raise ValueError(f"relevance must be a finite number, zero or more; got {relevance}")
    stats = e_step(background, x, weights, missing=missing)
    if not is_traced(stats) and not np.asarray(stats.total_weight).all():
        raise ValueError("x has no rows with weight")
    return map_step(stats, relevance, update)
