"""Models from models: marginals and conditionals. Everything here takes stacks too.

They work on the covariances' square roots, since forming the matrices would square the condition number.
"""

from typing import Any

import numpy as np
from jax import Array

from jaxgmm.core.backend import matmul, stop_gradient
from jaxgmm.core.geometry import axes_of_root, for_each_component, inverse_axes, log_peaks
from jaxgmm.core.model import GMM, assemble


def _root(model: GMM, columns: Any) -> Array:
    """(K, M, M) upper-triangular U, where ``U.T @ U`` is the covariance of those columns. K is 1 if tied."""
    variances = model.variances[..., :1, :] if model.family.one_covariance else model.variances
    roots = model.xp.sqrt(variances)[..., None] * for_each_component(model, inverse_axes(model))
    return model.xp.linalg.qr(roots[..., columns])[1]


def _from_root(model: GMM, means: Array, root: Array) -> GMM:
    variances, axes = axes_of_root(root)
    if model.family.one_covariance:
        return assemble(
            model.weights, means, variances + model.xp.zeros_like(means), axes[..., 0, :, :], "tied"
        )
    return assemble(model.weights, means, variances, axes, "full")


def marginal(model: GMM, columns: tuple[int, ...]) -> GMM:
    kept = np.array(columns)
    if model.axes is not None:
        return _from_root(model, model.means[..., kept], _root(model, kept))
    # Equal volumes over all columns are not equal over some.
    family = "diag" if model.family.shape == "V" else model.covariance
    return assemble(model.weights, model.means[..., kept], model.variances[..., kept], None, family)


def condition(model: GMM, values: Array, columns: tuple[int, ...]) -> GMM:
    """``values`` has a leading axis for a stack, along which either may have a single entry."""
    xp, count = model.xp, len(columns)
    rest = tuple(column for column in range(model.num_dimensions) if column not in columns)
    offsets = values[..., None, :] - model.means[..., np.array(columns)]
    if model.axes is None:
        given, result = marginal(model, columns), marginal(model, rest)
        distances = (offsets**2 / given.variances).sum(-1)
    else:
        root = _root(model, np.array(columns + rest))
        given = _from_root(model, model.means[..., np.array(columns)], root[..., :count, :count])
        along = matmul(offsets[..., None, :], for_each_component(given, given.axes))  # type: ignore[arg-type]
        slopes = root[..., :count, count:] / root[..., :count, :count].diagonal(0, -2, -1)[..., None]
        result = _from_root(model, model.means[..., np.array(rest)], root[..., count:, count:])
        result = result.replace(means=result.means + matmul(along, slopes)[..., 0, :])
        distances = (along[..., 0, :] ** 2 / given.variances).sum(-1)
    log_joint = log_peaks(given) - distances / 2
    shares = xp.exp(log_joint - stop_gradient(log_joint.max(-1, keepdims=True)))
    shape = (*shares.shape, len(rest))
    axes = None if result.axes is None else xp.broadcast_to(result.axes, result.family.axes_shape(shape))
    means, variances = xp.broadcast_to(result.means, shape), xp.broadcast_to(result.variances, shape)
    return assemble(shares / shares.sum(-1, keepdims=True), means, variances, axes, result.covariance)
