"""Gales, "Semi-tied covariance matrices for hidden Markov models" (1999)."""

from dataclasses import dataclass

from jax import Array

import jaxgmm
from jaxgmm import GMM, backend

matmul = backend.matmul


@dataclass(frozen=True)
class SemiTied(jaxgmm.Trainer):
    """The maximum-likelihood transform shared by diagonal components.

    Each step is an M-step along the present axes, and then one sweep that replaces each axis in turn by the
    best one given the rest. It never lowers the likelihood, and does not depend on the columns' units.

    Attributes:
        accelerate: as for ``em``.
    """

    accelerate: bool = True

    eager = True
    any_columns = True
    moments = "full"
    families = ("diag", "common-axes", "semi-tied")

    def update(self, key: Array, stats: jaxgmm.Stats) -> GMM:
        stats = stats.above_floor()
        assert stats.full is not None
        xp, model = stats.model.xp, jaxgmm.m_step(stats)
        axes = xp.eye(model.num_dimensions, dtype=model.dtype) if model.axes is None else model.axes
        model = model.replace(axes=axes, covariance="semi-tied")
        counts = xp.where(stats.counts > 0, stats.counts, 1)[:, None]
        shift = stats.first / counts
        covariances = stats.full / counts[:, :, None] - shift[:, :, None] * shift[:, None, :]
        turn = _best_turn(model.weights, covariances, model.variances)
        variances = (matmul(covariances, turn[None]) * turn[None]).sum(1)
        turned = jaxgmm.clamp(model.replace(axes=matmul(axes, turn), variances=variances), stats.floor)
        # The sweep knows nothing of the floor, so where that binds it may do harm.
        gains = jaxgmm.expected_log_likelihood(stats, turned) >= jaxgmm.expected_log_likelihood(stats, model)
        return backend.choose(gains, turned, model)

    def objective(self, state: GMM, stats: jaxgmm.Stats) -> Array:
        return stats.log_likelihood


def _best_turn(weights: Array, covariances: Array, variances: Array) -> Array:
    """(D, D) new axes, in terms of the present ones, for covariances (K, D, D) along the present ones."""
    xp, dims = backend.namespace(variances), variances.shape[1]
    scale = xp.sqrt(matmul(weights, variances))
    identity = xp.eye(dims, dtype=variances.dtype)
    # Unit pooled variance keeps the solves accurate, and floored variances keep them defined.
    scaled = covariances * (1 - identity)[None] + variances[:, :, None] * identity[None]
    scaled = scaled / (scale[:, None] * scale[None, :])[None]
    shares = weights[:, None] * scale[None] ** 2 / variances

    def replace_axis(j: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        turn, inverse = carry
        root = backend.cholesky(matmul(shares[:, j], scaled.reshape(len(scaled), -1)).reshape(dims, dims))
        half = backend.solve_lower(root, inverse[j][:, None])
        axis = backend.solve_lower(root.T[::-1, ::-1], half[::-1])[
            ::-1, 0
        ]  # reversed, its transpose is lower
        axis = axis / xp.sqrt(matmul(axis, inverse[j]))
        axis = xp.where(xp.isfinite(axis).all(), axis, turn[:, j])
        # Sherman and Morrison's formula for the inverse after one column changes.
        change = matmul(inverse, axis)
        inverse = inverse - (change - identity[j])[:, None] * inverse[j][None] / change[j]
        return backend.set_at(turn, (slice(None), j), axis), inverse

    turn, _ = backend.fori_loop(0, dims, replace_axis, (identity, identity))
    return turn * scale[None, :] / scale[:, None]


@jaxgmm.hookimpl
def register_trainers(register: jaxgmm.Register) -> None:
    register("semi-tied", SemiTied)
