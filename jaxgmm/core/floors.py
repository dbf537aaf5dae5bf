"""Variance floors, which keep estimates finite. A floor clamps and never adds."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxgmm.core.families import Family
from jaxgmm.core.families.base import REDUNDANT_VARIANCE
from jaxgmm.core.geometry import column_variances
from jaxgmm.core.model import GMM
from jaxgmm.core.spacing import Spacing, rounding_variances
from jaxgmm.runtime.arrays import any_in_batch, cond, namespace, stop_gradient
from jaxgmm.runtime.dispatch import jitted

# Of a column's variance. Low, because columns that are nearly dependent leave real directions this thin.
RELATIVE_FLOOR = 1e-9
AT_THE_FLOOR = 0.98  # the floor's fraction of a variance that it holds up


class Floors(NamedTuple):
    """A fit's two floors.

    Attributes:
        directions: (D,) every covariance is at least the diagonal matrix of these, in every direction.
        columns: (K, D) each component's marginal variances are at least these. That leaves alone a
            covariance that is thin only across its columns, as a flag's is with an outcome that it explains.
    """

    directions: Any
    columns: Any

    @classmethod
    def given(cls, floor: Any, k: int) -> "Floors":
        """For a caller's own (D,) floor, which holds in every direction."""
        return cls(floor, namespace(floor).zeros((k, len(floor)), floor.dtype))

    @property
    def least_variances(self) -> Any:
        """(D,) that any component may have in each column."""
        return namespace(self.directions).maximum(self.directions, self.columns.min(-2))


def constant_variances(variances: Any) -> Any:
    """What a model gives columns that count as constant: wide enough to hide any noise that they have."""
    return namespace(variances).maximum(REDUNDANT_VARIANCE, 100 * variances)


def negligible_variances(variances: Any, spacing: Spacing) -> Any:
    """(D,) a fraction of each column's variance, and less than that of any few neighbouring values.

    The second limit keeps it from swamping tight clusters that lie far apart.
    """
    return namespace(variances).minimum(RELATIVE_FLOOR * variances, spacing.windows**2 / 48)


def default_floors(family: Family, k: int, variances: Any, constant: Any, spacing: Spacing) -> Floors:
    """The variance of each column's rounding for its own variance, and a negligible floor otherwise."""
    xp = namespace(variances)
    directions = xp.where(constant, constant_variances(variances), negligible_variances(variances, spacing))
    columns = xp.maximum(rounding_variances(spacing.resolutions, variances), directions)
    if family.equal_over == "column":  # it can degenerate only in every column at once
        directions = xp.minimum(directions, xp.where(constant, np.inf, directions).min())
        columns = xp.minimum(columns, xp.where(constant, np.inf, columns).min())
    columns = xp.where(columns > directions, columns, 0)  # zeros spare the M-step a check
    return Floors(directions, xp.broadcast_to(columns, (k, len(columns))))


def resolved_floor(model: GMM, floor: Array | float | None) -> Array:
    """(K, D) ``floor``, raised to what the dtype resolves at each mean."""
    xp, limits = model.xp, np.finfo(model.dtype)
    resolution = xp.maximum(stop_gradient(limits.eps * model.means) ** 2, limits.tiny / limits.eps)
    if floor is None:
        return resolution
    lowest = xp.asarray(floor, model.dtype)
    if lowest.ndim == resolution.ndim - 1:  # a stack's members may each have their own
        lowest = lowest[..., None, :]
    return xp.maximum(resolution, lowest[(None,) * (resolution.ndim - lowest.ndim)])


@jitted()
def clamp(model: GMM, floor: Array | float | None = None) -> GMM:
    """Hold a model's variances above a floor, within its family.

    ``tied``, ``VEE``, ``EVV`` and ``full`` covariances are held above it in every direction, a ``low-rank``
    one by its noise, and the others along their axes. No variance is left below what the dtype resolves at
    its mean.

    Args:
        model: one model, or a stack.
        floor: the least variance: a number, or (D,).

    Returns:
        The nearest model that keeps to the floor.

    Example:
        >>> jaxgmm.clamp(jaxgmm.GMM([1.0], [[0.0, 0.0]], [[0.1, 2.0]]), 0.5).variances.tolist()
        [[0.5, 2.0]]
    """
    return model.family.clamp(model, resolved_floor(model, floor))


def admissible(model: GMM, floors: Floors) -> GMM:
    """A trainer's model or stack as a true mixture above the floors, so that likelihoods compare."""
    model = model.replace(weights=model.weights / model.weights.sum(-1, keepdims=True))
    floor = floors.directions[None]
    if model.is_diagonal:  # otherwise only the M-step can hold a column's variance up
        floor = model.xp.maximum(floor, floors.columns)
    return model.family.clamp(model, resolved_floor(model, floor[None] if model.is_stack else floor))


@jitted()
def at_column_floor(model: GMM, floors: Floors) -> Array:
    """(K, D) whether each marginal variance lies at the floor of its column."""
    nowhere = model.xp.zeros(model.means.shape, bool)

    def compared() -> Array:
        return floors.columns >= AT_THE_FLOOR * column_variances(model)

    return cond(any_in_batch((floors.columns > 0).any()), compared, lambda: nowhere)


@jitted()
def floored_directions(model: GMM, floors: Floors) -> Array:
    """(K,) in how many directions each component lies at a floor, or at the limit of its dtype."""
    lowest = resolved_floor(model, floors.directions)
    if model.is_diagonal:
        lowest = model.xp.maximum(lowest, floors.columns)
    directions = (model.family.floor_ratios(model, lowest) >= AT_THE_FLOOR).sum(-1)
    return model.xp.maximum(directions, at_column_floor(model, floors).sum(-1))
