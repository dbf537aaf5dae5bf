"""A model beyond an update's result, along its last move: the trial that momentum proposes.

The path depends on neither the columns' units nor their order.
"""

from jax import Array

from jaxgmm.core.floors import AT_THE_FLOOR
from jaxgmm.core.geometry import column_variances, inverse_axes, weighted_mean
from jaxgmm.core.model import GMM
from jaxgmm.runtime.arrays import any_in_batch, choose, cond, leading, namespace
from jaxgmm.runtime.linalg import cholesky, diagonal_matrices, diagonals, product, symmetric_product


def extrapolated(old: GMM, new: GMM, rate: Array, column_floor: Array | None) -> GMM:
    """``new``, moved on by ``rate`` times its move from ``old``. For stacks, the rate may be (S,)."""
    weights = _in_logarithms(old.weights, new.weights, rate)
    moved = new.replace(weights=weights, means=new.means + leading(rate, 3) * (new.means - old.means))
    if new.family.fits_axes and not new.family.orthogonal:
        trial = _with_extrapolated_precisions(old, moved, rate)
    else:
        trial = moved.replace(variances=_in_logarithms(old.variances, new.variances, rate))
        if old.axes is not None and new.axes is not None and not new.family.orthogonal:
            trial = trial.replace(axes=new.axes + leading(rate, new.axes.ndim) * (new.axes - old.axes))
        if old.loadings is not None and new.loadings is not None:
            trial = trial.replace(loadings=new.loadings + leading(rate, 4) * (new.loadings - old.loadings))
    if column_floor is None or new.is_diagonal:
        return trial

    def above_floor() -> GMM:  # no clamp along the axes could mend a column's variance
        return choose((column_variances(trial) < AT_THE_FLOOR * column_floor).any((-2, -1)), moved, trial)

    return cond(any_in_batch((column_floor > 0).any()), above_floor, lambda: trial)


def _in_logarithms(old: Array, new: Array, rate: Array) -> Array:
    xp = namespace(new)
    move = leading(rate, new.ndim) * xp.log(xp.where((old > 0) & (new > 0), new / old, 1))
    return new * xp.exp(move)


def _with_extrapolated_precisions(old: GMM, new: GMM, rate: Array) -> GMM:
    """With precision matrices ``(1 + rate) * P_new - rate * P_old``; or ``new``, if one is not definite.

    A line of Cholesky factors would be cheaper, but would depend on the order of the columns.
    """
    xp, old_stds, stds = new.xp, _axis_stds(old), _axis_stds(new)
    # In coordinates where the new precision is the identity, the old one is `root.T @ root`.
    root = (stds[..., :, None] * product(inverse_axes(new), old.axes) / old_stds[..., None, :]).mT
    rate = leading(rate, root.ndim)
    precision = (1 + rate) * diagonal_matrices(xp.ones_like(stds)) - rate * symmetric_product(root, root)

    # Reversing the columns makes the factor upper triangular, as the axes are.
    factor = cholesky(precision[..., ::-1, ::-1])[..., ::-1, ::-1]
    scales = diagonals(factor)
    shear = factor / stds[..., :, None] * (stds / scales)[..., None, :]  # with ones on its diagonal
    axes = product(new.axes, shear)
    variances = new.variances / (scales if new.family.own_axes else scales[..., None, :]) ** 2
    is_positive_definite = xp.isfinite(variances).all((-2, -1))
    return choose(is_positive_definite, new.replace(axes=axes, variances=variances), new)


def _axis_stds(model: GMM) -> Array:
    """(K, D) the standard deviations along each component's axes; (D,) along shared ones."""
    variances = model.variances if model.family.own_axes else weighted_mean(model, model.variances)[..., 0, :]
    return model.xp.sqrt(variances)
