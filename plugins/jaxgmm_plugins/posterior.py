"""Maximum a posteriori EM, under a conjugate prior."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import Array

import jaxgmm
from jaxgmm import GMM, backend
from jaxgmm_plugins._axes import along_axes, as_stack
from jaxgmm_plugins._options import array_option, at_least, freeze_array


class MAPState(NamedTuple):
    """The current model, and the hyperparameters whose defaults come from the initial one."""

    models: GMM  # a stack of one
    prior_variances: Array  # (D,)
    prior_mean: Array  # (D,)


@dataclass(frozen=True)
class MAP(jaxgmm.Trainer):
    r"""Maximum a posteriori (MAP) EM, with a normal-Wishart prior on each component.

    Let a component have count :math:`N_k`, sample mean :math:`\bar x_k` and scatter matrix :math:`W_k` about
    that mean. With :math:`\nu` for ``rows``, :math:`s` for ``scale``, :math:`\kappa` for ``mean_rows`` and
    :math:`m` for ``mean``, a step sets

    .. math:: \mu_k = \frac{N_k \bar x_k + \kappa m}{N_k + \kappa}, \quad
        \Sigma_k = \frac{W_k + \nu \operatorname{diag}(s)
        + \frac{\kappa N_k}{N_k + \kappa} (\bar x_k - m)(\bar x_k - m)^T}{N_k + \nu}.

    :math:`\Sigma_k` is then constrained to the covariance family, which may be any. The weights have no
    prior. No component can degenerate, and with fewer rows than columns the covariances are shrunk towards a
    diagonal matrix. The defaults do not depend on the columns' units.

    Attributes:
        rows: the strength of the prior on the covariances, in pseudo-observations: its degrees of freedom, up
            to a constant. By default 1; for a covariance matrix of D columns that has n rows on average,
            D * D / n, held between 1 and D. Components that share one covariance share the strength too.
        scale: the prior variances, a number or one for each column; the scale matrix is
            ``rows * diag(scale)``. By default the median of the initial components' variances, which neither
            distant clusters nor one wide cluster can raise.
        mean_rows: the mean precision: the strength of the prior on the means, in pseudo-observations.
        mean: the prior mean, a number or one for each column. By default the data's mean.

    Example:
        Five rows of variance 2, and five pseudo-observations of variance 4:

        >>> trainer = jaxgmm.trainer("map", rows=5, scale=4.0)
        >>> x = np.arange(5.0)[:, None]
        >>> print(jaxgmm.fit(x, 1, trainer).model.variances.round(2))
        [[3.]]

    References:
        Fraley and Raftery, "Bayesian regularization for normal mixture estimation and model-based
        clustering", 2007.
    """

    rows: float | None = None
    scale: Any = None
    mean_rows: float = 0.0
    mean: Any = None

    eager = True
    regularised = True

    def __post_init__(self) -> None:
        at_least(self, mean_rows=0.0)
        if self.rows is not None:
            at_least(self, rows=0.0)
        freeze_array(self, "scale", positive=True)
        freeze_array(self, "mean")

    @property
    def any_columns(self) -> bool:
        return self.scale is None and self.mean is None

    def init(self, key: Array, starts: GMM) -> MAPState:
        start = starts[0]
        variances = jaxgmm.column_variances(start)
        median_variances = jaxgmm.weighted_median(start.weights, variances)[0]
        overall_mean = backend.matmul(start.weights, start.means)
        return MAPState(
            models=starts,
            prior_variances=array_option(self, "scale", default=median_variances),
            prior_mean=array_option(self, "mean", default=overall_mean),
        )

    def models(self, state: MAPState) -> GMM:
        return state.models

    def _prior_count(self, stats: jaxgmm.Stats) -> Any:
        """The pseudo-observations that the prior adds to each component's covariance."""
        model = stats.model
        k, dims = model.means.shape[-2:]
        num_tied = k if model.family.one_covariance else 1
        if self.rows is not None:
            return self.rows / num_tied
        total_weight = stats.total_weight.sum()
        num_rows = total_weight if stats.rows is None else stats.rows.sum()
        prior_rows = 1.0
        if model.family.fits_axes:
            prior_rows = model.xp.clip(dims**2 * k / num_tied / num_rows, 1, dims)
        # Small row weights do not make the rows fewer, so a pseudo-observation gets the mean weight.
        return prior_rows * total_weight / num_rows / num_tied

    def step(self, key: Array, state: MAPState, stats: jaxgmm.Stats, measured: None) -> MAPState:
        unstacked = jax.tree.map(lambda leaf: leaf[0], stats)
        model = self.finish(key, state, unstacked)
        return state._replace(models=jaxgmm.reseed(model)[None])

    def finish(self, key: Array, state: MAPState, stats: jaxgmm.Stats) -> GMM:
        """The posterior mode, given one model's sufficient statistics."""
        prior_count = self._prior_count(stats)
        scale_matrix = prior_count * state.prior_variances  # its diagonal
        with_prior = stats.with_prior(prior_count, scale_matrix, self.mean_rows, state.prior_mean)
        # The weights have no prior, so they come from the data's counts alone.
        return jaxgmm.m_step(with_prior).replace(weights=stats.counts / stats.counts.sum())

    def objective(self, state: MAPState, stats: jaxgmm.Stats) -> Array:
        """The log-posterior for each row, up to a constant."""
        model = stats.model[0]
        covariance_penalty = self._prior_count(stats) * _stein_loss(model, state.prior_variances)
        offsets = along_axes(model, state.prior_mean[None] - model.means)
        distances = (offsets**2 / model.variances).sum()
        if model.loadings is not None:
            distances -= (backend.matmul(offsets[:, None], _woodbury(model)[0]) ** 2).sum()
        mean_penalty = self.mean_rows * distances
        return stats.log_likelihood - (covariance_penalty + mean_penalty) / (2 * stats.total_weight)


def _stein_loss(model: GMM, prior_variances: Array) -> Array:
    """Twice the KL divergence of ``N(0, diag(prior_variances))`` from each ``N(0, covariance)``, summed."""
    xp = model.xp
    prior_along_axes = prior_variances[None]
    log_det_ratio = 0.0
    if model.axes is not None:
        axes = as_stack(model.axes)
        prior_along_axes = backend.matmul(prior_along_axes[None], axes**2)[:, 0]
        components_per_matrix = model.num_components // len(axes)
        log_det_ratio = -2 * xp.linalg.slogdet(axes)[1].sum() * components_per_matrix
    log_det_ratio += xp.log(model.variances / prior_variances[None]).sum()
    trace = (prior_along_axes / model.variances).sum()
    if model.loadings is not None:
        correction, log_determinants = _woodbury(model)
        log_det_ratio += log_determinants.sum()
        trace -= (prior_variances[None, :, None] * correction**2).sum()
    return log_det_ratio + trace - math.prod(model.means.shape)


def _woodbury(model: GMM) -> tuple[Array, Array]:
    """U, with each precision ``diag(1 / variances) - U @ U.T``; and the loadings' log-determinant."""
    assert model.loadings is not None
    xp, scaled = model.xp, model.loadings / model.variances[..., None]
    root = backend.cholesky(
        xp.eye(model.rank, dtype=model.dtype)[None] + backend.matmul(model.loadings.mT, scaled)
    )
    return backend.solve_lower(root, scaled.mT).mT, 2 * xp.log(root.diagonal(0, -2, -1)).sum(-1)


@jaxgmm.hookimpl
def register_trainers(register: jaxgmm.Register) -> None:
    register("map", MAP)
