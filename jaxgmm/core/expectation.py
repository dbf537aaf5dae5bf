"""The E-step, for one model or a population."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxgmm.core import native, portable
from jaxgmm.core.model import GMM, check_shapes
from jaxgmm.core.shards import add_shards
from jaxgmm.core.statistics import Stats, Sums, resolve_moments


def rows_for(model: GMM, x: Array) -> Array:
    """``x`` as (N, D) in the model's dtype. Shapes are known while tracing, so this check is always made."""
    x = jnp.asarray(x, model.dtype)
    x = x[:, None] if x.ndim == 1 and model.num_dimensions == 1 else x
    if x.ndim != 2 or x.shape[1] != model.num_dimensions:
        raise ValueError(f"x must have shape (rows, {model.num_dimensions}) for this model; got {x.shape}")
    return x


def weights_for(x: Array, weights: Array | None) -> Array:
    weights = jnp.ones(len(x), x.dtype) if weights is None else jnp.asarray(weights, x.dtype)
    if weights.shape != x.shape[:1]:
        raise ValueError(f"weights must have one entry for each of the {len(x)} rows; got {weights.shape}")
    return weights


def measure(model: GMM, x: Array, weights: Array, moments: str | None, copies: int = 1) -> Sums:
    """One pass, by the fastest route. ``copies`` counts the members of any ``vmap`` around the call."""
    if model.is_stack:
        copies *= len(model.weights)
        if len(model.weights) == 1:  # spares vmap's tracing time
            return jax.tree.map(lambda leaf: leaf[None], measure(model[0], x, weights, moments, copies))
        return jax.vmap(lambda member: measure(member, x, weights, moments, copies))(model)
    check_shapes(model)
    elsewhere = partial(portable.sums, moments=moments, copies=copies)
    if not native.serves(model.dtype):
        return elsewhere(model, x, weights)
    return native.on_cpu(partial(native.sums, moments=moments), elsewhere, model, x, weights)


@partial(jax.jit, static_argnames="moments")
def e_step(model: GMM, x: Array, weights: Array | None = None, moments: str | None = None) -> Stats:
    x = rows_for(model, x)
    sums = partial(measure, moments=resolve_moments(model, moments))
    return Stats(model, *add_shards(sums, model, x, weights_for(x, weights)))


@jax.jit
def evaluate_population(models: GMM, x: Array, weights: Array | None = None) -> Array:
    x = rows_for(models, x)
    sums = add_shards(partial(measure, moments=None), models, x, weights_for(x, weights))
    return sums.total_log_likelihood / sums.total_weight
