"""Splitting a component, and giving an empty one a new place."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgmm.core.geometry import from_axes
from jaxgmm.core.model import GMM
from jaxgmm.core.precision import jitted

EMPTY_WEIGHT = 1e-10
# In deviations. Small, so that the density, and with it the likelihood, hardly changes.
RESEED_OFFSET = 0.5


@jitted()
def split(model: GMM, source: Array | int, target: Array | int, offset: Array) -> GMM:
    """Replace components ``source`` and ``target`` by the two halves of ``source``.

    The halves lie at plus and minus ``offset``: (D,) deviations along the component's axes, each below 1.
    They narrow, where the family lets them, so that together they keep its variances.
    """
    is_source = jnp.arange(model.num_components) == source
    is_target = jnp.arange(model.num_components) == target
    origin = jnp.where(is_target, source, jnp.arange(model.num_components))
    side = (is_target.astype(model.dtype) - is_source.astype(model.dtype))[:, None]
    weights = model.weights[origin] / (1 + jnp.abs(side[:, 0]))
    copied = model.replace(
        weights=weights / weights.sum(),
        variances=model.variances[origin],
        axes=model.axes[origin] if model.axes is not None and model.covariance == "full" else model.axes,
    )
    moves = side * offset[None]
    narrowing = (moves**2).mean(1, keepdims=True) if model.covariance == "spherical" else moves**2
    return copied.replace(
        means=model.means[origin] + from_axes(copied, moves * jnp.sqrt(copied.variances)),
        variances=copied.variances * (1 if model.covariance == "tied" else 1 - narrowing),
    )


def relative_variances(model: GMM) -> Array:
    """(K, D) variances over their weighted mean, which makes them free of units."""
    return model.variances / (model.weights[:, None] * model.variances).sum(0, keepdims=True)


@jitted()
def reseed(model: GMM) -> GMM:
    """The model with each empty component replaced by half of a heavy, wide one."""
    if model.is_stack:
        return jax.vmap(reseed)(model)

    def fill_one(model: GMM) -> GMM:
        widths = relative_variances(model)
        source = jnp.argmax(model.weights * widths.mean(1))
        widest = jax.nn.one_hot(jnp.argmax(widths[source]), model.num_dimensions, dtype=model.dtype)
        return split(model, source, jnp.argmin(model.weights), RESEED_OFFSET * widest)

    def unfinished(carry: tuple[GMM, Array]) -> Array:
        return (carry[0].weights.min() < EMPTY_WEIGHT) & (carry[1] < model.num_components)

    return lax.while_loop(
        unfinished, lambda carry: (fill_one(carry[0]), carry[1] + 1), (model, jnp.array(0))
    )[0]
