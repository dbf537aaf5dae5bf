"""Variational Bayes for a mixture. ``_pruning.py`` has the trial merges that remove redundant components."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

import jaxgmm
from jaxgmm import GMM, backend
from jaxgmm_plugins import _pruning
from jaxgmm_plugins._axes import along_axes, as_stack
from jaxgmm_plugins._options import array_option, at_least, freeze_array
from jaxgmm_plugins._pruning import NO_ELBO, Iterate, PruningState
from jaxgmm_plugins._special import digamma, log_gamma

MIN_LOG_WEIGHT = -60.0  # an emptied component keeps a weight, so that it still has a posterior
RIDGE = 1e-6  # relative to the default scale matrix's diagonal, for collinear columns
FEW_COLUMNS = 20  # beyond this many, the default prior on a full covariance gains degrees of freedom


class Prior(NamedTuple):
    """The hyperparameters whose defaults come from the initial model."""

    mean: Array  # (D,)
    scatter: Array  # the scale matrix: (D, D) for the families that have axes, and else its (D,) diagonal


class Posterior(NamedTuple):
    """The variational posterior, with the hyperparameters that are fitted for each component."""

    model: GMM  # the components' expected means, and the inverses of their expected precisions
    counts: Array  # (K,) the sums of the responsibilities
    mean_rows: Array  # (K,) the prior's mean precision
    scales: Any = 1.0  # (K,) the factors that multiply the prior's scale matrix


class Inference(NamedTuple):
    """A variational posterior in the usual parameters, from ``Variational.infer``."""

    model: GMM  # the expected weights and means, and the inverses of the expected precisions
    concentrations: Array  # of the weights: (K, 2) for a Dirichlet process, and else (1, K)
    mean_precisions: Array  # (K,)
    degrees: Array  # (K,) of freedom
    mixture: GMM  # the mixture that has the posterior's responsibilities
    elbo_offset: Array  # the ELBO for each row, less that mixture's mean log-likelihood


class VariationalState(NamedTuple):
    """The prior, the current posterior as the loop evaluates it, and any trial merge."""

    prior: Prior
    iterate: Iterate
    pruning: PruningState


@dataclass(frozen=True)
class Variational(jaxgmm.Trainer):
    r"""Variational Bayes, in which the components that the data does not need are emptied.

    Coordinate ascent on a factorised posterior :math:`q(Z) q(\theta)`, over the assignments and the
    parameters, maximises the evidence lower bound (ELBO)

    .. math:: \mathcal{L} = \mathbb{E}_q[\log p(X, Z \mid \theta) - \log q(Z)]
        - \operatorname{KL}(q(\theta) \,\|\, p(\theta)).

    The priors are those of scikit-learn's ``BayesianGaussianMixture``: a Dirichlet process or distribution on
    the weights, and a normal-Wishart on each component. The default scale matrix comes from within the
    clusters, since the whole table's covariance would widen clusters that lie far apart, and so merge them.

    The variational E-step is that of an ordinary mixture with adjusted weights, and a fit returns that
    mixture. Emptied components stay in it, with the weight of less than one row.

    Attributes:
        concentration: of the prior on the weights; lower favours fewer components. By default 1 / K.
        process: True for a truncated stick-breaking Dirichlet process; False for a Dirichlet distribution.
        mean: the prior mean. By default the median of the initial components' means.
        mean_rows: the mean precision: the strength of the prior on the means, in pseudo-observations. By
            default 1, and less for a component that lies far from ``mean``.
        scatter: the scale matrix of the inverse-Wishart prior on the covariances: a number, one for each
            column, or a matrix. By default ``rows`` times the initial components' typical covariance.
        rows: the degrees of freedom of that prior, more than D - 1. By default D. With ``widen``, full
            covariances get one more for each column beyond 20: under a vaguer prior a component would cost
            the ELBO more than a distant cluster gains.
        prune: whether to try merging each component that overlaps another or has low occupancy. Without
            this, two components in one cluster resolve ever more slowly as the rows grow in number. False,
            or a tolerance of 0, gives the plain updates.
        trial_steps: a merge is undone unless the ELBO has risen within this many steps.
        widen: whether the scale matrix is scaled up for a component that is wider than the prior expects,
            which would otherwise split. By default only if ``scatter`` is not given.

    Example:
        Of five components, two clusters need only two.

        >>> rng = np.random.default_rng(0)
        >>> x = np.concatenate([rng.normal(0, 1, (100, 2)), rng.normal(10, 1, (300, 2))])
        >>> model = jaxgmm.fit(x, 5, trainer="variational").model
        >>> int((model.weights > 0.01).sum())
        2

    References:
        Bishop, "Pattern Recognition and Machine Learning", 2006, section 10.2.

        Blei and Jordan, "Variational inference for Dirichlet process mixtures", 2006.
    """

    concentration: float | None = None
    process: bool = True
    mean: Any = None
    mean_rows: float | None = None
    scatter: Any = None
    rows: float | None = None
    prune: bool = True
    trial_steps: int = 5
    widen: bool | None = None

    eager = True
    regularised = True
    families = ("diag", "spherical", "tied", "full")
    max_steps = 2000
    patience = 2

    def __post_init__(self) -> None:
        given = [name for name in ("concentration", "mean_rows", "rows") if getattr(self, name) is not None]
        at_least(self, trial_steps=1, **dict.fromkeys(given, 1e-30))
        freeze_array(self, "mean")
        freeze_array(self, "scatter", positive=True)

    @property
    def any_columns(self) -> bool:
        return self.mean is None and self.scatter is None

    @property
    def _widens(self) -> bool:
        return self.scatter is None if self.widen is None else self.widen

    def prior(self, start: GMM) -> Prior:
        """The prior. Its defaults are medians over the initial components, so outliers do not move them."""
        dims = start.num_dimensions
        if self.rows is not None and self.rows <= dims - 1:
            raise ValueError(f"rows must be more than {dims - 1} for {dims} columns; got {self.rows}")
        median_mean = jaxgmm.weighted_median(start.weights, start.means)[0]
        identity = start.xp.eye(dims, dtype=start.dtype)

        scale_matrix = self.prior_rows(start) * _typical_covariance(start) * (1 + RIDGE * identity)
        if np.ndim(self.scatter) == 2:
            scale_matrix = array_option(self, "scatter", default=scale_matrix)
        elif self.scatter is not None:
            diagonal = array_option(self, "scatter", default=scale_matrix.diagonal())
            scale_matrix = diagonal[None] * identity

        if start.axes is None:
            scale_matrix = scale_matrix.diagonal()
            if start.family.shape == "I":  # spherical
                scale_matrix = _averaged(scale_matrix)
        return Prior(mean=array_option(self, "mean", default=median_mean), scatter=scale_matrix)

    def posterior(self, prior: Prior, stats: jaxgmm.Stats) -> Posterior:
        """The variational M-step: the conjugate update from one model's sufficient statistics."""
        mean_precisions = self._mean_precisions(prior, stats.model)
        scale_factors = self._scale_factors(prior, stats.model)
        with_prior = stats.with_prior(
            rows=self.prior_rows(stats.model),
            scatter=prior.scatter,
            mean_rows=mean_precisions,
            mean=prior.mean,
            scales=scale_factors,
        )
        return Posterior(
            model=jaxgmm.m_step(with_prior),
            counts=stats.counts,
            mean_rows=mean_precisions,
            scales=scale_factors,
        )

    def infer(self, stats: jaxgmm.Stats) -> Inference:
        """The posterior over the parameters, of which a fit returns only the mixture.

        Args:
            stats: the sufficient statistics of the rows under a fit's model. Any default of the prior comes
                from that model.

        Returns:
            The posterior for those responsibilities, which is one update beyond the fit's own.

        Example:
            >>> x, trainer = np.arange(9.0)[:, None], jaxgmm.trainer("variational", rows=1)
            >>> model = jaxgmm.fit(x, 1, trainer).model
            >>> trainer.infer(jaxgmm.e_step(model, x)).degrees.tolist()
            [10.0]
        """
        prior = self.prior(stats.model)
        posterior = self.posterior(prior, stats)
        update = self._iterate(prior, posterior, stats.total_weight)
        return Inference(
            model=posterior.model.replace(weights=self._expected_weights(posterior.counts)),
            concentrations=self.concentrations(posterior.counts)[0],
            mean_precisions=posterior.mean_rows + posterior.counts,
            degrees=self.degrees(posterior),
            mixture=update.models[0],
            elbo_offset=update.elbo_offset,
        )

    def _iterate(self, prior: Prior, posterior: Posterior, total_weight: Array) -> Iterate:
        model, log_normaliser = self.mixture(posterior)
        kl_per_row = self.divergence(prior, posterior) / total_weight
        return Iterate(models=model[None], elbo_offset=log_normaliser - kl_per_row)

    def _scale_factors(self, prior: Prior, model: GMM) -> Array:
        """(K,) the scale matrix's factors that maximise the ELBO; at least 1, lest a component collapse."""
        if not self._widens:
            return model.xp.ones_like(model.weights)
        optimal = self.prior_rows(model) * model.num_dimensions / _traces(prior, model)
        return model.xp.maximum(optimal, 1)

    def _mean_precisions(self, prior: Prior, model: GMM) -> Array:
        """(K,) by default what maximises the ELBO, up to 1: a fixed one would stretch a distant component."""
        if self.mean_rows is not None:
            return model.xp.full_like(model.weights, self.mean_rows)
        dims = model.num_dimensions
        return dims / model.xp.maximum(_squared_distances(prior, model), dims)

    def prior_rows(self, model: GMM) -> float:
        """The Wishart prior's degrees of freedom."""
        if self.rows is not None:
            return float(self.rows)
        dims = model.num_dimensions
        if model.family.own_axes and self._widens:
            return float(dims + max(0, dims - FEW_COLUMNS))
        return float(dims)

    def degrees(self, posterior: Posterior) -> Array:
        """(K,) the Wishart posteriors' degrees of freedom."""
        model, counts = posterior[:2]
        if model.family.one_covariance:
            counts = _averaged(counts)
        return self.prior_rows(model) + counts

    def concentrations(self, counts: Array) -> tuple[Array, Array]:
        """The parameters of the posterior on the weights, and those of the prior.

        Each row is one Dirichlet distribution. A Dirichlet process has (K, 2), for the beta distributions of
        its stick-breaking proportions; a finite Dirichlet has (1, K).
        """
        xp = backend.namespace(counts)
        ones = xp.ones_like(counts)
        concentration = ones * (1 / len(counts) if self.concentration is None else self.concentration)
        if not self.process:
            return (concentration + counts)[None], concentration[None]
        tail_sums = xp.cumsum(counts[::-1])[::-1]
        later_counts = xp.concatenate([tail_sums[1:], 0 * counts[:1]])
        posterior = xp.stack([1 + counts, concentration + later_counts], 1)
        prior = xp.stack([ones, concentration], 1)
        return posterior, prior

    def _expected_weights(self, counts: Array) -> Array:
        """(K,) the posterior means of the weights, less what a truncated process leaves over."""
        concentrations, _ = self.concentrations(counts)
        proportions = concentrations / concentrations.sum(1, keepdims=True)
        if not self.process:
            return proportions[0]
        xp = backend.namespace(counts)
        stick_lengths = xp.concatenate([xp.ones_like(counts[:1]), xp.cumprod(proportions[:-1, 1])])
        weights = proportions[:, 0] * stick_lengths
        return weights / weights.sum()

    def _expected_log_weights(self, counts: Array) -> Array:
        """(K,) the expectation of each log-weight under the posterior."""
        concentrations, _ = self.concentrations(counts)
        expected_logs = _dirichlet_expected_logs(concentrations)
        if not self.process:
            return expected_logs[0]
        # A weight is its own proportion of the stick that the earlier components have left.
        xp = backend.namespace(counts)
        log_taken = expected_logs[:, 0]
        log_left = expected_logs[:, 1]
        log_stick_lengths = xp.concatenate([0 * log_left[:1], xp.cumsum(log_left[:-1])])
        return log_taken + log_stick_lengths

    def mixture(self, posterior: Posterior) -> tuple[GMM, Array]:
        """The mixture that has the posterior's responsibilities, and the log-normaliser of its weights."""
        model, counts, mean_precisions = posterior[:3]  # the estimators pass a plain tuple of these
        xp = model.xp
        dims = model.num_dimensions
        degrees = self.degrees(posterior)

        # The expected log-density differs from the model's by two terms that are constant over the rows.
        log_det_correction = digamma(_gamma_arguments(degrees, dims)).sum(1) - dims * xp.log(degrees / 2)
        mean_uncertainty = dims / (mean_precisions + counts)
        log_weights = self._expected_log_weights(counts) + (log_det_correction - mean_uncertainty) / 2

        unnormalised = xp.exp(xp.maximum(log_weights - log_weights.max(), MIN_LOG_WEIGHT))
        weights = unnormalised / unnormalised.sum()
        log_normaliser = log_weights.max() + xp.log(unnormalised.sum())
        return model.replace(weights=weights), log_normaliser

    def divergence(self, prior: Prior, posterior: Posterior) -> Array:
        """The Kullback-Leibler (KL) divergence of the posterior from the prior."""
        of_weights = _dirichlet_kl(*self.concentrations(posterior.counts))
        of_means = _twice_normal_kl(prior, posterior)
        prior_degrees = self.prior_rows(posterior.model)
        of_precisions = _twice_wishart_kl(prior, posterior, prior_degrees, self.degrees(posterior))
        return of_weights + (of_means + of_precisions).sum() / 2

    def init(self, key: Array, starts: GMM) -> VariationalState:
        first = Iterate(models=starts, elbo_offset=starts.xp.full((), NO_ELBO, starts.dtype))
        return VariationalState(prior=self.prior(starts[0]), iterate=first, pruning=_pruning.init(first))

    def models(self, state: VariationalState) -> GMM:
        return state.iterate.models

    def objective(self, state: VariationalState, stats: jaxgmm.Stats) -> Array:
        """The ELBO for each row, less what components gain by collapsing onto rounded or binary values."""
        if stats.rows is not None:  # no penalty for low occupancy, which the prior already guards against
            stats = stats.replace(rows=stats.model.xp.zeros_like(stats.rows))
        return jaxgmm.fitness(stats) + state.iterate.elbo_offset

    def rejects(self, state: VariationalState, stats: jaxgmm.Stats) -> Any:
        return _pruning.rejects(state.pruning, self.objective(state, stats)[0])

    def unfinished(self, state: VariationalState) -> Any:
        return state.pruning.pending

    def step(
        self, key: Array, state: VariationalState, stats: jaxgmm.Stats, measured: None
    ) -> VariationalState:
        unstacked = jax.tree.map(lambda leaf: leaf[0], stats)
        posterior = self.posterior(state.prior, unstacked)
        update = self._iterate(state.prior, posterior, unstacked.total_weight)
        if not self.prune:
            return state._replace(iterate=update)

        elbo = self.objective(state, stats)[0]
        if_rejected = _pruning.after_rejection(state.pruning, update)
        if_accepted = _pruning.after_acceptance(state.pruning, update, unstacked, elbo, self.trial_steps)
        iterate, pruning = backend.choose(self.rejects(state, stats), if_rejected, if_accepted)
        return state._replace(iterate=iterate, pruning=pruning)

    def finish(self, key: Array, state: VariationalState, stats: jaxgmm.Stats) -> GMM:
        model, _ = self.mixture(self.posterior(state.prior, stats))
        return model


def _averaged(values: Array) -> Array:
    """The mean of the values, in place of each."""
    return values.mean() + 0 * values


def _typical_covariance(start: GMM) -> Array:
    """(D, D) with the median of the components' variances, and the mean of their correlations."""
    covariances = jaxgmm.covariances(start)
    variances = covariances.diagonal(0, -2, -1)
    rescaling = start.xp.sqrt(jaxgmm.weighted_median(start.weights, variances) / variances)
    weighted = start.weights[:, None, None] * covariances
    return (weighted * rescaling[:, :, None] * rescaling[:, None]).sum(0)


def _squared_distances(prior: Prior, model: GMM) -> Array:
    """(K,) the squared Mahalanobis distance from each component to the prior mean."""
    offsets = along_axes(model, model.means - prior.mean[None])
    return (offsets**2 / model.variances).sum(1)


def _traces(prior: Prior, model: GMM) -> Array:
    """(K,) the trace of the prior's scale matrix times each component's precision matrix."""
    if model.axes is None:
        return (prior.scatter[None] / model.variances).sum(1)
    axes = as_stack(model.axes)
    diagonals_along_axes = (backend.matmul(prior.scatter[None], axes) * axes).sum(1)
    return (diagonals_along_axes / model.variances).sum(1)


def _log_det_ratios(prior: Prior, posterior: Posterior) -> Array:
    """(K,) the log-determinant of each covariance, less that of its prior's scale matrix."""
    model = posterior.model
    xp = model.xp
    log_ratios = xp.log(model.variances).sum(1) - model.num_dimensions * xp.log(posterior.scales)
    if model.axes is None:
        return log_ratios - xp.log(prior.scatter).sum()
    _, axes_log_dets = xp.linalg.slogdet(as_stack(model.axes))
    _, prior_log_det = xp.linalg.slogdet(prior.scatter)
    return log_ratios - 2 * axes_log_dets - prior_log_det


def _twice_normal_kl(prior: Prior, posterior: Posterior) -> Array:
    """(K,) twice the KL divergence of each mean's posterior from its prior, averaged over the precision."""
    model = posterior.model
    precision_ratios = posterior.mean_rows / (posterior.mean_rows + posterior.counts)
    spread_terms = model.num_dimensions * (precision_ratios - 1 - model.xp.log(precision_ratios))
    return spread_terms + posterior.mean_rows * _squared_distances(prior, model)


def _twice_wishart_kl(prior: Prior, posterior: Posterior, prior_degrees: float, degrees: Array) -> Array:
    """(K,) twice the KL divergence of each precision matrix's posterior from its prior."""
    model = posterior.model
    dims = model.num_dimensions
    # The posterior's scale matrix is the covariance times its degrees of freedom.
    log_det_ratios = _log_det_ratios(prior, posterior) + dims * model.xp.log(degrees)
    scale_terms = prior_degrees * log_det_ratios + posterior.scales * _traces(prior, model) - dims * degrees

    arguments = _gamma_arguments(degrees, dims)
    prior_arguments = _gamma_arguments(prior_degrees + 0 * degrees, dims)
    log_gamma_ratios = (log_gamma(prior_arguments) - log_gamma(arguments)).sum(1)
    degrees_terms = 2 * log_gamma_ratios + (degrees - prior_degrees) * digamma(arguments).sum(1)
    return scale_terms + degrees_terms


def _gamma_arguments(degrees: Array, dims: int) -> Array:
    """(K, D) the arguments of the D factors of the multivariate gamma function at ``degrees / 2``."""
    return (degrees[:, None] - np.arange(dims, dtype=degrees.dtype)[None]) / 2


def _dirichlet_kl(posterior: Array, prior: Array) -> Array:
    """The summed KL divergence between Dirichlet distributions, whose concentrations are the rows."""
    log_normaliser_ratio = _log_beta(prior) - _log_beta(posterior)
    return log_normaliser_ratio + ((posterior - prior) * _dirichlet_expected_logs(posterior)).sum()


def _dirichlet_expected_logs(concentrations: Array) -> Array:
    """The expected logarithm of each proportion, under the Dirichlet distribution of its row."""
    return digamma(concentrations) - digamma(concentrations.sum(1, keepdims=True))


def _log_beta(concentrations: Array) -> Array:
    """The logarithm of the multivariate beta function, summed over the rows."""
    return log_gamma(concentrations).sum() - log_gamma(concentrations.sum(1)).sum()


@jaxgmm.hookimpl
def register_trainers(register: jaxgmm.Register) -> None:
    register("variational", Variational)
