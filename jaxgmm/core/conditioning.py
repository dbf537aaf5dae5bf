"""Models from models: marginals and conditionals. Everything here takes stacks too.

They work on the covariances' square roots, since forming the matrices would square the condition number.
"""

from typing import Any

import numpy as np
from jax import Array

from jaxgmm.core.columns import Columns, Names, column_positions
from jaxgmm.core.factors import factor_basis, factors_and_distances, with_basis
from jaxgmm.core.geometry import covariance_roots, for_each_component, log_normalisers
from jaxgmm.core.model import GMM, assemble, from_root, normalised, with_log_weights
from jaxgmm.runtime.arrays import matmul, stop_gradient


def _root(model: GMM, columns: Any) -> Array:
    """(K, M, M) upper-triangular U, where ``U.T @ U`` is the covariance of those columns. K is 1 if tied."""
    return model.xp.linalg.qr(covariance_roots(model)[..., columns])[1]


def marginal(model: GMM, columns: Columns) -> GMM:
    """The mixture over some of the columns.

    Args:
        model: one model, or a stack.
        columns: names or positions, in the order wanted. They are static under ``jit``.

    Returns:
        A ``tied`` model for a ``tied`` one, and a ``full`` one for any other that has axes. A diagonal
        model stays diagonal, and a ``low-rank`` one keeps its rank.

    Example:
        >>> model = jaxgmm.GMM([1.0], [[1.0, 2.0]], [[1.0, 4.0]], columns=["height", "weight"])
        >>> jaxgmm.marginal(model, "weight").means.tolist()
        [[2.0]]
    """
    kept = np.array(column_positions(columns, model.columns, model.num_dimensions))
    means = model.means[..., kept]
    if model.axes is not None:
        result = from_root(model.replace(means=means), _root(model, kept))
    elif model.loadings is not None:
        loadings = model.loadings[..., kept, :]
        result = model.replace(means=means, variances=model.variances[..., kept], loadings=loadings)
    else:
        family = "diag" if model.family.shape == "V" else model.covariance  # equal volumes do not stay equal
        result = model.replace(means=means, variances=model.variances[..., kept], covariance=family)
    return result.replace(columns=_names(model, kept))


def condition(model: GMM, columns: Columns, values: Any) -> GMM:
    r"""The mixture over the other columns, given the values of some.

    With a the given columns and b the others, each component's mean and covariance become

    .. math:: \mu_b + \Sigma_{ba} \Sigma_{aa}^{-1} (x_a - \mu_a), \quad
        \Sigma_{bb} - \Sigma_{ba} \Sigma_{aa}^{-1} \Sigma_{ab},

    and its weight becomes its responsibility for :math:`x_a`.

    Args:
        model: one model, or a stack.
        columns: the names or positions of the M given columns. They are static under ``jit``.
        values: (M,) in that order, or by name. For a single model, also (N, M).

    Returns:
        The mixture over the other columns, in their order, in the family that ``marginal`` would give. For N
        rows of values, a stack of N.

    Example:
        >>> model = jaxgmm.GMM.from_covariances([1.0], [[0.0, 0.0]], [[[1.0, 0.5], [0.5, 1.0]]])
        >>> jaxgmm.condition(model, 0, [2.0]).means.tolist()
        [[1.0]]
    """
    given = column_positions(columns, model.columns, model.num_dimensions)
    rest = tuple(column for column in range(model.num_dimensions) if column not in given)
    if not rest:
        raise ValueError("columns must leave at least one column for the conditional mixture")
    if values.ndim == 2 and model.is_stack:
        raise ValueError(f"a stack takes one value for each column; got shape {values.shape}")
    if values.ndim == 2:
        model = model[None]
    elif model.is_stack:
        values = values[None]
    xp = model.xp
    residuals = values.astype(model.dtype)[..., None, :] - model.means[..., np.array(given)]

    if model.loadings is not None:
        observed = with_basis(marginal(model, given))
        result, distances = _through_factors(observed, marginal(model, rest), residuals)
    elif model.axes is None:
        observed, result = marginal(model, given), marginal(model, rest)
        distances = (residuals**2 / observed.variances).sum(-1)
    else:
        observed, result, residuals = _regressed(model, given, rest, residuals)
        distances = (residuals**2 / observed.variances).sum(-1)
    log_joint = log_normalisers(observed) - distances / 2
    exponentials = xp.exp(log_joint - stop_gradient(log_joint.max(-1, keepdims=True)))
    weights = exponentials / exponentials.sum(-1, keepdims=True)

    shape = (*weights.shape, len(rest))
    means, variances = xp.broadcast_to(result.means, shape), xp.broadcast_to(result.variances, shape)
    axes = None if result.axes is None else xp.broadcast_to(result.axes, result.family.axes_shape(shape))
    loadings = None if result.loadings is None else xp.broadcast_to(result.loadings, (*shape, result.rank))
    conditional = assemble(weights, means, variances, axes, result.covariance, _names(model, rest), loadings)
    return conditional if model.log_weights is None else normalised(with_log_weights(conditional, log_joint))


def _through_factors(observed: GMM, rest: GMM, residuals: Array) -> tuple[GMM, Array]:
    """The components of ``rest`` under their factors' posterior, and the residuals' squared distances."""
    assert rest.loadings is not None
    factors, distances = factors_and_distances(observed, residuals[..., None])
    means = rest.means + matmul(rest.loadings, factors)[..., 0]
    loadings = matmul(rest.loadings, factor_basis(observed).bottom)
    return rest.replace(means=means, loadings=loadings), distances[..., 0]


def _regressed(
    model: GMM, given: tuple[int, ...], rest: tuple[int, ...], residuals: Array
) -> tuple[GMM, GMM, Array]:
    """The marginal of ``given``, the components of ``rest`` given them, and the residuals along the axes."""
    count = len(given)
    root = _root(model, np.array(given + rest))
    observed = from_root(model.replace(means=model.means[..., np.array(given)]), root[..., :count, :count])
    result = from_root(model.replace(means=model.means[..., np.array(rest)]), root[..., count:, count:])
    assert observed.axes is not None
    along = matmul(residuals[..., None, :], for_each_component(observed, observed.axes))
    slopes = root[..., :count, count:] / root[..., :count, :count].diagonal(0, -2, -1)[..., None]
    return observed, result.replace(means=result.means + matmul(along, slopes)[..., 0, :]), along[..., 0, :]


def _names(model: GMM, columns: Any) -> Names:
    return model.columns and tuple(model.columns[column] for column in columns)
