"""Splitting a component, and giving an empty one a new place."""

from typing import Any

from jax import Array

from jaxgmm.core.geometry import from_axes, weighted_mean
from jaxgmm.core.model import GMM, components_of
from jaxgmm.runtime.arrays import any_in_batch, cond, vmap, while_loop
from jaxgmm.runtime.dispatch import jitted

EMPTY_WEIGHT = 1e-10
# In deviations. Small, so that the density, and with it the likelihood, hardly changes.
RESEED_OFFSET = 0.5


@jitted()
def split(model: GMM, source: Array | int, target: Array | int, offset: Array) -> GMM:
    """Replace components ``source`` and ``target`` by the two halves of ``source``.

    The halves lie at plus and minus ``offset``: (D,) deviations along the component's axes, each below 1.
    They narrow, where the family lets them, so that together they keep its variances.
    """
    xp = model.xp
    is_source = xp.arange(model.num_components) == source
    is_target = xp.arange(model.num_components) == target
    origin = xp.where(is_target, source, xp.arange(model.num_components))
    side = (is_target.astype(model.dtype) - is_source.astype(model.dtype))[:, None]
    weights = model.weights[origin] / (1 + xp.abs(side[:, 0]))
    copied = components_of(model, origin).replace(weights=weights / weights.sum())
    moves = side * xp.asarray(offset, model.dtype)[None]
    narrowing = moves**2 if model.family.shape == "V" else (moves**2).mean(1, keepdims=True)
    return copied.replace(
        means=copied.means + from_axes(copied, moves * xp.sqrt(copied.variances)),
        variances=copied.variances * (1 if model.family.volume == "E" else 1 - narrowing),
    )


@jitted()
def reseed(model: GMM) -> GMM:
    """The model with each empty component replaced by half of a heavy, wide one."""
    if model.is_stack:
        return cond(
            any_in_batch(model.weights.min() < EMPTY_WEIGHT), lambda: vmap(reseed, model), lambda: model
        )

    def fill_one(carry: tuple[GMM, Any]) -> tuple[GMM, Any]:
        model, filled = carry
        widths = model.variances / weighted_mean(model, model.variances)  # free of units
        source = (model.weights * widths.mean(1)).argmax()
        widest = (model.xp.arange(model.num_dimensions) == widths[source].argmax()).astype(model.dtype)
        return split(model, source, model.weights.argmin(), RESEED_OFFSET * widest), filled + 1

    def unfinished(carry: tuple[GMM, Any]) -> Array:
        return (carry[0].weights.min() < EMPTY_WEIGHT) & (carry[1] < model.num_components)

    return while_loop(unfinished, fill_one, (model, 0))[0]
