"""Drawing rows from a model, by ancestral sampling."""

import math
from functools import partial
from typing import Any, NoReturn

import jax
import numpy as np
from jax import Array

from jaxgmm.core.geometry import inverse_axes
from jaxgmm.core.model import GMM
from jaxgmm.runtime import random
from jaxgmm.runtime.arrays import grouped_matmul, is_traced, matmul, vmap


def sample(key: Any, model: GMM, n: tuple[int, ...], *, labels: bool = False) -> Any:
    """Draw rows from a model.

    The rows are reparameterised, so they have unbiased gradients by the means, variances, axes and loadings.
    The choice of a component is discrete, and a derivative by the weights is an error.

    Args:
        key: an integer or a JAX key.
        model: one model, or a stack or list of S. These draw independently, along a leading axis of S.
        n: the number of rows, or their shape. It is static under ``jit``.
        labels: whether to return each row's component too.

    Returns:
        (n, D) rows, or (..., D) for a shape; with ``labels``, a pair of those and the (n,) or (...)
        components.

    Example:
        >>> model = jaxgmm.GMM([0.5, 0.5], [[0.0], [2.0]], [[1.0], [1.0]])
        >>> jaxgmm.sample(0, model, 5).shape, jaxgmm.sample(0, [model, model], (4, 5)).shape
        ((5, 1), (2, 4, 5, 1))
    """
    if model.is_stack:
        return vmap(partial(sample, n=n, labels=labels), random.split(key, len(model.means)), model)
    component_key, noise_key = random.split(key)
    weights = _not_differentiated(model.weights) if is_traced(model) else model.weights
    cumulative = model.xp.cumsum(weights)
    draws = random.uniform(component_key, (math.prod(n),), model.dtype) * cumulative[-1]
    components = model.xp.searchsorted(cumulative, draws).astype(np.int32)

    rows = sample_components(noise_key, model, components).reshape(*n, model.num_dimensions)
    return (rows, components.reshape(n)) if labels else rows


def sample_components(key: Any, model: GMM, components: Array) -> Array:
    """(N, D) a row from each of the (N,) components."""
    dims = model.num_dimensions
    noise = random.normal(key, (len(components), dims + model.rank), model.dtype)
    residuals = noise[:, :dims] * model.xp.sqrt(model.variances).take(components, 0)
    if model.loadings is not None:
        residuals += grouped_matmul(noise[:, dims:], model.loadings.mT, components)
    elif model.family.own_axes:
        residuals = grouped_matmul(residuals, inverse_axes(model), components)
    elif model.axes is not None:
        residuals = matmul(residuals, inverse_axes(model))
    return model.means.take(components, 0) + residuals


@jax.custom_jvp
def _not_differentiated(weights: Array) -> Array:
    """Autodiff would give zero. The implicit gradient is unbiased, but mostly zero too for clusters apart."""
    return weights


@_not_differentiated.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> NoReturn:
    raise ValueError(
        "sample has no derivative by the weights, since it chooses components at random. Hold them fixed "
        "with model.replace(weights=jax.lax.stop_gradient(model.weights)); for their gradient, draw from "
        "each component and weight the results, as kl_divergence does"
    )
