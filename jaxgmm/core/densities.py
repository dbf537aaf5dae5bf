"""Densities, responsibilities and labels, row by row."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from jax import Array

from jaxgmm.core import kernel
from jaxgmm.core import missing as missing_values
from jaxgmm.core.e_step import kernel_or_portable
from jaxgmm.core.geometry import log_weights
from jaxgmm.core.model import GMM
from jaxgmm.core.parameterisations import Direct, Parameterisation, model_centre, normalise, with_cheapest
from jaxgmm.runtime.arrays import namespace, stop_gradient
from jaxgmm.runtime.blocks import Blocks
from jaxgmm.runtime.native import Job
from jaxgmm.runtime.shards import map_shards

Reduction = Callable[[Array], Array]  # from a block's (K, B) log joint densities to an array of B rows

FEWEST_KERNEL_ROWS = 8  # the kernel reads all of a model's axes before the first row


def log_prob(model: GMM, x: Any, *, missing: bool = False) -> Array:
    r"""Each row's log-density, :math:`\log \sum_k \pi_k N(x_n; \mu_k, \Sigma_k)`.

    Args:
        model: one model, or a stack or list of S; the result then has a leading axis of S.
        x: (..., D) rows, as an array or a DataFrame. For a model of one column, (N,) is N rows.
        missing: whether NaN cells are unobserved. The others are then scored by their marginal density.

    Returns:
        (...) log-densities.

    Example:
        >>> model = jaxgmm.GMM([0.5, 0.5], [[0.0], [2.0]], [[1.0], [1.0]])
        >>> print(jaxgmm.log_prob(model, [[1.0]]))
        [-1.4189]
    """

    def log_densities(log_joint: Array) -> Array:
        return normalise(log_joint)[2]

    return _for_each_row(Job.DENSITIES, log_densities, model, x, missing)


def component_log_probs(model: GMM, x: Any, *, missing: bool = False) -> Array:
    r"""The log joint density of each row and component, :math:`\log \pi_k N(x_n; \mu_k, \Sigma_k)`.

    Args:
        model: one model, or a stack or list of S; the result then has a leading axis of S.
        x: (..., D) rows, as an array or a DataFrame. For a model of one column, (N,) is N rows.
        missing: whether NaN cells are unobserved. The others are then scored by their marginal density.

    Returns:
        (..., K) log joint densities; minus infinity for a component without weight.

    Example:
        >>> model = jaxgmm.GMM([0.5, 0.5], [[0.0], [2.0]], [[1.0], [1.0]])
        >>> print(jaxgmm.component_log_probs(model, [[0.0]]))
        [[-1.6121 -3.6121]]
    """
    values = _for_each_row(Job.LOG_JOINT, lambda log_joint: log_joint.T, model, x, missing)
    return model.xp.where(log_weights(model)[..., None, :] == -math.inf, -math.inf, values)


def responsibilities(model: GMM, x: Any, temperature: Any = 1.0, *, missing: bool = False) -> Array:
    r"""The posterior probability that each row came from each component.

    .. math:: r_{nk} \propto \left( \pi_k N(x_n; \mu_k, \Sigma_k) \right)^{1 / T}

    With hundreds of columns these are nearly all 0 or 1. A temperature T above 1 gives soft memberships.

    Args:
        model: one model, or a stack or list of S; the result then has a leading axis of S.
        x: (..., D) rows, as an array or a DataFrame. For a model of one column, (N,) is N rows.
        temperature: T, a positive number. It changes no row's likeliest component.
        missing: whether NaN cells are unobserved. The others are then scored by their marginal density.

    Returns:
        (..., K) probabilities, which sum to 1 in each row.

    Example:
        >>> model = jaxgmm.GMM([0.5, 0.5], [[0.0], [2.0]], [[1.0], [1.0]])
        >>> print(jaxgmm.responsibilities(model, [[0.0]]))
        [[0.8808 0.1192]]
    """

    def softmax(log_joint: Array) -> Array:
        exponentials, totals, _ = normalise(log_joint)
        return (exponentials / totals[None]).T

    if isinstance(temperature, float) and temperature == 1:
        return _for_each_row(Job.RESPONSIBILITIES, softmax, model, x, missing)
    xp, log_joint = model.xp, component_log_probs(model, x, missing=missing)
    shifted = log_joint - stop_gradient(log_joint.max(-1, keepdims=True))
    # The inner `where` keeps the derivative by the temperature finite beside a component without weight.
    is_possible = shifted != -math.inf
    tempered = xp.where(is_possible, shifted, 0) / xp.maximum(
        xp.asarray(temperature, model.dtype), np.finfo(model.dtype).tiny
    )
    exponentials = xp.where(is_possible, xp.exp(tempered), 0)
    return exponentials / exponentials.sum(-1, keepdims=True)


def predict(model: GMM, x: Any, *, missing: bool = False) -> Array:
    """Each row's likeliest component.

    Args:
        model: one model, or a stack or list of S; the result then has a leading axis of S.
        x: (..., D) rows, as an array or a DataFrame. For a model of one column, (N,) is N rows.
        missing: whether NaN cells are unobserved. The others are then scored by their marginal density.

    Returns:
        (...) integer labels. A row that has no finite density is an error, or under ``jit`` gets -1.

    Example:
        >>> model = jaxgmm.GMM([0.5, 0.5], [[0.0], [2.0]], [[1.0], [1.0]])
        >>> print(jaxgmm.predict(model, [[0.5], [1.5]]))
        [0 1]
    """

    def labels(log_joint: Array) -> Array:
        finite = log_joint.max(0) > np.finfo(log_joint.dtype).min / 4
        likeliest = namespace(log_joint).where(finite, log_joint.argmax(0), -1)
        return likeliest.astype(log_joint.dtype)  # as the kernel gives them

    return _for_each_row(Job.LABELS, labels, model, x, missing).astype(np.int32)


def direct_log_prob(model: GMM, x: Array) -> Array:
    """``log_prob`` by direct differences alone. On a GPU it runs more slowly, but compiles sooner."""

    def portable(model: GMM, x: Array, blocks: Blocks) -> Array:
        direct = Direct(model, model_centre(model), None)
        return blocks.map(lambda rows: normalise(direct.log_joint(rows.T)[0])[2], x, direct.width)

    return map_shards(
        partial(kernel_or_portable, partial(kernel.for_each_row, Job.DENSITIES), portable), model, x
    )


def conditional_means(model: GMM, x: Array, *, missing: bool) -> Array:
    """(N, D) each row's expectation, given its observed cells."""
    return map_shards(missing_values.expectations, model, x) if missing else x


def _for_each_row(job: Job, reduce: Reduction, model: GMM, x: Array, missing: bool) -> Array:
    """``reduce`` of every row's log joint densities. ``job`` is the kernel's name for the same."""
    if missing and isinstance(x, np.ndarray):  # complete rows can take the kernel
        missing = bool(np.isnan(x).any())
    in_kernel = None if missing or len(x) < FEWEST_KERNEL_ROWS else partial(kernel.for_each_row, job)
    if missing:
        portable = partial(missing_values.for_each_row, lambda posterior: reduce(posterior.log_joint))
    else:
        portable = partial(_in_blocks, reduce)
    return map_shards(partial(kernel_or_portable, in_kernel, portable), model, x)


def _in_blocks(reduce: Reduction, model: GMM, x: Array, blocks: Blocks) -> Array:
    def run(parameterisation: Parameterisation) -> Array:
        def of_block(rows: Array) -> Array:
            log_joint, _ = parameterisation.log_joint(rows.T)
            return reduce(parameterisation.in_order(log_joint))

        return blocks.map(of_block, x, parameterisation.width)

    return with_cheapest(run, model, model_centre(model), None, len(x))
