"""Variance floors. A floor is one variance for each column; it clamps and never adds."""

from typing import Any

import numpy as np
from jax import Array

from jaxgmm.core.backend import namespace, stop_gradient
from jaxgmm.core.compilation import jitted
from jaxgmm.core.families import Family
from jaxgmm.core.model import GMM
from jaxgmm.core.spacing import Spacing, rounding_variances

# Of a column's variance. Low, because columns that are nearly dependent leave real directions this thin.
FLOOR_SHARE = 1e-9
CONSTANT_COLUMN_FLOOR = 1e-6
AT_THE_FLOOR = 0.98  # the floor's share of a variance that it holds up


def default_floor(family: Family, variances: Any, spacing: Spacing) -> Any:
    """(D,) the variance of each column's rounding. It follows the data alone, so all fits of them compare.

    Where there is no rounding to speak of, it is a share of the column's variance; but less than that of any
    few neighbouring values, so that it cannot swamp tight clusters that lie far apart.
    """
    xp, varies = namespace(variances), variances > 0
    least = xp.where(
        varies, xp.minimum(FLOOR_SHARE * variances, spacing.windows**2 / 48), CONSTANT_COLUMN_FLOOR
    )
    floor = xp.maximum(rounding_variances(spacing.steps, variances), least)
    if family.equal_over == "column":  # it can collapse only in every column at once
        return xp.minimum(floor, xp.where(varies, floor, np.inf).min())
    return floor


def resolved_floor(model: GMM, floor: Array | float | None) -> Array:
    """(K, D) ``floor``, raised to what the dtype resolves at each mean."""
    xp, limits = model.xp, np.finfo(model.dtype)
    resolution = xp.maximum(stop_gradient(limits.eps * model.means) ** 2, limits.tiny / limits.eps)
    if floor is None:
        return resolution
    lowest = xp.asarray(floor, model.dtype)
    if lowest.ndim == resolution.ndim - 1:  # a stack's members may each have their own
        return xp.maximum(resolution, lowest[..., None, :])
    return xp.maximum(resolution, xp.broadcast_to(lowest, resolution.shape))


@jitted()
def clamp(model: GMM, floor: Array | float | None = None) -> GMM:
    """The model with no variance below ``floor``: a number, or one for each column.

    ``tied`` and ``full`` covariances are held above the floor in every direction; the other families along
    their axes. No variance is left below what the dtype resolves at its mean.
    """
    return model.family.clamp(model, resolved_floor(model, floor))


@jitted()
def floored_directions(model: GMM, floor: Array) -> Array:
    """(K,) in how many directions each component lies at the floor, or at the limit of its dtype."""
    return (model.family.floor_shares(model, resolved_floor(model, floor)) >= AT_THE_FLOOR).sum(-1)
