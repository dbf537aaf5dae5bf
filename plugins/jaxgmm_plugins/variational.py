"""Variational Bayes (Bishop, "Pattern Recognition and Machine Learning", section 10.2)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

import jaxgmm
from jaxgmm import GMM, backend
from jaxgmm_plugins._options import at_least, fix_numbers, for_columns
from jaxgmm_plugins._special import digamma, log_gamma

matmul = backend.matmul

LEAST_LOG_WEIGHT = -60.0  # an emptied component keeps a weight, so that it still has a posterior
RIDGE = 1e-6  # of the default prior's diagonal, for columns that depend on each other
UNKNOWN = -1e30  # the bound of a start, which is no posterior
OVERLAP = 1e-4  # two halves of one Gaussian have about 0.03
LIGHT = 2  # rows for each of a component's parameters
SETTLED = 0.01  # while a step gains more ELBO than this a row, any trial would seem to succeed
FEW_COLUMNS = 20


class Prior(NamedTuple):
    mean: Array  # (D,)
    scatter: Array  # (D, D) for the families that have matrices, and else (D,)


class Posterior(NamedTuple):
    """``model`` has the components' expected means, and the inverses of their expected precisions."""

    model: GMM
    counts: Array  # (K,) the rows that each has taken
    mean_rows: Array  # (K,) the prior's mean precision for each
    scales: Any = 1.0  # (K,) what the prior's scale matrix is multiplied by for each


class Proposal(NamedTuple):
    """A posterior, as the loop measures it."""

    models: GMM  # the mixture that has its responsibilities
    bonus: Array  # the bound, less that mixture's mean log-likelihood


class Pruning(NamedTuple):
    kept: Proposal  # to go back to if the trial fails
    bar: Array  # the ELBO that it must pass: that of the last pass that stood
    left: Array  # its remaining steps; 0 outside a trial
    tried: Array  # (K,) whose removal has failed since the last that stood
    pending: Array  # whether any are still to try


class Belief(NamedTuple):
    prior: Prior
    proposal: Proposal
    pruning: Pruning


@dataclass(frozen=True)
class Variational(jaxgmm.Trainer):
    """A posterior over mixtures, in which components that the data does not need empty themselves.

    The priors are those of scikit-learn's ``BayesianGaussianMixture``. Their default scales come from within
    the clusters, since the whole table's would widen clusters that lie far apart, and so merge them. The
    E-step of a posterior is that of an ordinary mixture with other weights, and a fit returns that mixture.

    Attributes:
        concentration: of the prior on the weights; lower favours fewer components. By default 1 / K.
        process: True for a Dirichlet process, by breaking a stick; False for a Dirichlet distribution.
        mean: where the means are expected. By default the median of the start's.
        mean_rows: how many rows that is worth. By default 1, and less for a component that lies far from it.
        scatter: the Wishart prior's inverse scale: a number, one for each column, or a matrix. By default
            ``rows`` times the typical covariance within the start's components.
        rows: its degrees of freedom, more than D - 1. By default D. With ``widen``, full covariances get one
            more for each column beyond 20: under a vaguer prior each costs more than a far cluster gains.
        widen: whether ``scatter`` is scaled up for a component that is wider than it expects, which would
            otherwise split. By default only if ``scatter`` is not given.
        prune: two components that share a cluster part ever more slowly as rows grow. So each that overlaps
            another, or is light, is merged in turn, and comes back unless the ELBO has risen within
            ``trial_steps``. False, or a tolerance of 0, gives the plain updates.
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
        fix_numbers(self, "mean")
        fix_numbers(self, "scatter", positive=True)

    @property
    def any_columns(self) -> bool:
        return self.mean is None and self.scatter is None

    @property
    def _widens(self) -> bool:
        return self.scatter is None if self.widen is None else self.widen

    def prior(self, start: GMM) -> Prior:
        """The defaults are medians over the start's components, which no outlier or far cluster moves."""
        xp, dims = start.xp, start.num_dimensions
        if self.rows is not None and self.rows <= dims - 1:
            raise ValueError(f"rows must be more than {dims - 1} for {dims} columns; got {self.rows}")
        centre, identity = (
            jaxgmm.weighted_median(start.weights, start.means)[0],
            xp.eye(dims, dtype=start.dtype),
        )

        scatter = self.prior_rows(start) * _typical_covariance(start) * (1 + RIDGE * identity)
        if np.ndim(self.scatter) == 2:
            scatter = for_columns(self, "scatter", scatter)
        elif self.scatter is not None:
            scatter = for_columns(self, "scatter", centre)[None] * identity
        if start.axes is None:
            scatter = scatter.diagonal()
            scatter = scatter.mean() + 0 * scatter if start.family.shape == "I" else scatter
        return Prior(for_columns(self, "mean", centre), scatter)

    def posterior(self, prior: Prior, stats: jaxgmm.Stats) -> Posterior:
        mean_rows = self._mean_rows(prior, stats.model)
        scales = self._scales(prior, stats.model)
        combined = stats.with_prior(
            self.prior_rows(stats.model), prior.scatter, mean_rows, prior.mean, scales
        )
        return Posterior(jaxgmm.m_step(combined), stats.counts, mean_rows, scales)

    def _scales(self, prior: Prior, model: GMM) -> Array:
        """(K,) what maximises the ELBO, from 1 up: with less, a component could collapse."""
        if not self._widens:
            return model.xp.ones_like(model.weights)
        return model.xp.maximum(self.prior_rows(model) * model.num_dimensions / _traces(prior, model), 1)

    def _mean_rows(self, prior: Prior, model: GMM) -> Array:
        """(K,) by default what maximises the ELBO, up to 1: a fixed pull would stretch a far component."""
        if self.mean_rows is not None:
            return model.xp.full_like(model.weights, self.mean_rows)
        distances = (_along_axes(model, model.means - prior.mean[None]) ** 2 / model.variances).sum(1)
        return model.num_dimensions / model.xp.maximum(distances, model.num_dimensions)

    def prior_rows(self, model: GMM) -> float:
        """The Wishart prior's degrees of freedom."""
        if self.rows is not None:
            return float(self.rows)
        dims = model.num_dimensions
        return float(dims + max(0, dims - FEW_COLUMNS) * (model.family.own_axes and self._widens))

    def degrees(self, posterior: Posterior) -> Array:
        """(K,) of freedom."""
        model, counts = posterior[:2]
        return self.prior_rows(model) + (
            counts.mean() + 0 * counts if model.family.one_covariance else counts
        )

    def concentrations(self, counts: Array) -> tuple[Array, Array]:
        """The parameters of the Dirichlet distributions on the weights, after the data and before.

        A Dirichlet process has (K, 2) for the breaks of its stick, and a distribution (1, K).
        """
        xp, ones = backend.namespace(counts), backend.namespace(counts).ones_like(counts)
        prior = ones * (1 / len(counts) if self.concentration is None else self.concentration)
        if not self.process:
            return (prior + counts)[None], prior[None]
        later = xp.concatenate([xp.cumsum(counts[::-1])[::-1][1:], 0 * counts[:1]])
        return xp.stack([1 + counts, prior + later], 1), xp.stack([ones, prior], 1)

    def mixture(self, posterior: Posterior) -> tuple[GMM, Array]:
        """The mixture with the posterior's responsibilities, and the log of its weights' divisor."""
        model, counts, mean_rows = posterior[:3]
        xp, dims = model.xp, model.num_dimensions
        logs = _expected_logs(self.concentrations(counts)[0])
        before = xp.concatenate([0 * logs[:1, -1], xp.cumsum(logs[:-1, -1])])
        degrees = self.degrees(posterior)
        spread = digamma(_halves(degrees, dims)).sum(1) - dims * xp.log(degrees / 2)
        logs = (logs[:, 0] + before if self.process else logs[0]) + (spread - dims / (mean_rows + counts)) / 2
        shares = xp.exp(xp.maximum(logs - logs.max(), LEAST_LOG_WEIGHT))
        return model.replace(weights=shares / shares.sum()), logs.max() + xp.log(shares.sum())

    def divergence(self, prior: Prior, posterior: Posterior) -> Array:
        """Kullback and Leibler's, of the posterior from the prior."""
        model, counts, mean_rows, scales = posterior
        xp, dims = model.xp, model.num_dimensions
        after, before = self.concentrations(counts)
        weights = _log_beta(before) - _log_beta(after) + ((after - before) * _expected_logs(after)).sum()

        gaps, log_ratios = _along_axes(model, model.means - prior.mean[None]), xp.log(model.variances).sum(1)
        log_ratios = log_ratios - dims * xp.log(scales)
        if model.axes is None:
            log_ratios = log_ratios - xp.log(prior.scatter).sum()
        else:
            axes = model.axes.reshape(-1, dims, dims)
            log_ratios = log_ratios - 2 * xp.linalg.slogdet(axes)[1] - xp.linalg.slogdet(prior.scatter)[1]
        shares = mean_rows / (mean_rows + counts)
        means = dims * (shares - 1 - xp.log(shares)) + mean_rows * (gaps**2 / model.variances).sum(1)

        rows, degrees = self.prior_rows(model), self.degrees(posterior)
        halves = _halves(degrees, dims)
        precisions = (
            rows * (log_ratios + dims * xp.log(degrees)) + scales * _traces(prior, model) - dims * degrees
        )
        gammas = log_gamma(_halves(rows + 0 * degrees, dims)) - log_gamma(halves)
        precisions += 2 * gammas.sum(1) + (degrees - rows) * digamma(halves).sum(1)
        return weights + (means + precisions).sum() / 2

    def init(self, key: Array, starts: GMM) -> Belief:
        xp = starts.xp
        first, zero = Proposal(starts, xp.full((), UNKNOWN, starts.dtype)), xp.zeros((), np.int32)
        return Belief(
            self.prior(starts[0]),
            first,
            Pruning(first, first.bonus - np.inf, zero, starts.weights[0] < 0, zero > 0),
        )

    def models(self, state: Belief) -> GMM:
        return state.proposal.models

    def objective(self, state: Belief, stats: jaxgmm.Stats) -> Array:
        """The ELBO for each row, less what components gain by sitting on rounded values, such as a flag's."""
        if stats.rows is not None:  # the prior already keeps a component from gaining by few rows
            stats = stats.replace(rows=stats.model.xp.zeros_like(stats.rows))
        return jaxgmm.fitness(stats) + state.proposal.bonus

    def rejects(self, state: Belief, stats: jaxgmm.Stats) -> Any:
        return (state.pruning.left > 0) & ~(self.objective(state, stats)[0] > state.pruning.bar)

    def unfinished(self, state: Belief) -> Any:
        return state.pruning.pending

    def step(self, key: Array, state: Belief, stats: jaxgmm.Stats, measured: None) -> Belief:
        own = jax.tree.map(lambda leaf: leaf[0], stats)
        posterior = self.posterior(state.prior, own)
        model, log_total = self.mixture(posterior)
        update = Proposal(model[None], log_total - self.divergence(state.prior, posterior) / own.total_weight)
        if not self.prune:
            return state._replace(proposal=update)
        before = state.pruning
        failing = backend.choose(before.left > 1, update, before.kept), before._replace(left=before.left - 1)
        onward = self._onward(before, update, own, self.objective(state, stats)[0])
        return Belief(state.prior, *backend.choose(self.rejects(state, stats), failing, onward))

    def finish(self, key: Array, state: Belief, stats: jaxgmm.Stats) -> GMM:
        return self.mixture(self.posterior(state.prior, stats))[0]

    def _onward(
        self, before: Pruning, update: Proposal, stats: jaxgmm.Stats, bound: Array
    ) -> tuple[Proposal, Pruning]:
        """After a pass that stands: the update, or a trial without the most doubtful component."""
        assert stats.tolerance is not None
        model, xp, won = update.models[0], stats.model.xp, before.left > 0
        tried, settled = before.tried & ~won, bound - before.bar < SETTLED
        responsibilities = _responsibilities_at_means(model)
        overlaps = 1 - responsibilities.diagonal()
        light = stats.counts < LIGHT * model.family.component_parameters(model.num_dimensions)
        holding = stats.counts > 0.5
        doubtful = (
            ~tried & holding & (holding.sum() > 1) & (light | (overlaps > OVERLAP)) & (stats.tolerance > 0)
        )
        removed = xp.arange(len(tried)) == xp.where(doubtful, overlaps, -1).argmax()
        plain = before._replace(bar=bound, left=0 * before.left, tried=tried, pending=doubtful.any())
        without = Proposal(_merged(model, removed, responsibilities)[None], xp.full_like(bound, UNKNOWN))
        trial = plain._replace(kept=update, left=plain.left + self.trial_steps + 1, tried=tried | removed)
        return backend.choose(plain.pending & settled, (without, trial), (update, plain))


def _typical_covariance(start: GMM) -> Array:
    """(D, D) with the median of the components' variances, and the mean of their correlations."""
    matrices = jaxgmm.covariances(start)
    variances = matrices.diagonal(0, -2, -1)
    scales = start.xp.sqrt(jaxgmm.weighted_median(start.weights, variances) / variances)
    return (start.weights[:, None, None] * matrices * scales[:, :, None] * scales[:, None]).sum(0)


def _traces(prior: Prior, model: GMM) -> Array:
    """(K,) of the prior's scale matrix times each component's precision."""
    if model.axes is None:
        return (prior.scatter[None] / model.variances).sum(1)
    axes = model.axes.reshape(-1, *model.axes.shape[-2:])
    return ((matmul(prior.scatter[None], axes) * axes).sum(1) / model.variances).sum(1)


def _along_axes(model: GMM, vectors: Array) -> Array:
    """(K, D) a vector for each component, in its own axes."""
    if model.axes is None:
        return vectors
    return matmul(vectors[:, None], model.axes.reshape(-1, *model.axes.shape[-2:]))[:, 0]


def _merged(model: GMM, removed: Array, responsibilities: Array) -> GMM:
    """The model without one component, which its nearest neighbour takes over, so that it leaves no hole."""
    xp, index = model.xp, removed.argmax()
    nearest = xp.arange(len(removed)) == xp.where(removed, -1, responsibilities[:, index]).argmax()
    weights = xp.where(nearest, model.weights + model.weights[index], model.weights)
    shares = xp.where(nearest, model.weights[index] / weights, 0)[:, None]
    offsets = model.means[index][None] - model.means
    between = 0 if model.family.one_covariance else shares * (1 - shares) * _along_axes(model, offsets) ** 2
    return model.replace(
        weights=xp.where(removed, 0, weights),
        means=model.means + shares * offsets,
        variances=model.variances + between,
    )


def _responsibilities_at_means(model: GMM) -> Array:
    """(K, K) with a column for each mean."""
    xp, gaps = model.xp, model.means[None] - model.means[:, None]
    peaks = xp.log(model.weights) - xp.log(model.variances).sum(1) / 2
    if model.axes is not None:
        axes = model.axes.reshape(-1, *model.axes.shape[-2:])
        gaps, peaks = matmul(gaps, axes), peaks + xp.linalg.slogdet(axes)[1]
    logs = peaks[:, None] - (gaps**2 / model.variances[:, None]).sum(2) / 2
    shares = xp.exp(logs - logs.max(0, keepdims=True))
    return shares / shares.sum(0, keepdims=True)


def _halves(degrees: Array, dims: int) -> Array:
    """(K, D) the arguments of a multivariate gamma function's factors."""
    return (degrees[:, None] - np.arange(dims, dtype=degrees.dtype)[None]) / 2


def _expected_logs(concentrations: Array) -> Array:
    return digamma(concentrations) - digamma(concentrations.sum(1, keepdims=True))


def _log_beta(concentrations: Array) -> Array:
    return log_gamma(concentrations).sum() - log_gamma(concentrations.sum(1)).sum()


@jaxgmm.hookimpl
def register_trainers(register: jaxgmm.Register) -> None:
    register("variational", Variational)
