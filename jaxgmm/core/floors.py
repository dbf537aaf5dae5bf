"""Variance floors. A floor is one variance for each column; it clamps and never adds."""

from typing import Any

import numpy as np
from jax import Array

from jaxgmm.core.backend import stop_gradient
from jaxgmm.core.compilation import jitted
from jaxgmm.core.geometry import times_each, weighted_mean
from jaxgmm.core.model import GMM
from jaxgmm.core.spacing import Spacing, rounding_variances

FLOOR_SHARE = 1e-6
AT_THE_FLOOR = 0.98  # the floor's share of a variance that it holds up


def default_floor(start: GMM, data_variances: Any, spacing: Spacing) -> Any:
    """(D,) the variance of each column's rounding, and at least a share of the start's pooled variance.

    A share of the overall spread would swamp tight clusters. It is precisions that are pooled, so the
    tightest components and directions decide.
    """
    xp, precisions, varies = start.xp, 1 / start.variances, data_variances > 0
    if start.axes is not None:
        precisions = times_each(precisions, start.axes.mT**2)
    pooled = 1 / weighted_mean(start, precisions)[0]
    # A start that is wider than the data says nothing about the clusters in it, and may miss a tight one.
    share = xp.minimum(FLOOR_SHARE * xp.minimum(pooled, data_variances), spacing.windows**2 / 48)
    floor = xp.maximum(
        rounding_variances(spacing.steps, data_variances), xp.where(varies, share, FLOOR_SHARE)
    )
    if start.family.equal_over == "column":  # it can collapse only in every column at once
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
