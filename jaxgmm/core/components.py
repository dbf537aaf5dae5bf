"""Splitting a component, and giving an empty one a new place."""

from typing import Any

from jax import Array

from jaxgmm.core.geometry import from_axes, times_each, weighted_mean
from jaxgmm.core.model import GMM, components_of
from jaxgmm.runtime.arrays import any_in_batch, cond, vmap, while_loop
from jaxgmm.runtime.dispatch import jitted
from jaxgmm.runtime.linalg import outer

EMPTY_WEIGHT = 1e-10
# In standard deviations. Small, so that the density, and with it the likelihood, hardly changes.
RESEED_OFFSET = 0.5
LONGEST_OFFSET = 0.8  # the means of a Gaussian's two halves


@jitted()
def split(model: GMM, source: Array | int, target: Array | int, offset: Array) -> GMM:
    """Replace two components by the two halves of one of them.

    Where the family allows, the halves narrow, so that together they keep the source's variances.

    Args:
        model: a single model.
        source: the component to halve.
        target: the component that the second half replaces.
        offset: (D,) how far each half moves along the source's axes, in standard deviations below 1.

    Returns:
        A model of the same size and family.

    Example:
        >>> model = jaxgmm.GMM([1.0, 0.0], [[0.0], [9.0]], [[4.0], [1.0]])
        >>> jaxgmm.split(model, 0, 1, np.array([0.5])).means.tolist()
        [[-1.0], [1.0]]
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
    halves = copied.replace(
        means=copied.means + from_axes(copied, moves * xp.sqrt(copied.variances)),
        variances=copied.variances * (1 if model.family.volume == "E" else 1 - narrowing),
    )
    return halves if model.loadings is None else _parted_along_factors(halves, moves)


def _parted_along_factors(model: GMM, moves: Array) -> GMM:
    """Most of a low-rank component's width is in its factors, so the halves part along those too."""
    assert model.loadings is not None
    xp, directions = model.xp, times_each(moves * model.variances**-0.5, model.loadings)
    squares = (directions**2).sum(-1, keepdims=True)
    directions = directions * xp.where(squares > 0, squares, 1) ** -0.5
    lengths = xp.minimum(xp.sqrt((moves**2).sum(-1, keepdims=True)), LONGEST_OFFSET)
    along = times_each(directions, model.loadings.mT)
    narrowed = model.loadings - outer((1 - xp.sqrt(1 - lengths**2)) * along, directions)
    return model.replace(means=model.means + lengths * along, loadings=narrowed)


@jitted()
def reseed(model: GMM) -> GMM:
    """Replace each component that has no weight by half of a heavy, wide one.

    Args:
        model: one model, or a stack.

    Returns:
        A model of the same size and family, with nearly the same density.

    Example:
        >>> model = jaxgmm.GMM([1.0, 0.0], [[0.0], [9.0]], [[4.0], [1.0]])
        >>> jaxgmm.reseed(model).weights.tolist()
        [0.5, 0.5]
    """
    model = model.replace(weights=model.weights)  # the loop carries weights, not log-weights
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
