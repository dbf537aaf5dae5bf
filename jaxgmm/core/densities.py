"""Row-by-row questions to a model, and drawing rows from it."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgmm.core import native, portable
from jaxgmm.core.blocks import block_rows
from jaxgmm.core.expectation import rows_for
from jaxgmm.core.geometry import inverse_axes
from jaxgmm.core.model import GMM
from jaxgmm.core.precision import matmul
from jaxgmm.core.shards import map_shards


def _for_each_model(function: Callable[[GMM, Array, int], Array], model: GMM, x: Array) -> Array:
    x, copies = rows_for(model, x), math.prod(model.weights.shape[:-1])

    def run(model: GMM, x: Array) -> Array:
        return jax.vmap(run, (0, None))(model, x) if model.is_stack else function(model, x, copies)

    return map_shards(run, model, x)


def _log_densities(model: GMM, x: Array, copies: int) -> Array:
    elsewhere = partial(portable.log_densities, copies=copies)
    if native.serves(model.dtype):
        return native.on_cpu(native.log_densities, elsewhere, model, x)
    return elsewhere(model, x)


@jax.jit
def log_prob(model: GMM, x: Array) -> Array:
    return _for_each_model(_log_densities, model, x)


@jax.jit
def component_log_probs(model: GMM, x: Array) -> Array:
    values = _for_each_model(partial(portable.for_each_row, jnp.transpose), model, x)
    return jnp.where(model.weights[..., None, :] == 0, -jnp.inf, values)


@jax.jit
def responsibilities(model: GMM, x: Array) -> Array:
    def normalise(log_joint: Array) -> Array:
        shares, totals, _ = portable.exponentiate(log_joint)
        return (shares / totals[None]).T

    return _for_each_model(partial(portable.for_each_row, normalise), model, x)


@jax.jit
def predict(model: GMM, x: Array) -> Array:
    """-1 for a row that has no finite density."""

    def likeliest(log_joint: Array) -> Array:
        return jnp.where(log_joint.max(0) > jnp.finfo(log_joint.dtype).min / 4, log_joint.argmax(0), -1)

    return _for_each_model(partial(portable.for_each_row, likeliest), model, x)


@partial(jax.jit, static_argnames="n")
def sample(key: Array, model: GMM, n: int) -> tuple[Array, Array]:
    """Rows, and the component that each came from."""
    label_key, noise_key = jax.random.split(key)
    labels = jax.random.choice(label_key, model.num_components, (n,), p=model.weights)
    dims = model.num_dimensions
    noise = jax.random.normal(noise_key, (n, dims), model.dtype) * jnp.sqrt(model.variances)[labels]
    if model.covariance == "full":
        inverse = inverse_axes(model)
        noise = lax.map(
            lambda row: matmul(row[0], inverse[row[1]]), (noise, labels), batch_size=block_rows(dims * dims)
        )
    elif model.axes is not None:
        noise = matmul(noise, inverse_axes(model))
    return model.means[labels] + noise, labels
