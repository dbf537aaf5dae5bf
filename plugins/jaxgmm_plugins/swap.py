"""Population search by directed split and merge."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

import jaxgmm
from jaxgmm import GMM, backend
from jaxgmm_plugins._options import at_least

SPLIT_OFFSET = 0.8  # in standard deviations: the means of a Gaussian's two halves
BLOCK_ELEMENTS = 2**18  # limits the memory that the (K, K, D) merged variances take at once


class SwapState(NamedTuple):
    """The current generation."""

    models: GMM  # a stack: the parent, and then its offspring
    num_steps: Array  # EM steps since the search began


@dataclass(frozen=True)
class Swap(jaxgmm.Trainer):
    r"""Split-and-merge search, which moves components between clusters as EM alone cannot.

    Each offspring merges two of its parent's components, and splits a heavy, wide one. The parent and its
    offspring take a few EM steps, and the fittest (see ``jaxgmm.fitness``) becomes the next parent.

    The components are drawn at random, favouring pairs with a low merge cost. That is Runnalls's bound

    .. math:: B_{ij} = \frac{1}{2} \left( (\pi_i + \pi_j) \log \det \Sigma_{ij}
        - \pi_i \log \det \Sigma_i - \pi_j \log \det \Sigma_j \right),

    where :math:`\Sigma_{ij}` is the covariance of the merged pair. Only the covariances' diagonals are used.

    Attributes:
        population: the number of models: the parent and its offspring together.
        steps: EM steps in a generation.
        generations: how many may pass without a gain before the search ends.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(300, 1)) + np.repeat([[0], [20], [40]], 100, axis=0)
        >>> trainer = jaxgmm.trainer("swap", generations=3)
        >>> model = jaxgmm.fit(x, 3, trainer).model
        >>> np.allclose(np.sort(model.means[:, 0]), [0, 20, 40], atol=0.5)
        True

    References:
        Ueda, Nakano, Ghahramani and Hinton, "SMEM algorithm for mixture models", 2000.

        Runnalls, "Kullback-Leibler approach to Gaussian mixture reduction", 2007.
    """

    population: int = 4
    steps: int = 10
    generations: int = 10

    eager = True
    any_columns = True
    max_steps = 2000
    tolerance = 2e-5

    def __post_init__(self) -> None:
        at_least(self, population=2, steps=1, generations=1)

    @property
    def num_starts(self) -> int:
        return self.population

    @property
    def patience(self) -> int:
        return self.steps * self.generations

    def init(self, key: Array, starts: GMM) -> SwapState:
        return SwapState(models=starts, num_steps=starts.xp.zeros((), np.int32))

    def models(self, state: SwapState) -> GMM:
        return state.models

    def finish(self, key: Array, state: SwapState, stats: jaxgmm.Stats) -> GMM:
        return jaxgmm.m_step(stats)

    def step(self, key: Array, state: SwapState, stats: jaxgmm.Stats, measured: None) -> SwapState:
        xp = stats.model.xp
        updated = jaxgmm.reseed(jaxgmm.m_step(stats))
        num_steps = state.num_steps + 1
        if updated.num_components == 1:  # nothing to merge
            return SwapState(updated, num_steps)

        def next_generation() -> GMM:
            fitness = xp.nan_to_num(jaxgmm.fitness(stats), nan=-np.inf)
            parent = updated[xp.argmax(fitness)]
            offspring = _offspring(key, parent, self.population - 1)
            return jax.tree.map(lambda one, rest: xp.concatenate([one[None], rest]), parent, offspring)

        models = backend.cond(num_steps % self.steps == 0, next_generation, lambda: updated)
        return SwapState(models, num_steps)


def _offspring(key: Array, parent: GMM, count: int) -> GMM:
    """A stack of ``count`` copies of the parent, each after one random merge and one random split."""
    xp = parent.xp
    k, dims = parent.means.shape
    costs = merge_costs(parent.weights, parent.means, jaxgmm.column_variances(parent))

    pooled_variances = (parent.weights[:, None] * parent.variances).sum(0, keepdims=True)
    relative_variances = parent.variances / pooled_variances
    merge_ranks = _ranks(costs.min(1))
    split_ranks = _ranks(-parent.weights * relative_variances.mean(1))

    def merge_and_split(draws: Array) -> GMM:
        # The Gumbel-max trick picks rank r with odds of 1 / (r + 1)^2 to merge, and 1 / (r + 1) to split.
        gumbel = -xp.log(-xp.log(draws[: 2 * k].reshape(2, k)))
        removed = xp.argmax(gumbel[0] - 2 * xp.log1p(merge_ranks))
        kept = xp.argmin(costs[removed])

        # With two components, the merged one is all that there is to split.
        components = xp.arange(k)
        excluded = (components == removed) | ((components == kept) & (k > 2))
        split_scores = gumbel[1] - xp.log1p(split_ranks)
        to_split = xp.argmax(xp.where(excluded, -np.inf, split_scores))

        direction = (draws[2 * k :] - 0.5) * relative_variances[to_split]
        offset = SPLIT_OFFSET * direction / xp.linalg.norm(direction)
        return jaxgmm.split(_merge(parent, kept, removed), to_split, removed, offset)

    draws = backend.uniform(key, (count, 2 * k + dims))
    return backend.vmap(merge_and_split, draws.astype(parent.dtype))


def _ranks(values: Array) -> Array:
    """0 for the least value, and so on up. Equal values have the same rank."""
    return (values[None, :] < values[:, None]).sum(1).astype(values.dtype)


def merge_costs(weights: Array, means: Array, variances: Array) -> Array:
    """(K, K) Runnalls's bound on the likelihood lost by merging each pair of diagonal components."""
    xp = backend.namespace(means)
    k, dims = means.shape
    weighted_log_dets = weights * xp.log(variances).sum(1)

    def block_costs(block: Array) -> Array:
        """(B, K) the costs of merging each of the (B,) components in ``block`` with every component."""
        pair_weights = weights[block][:, None] + weights[None]
        proportions = (weights[None] / pair_weights)[..., None]
        offsets = means[None] - means[block][:, None]
        second_moments = variances[block][:, None] + proportions * offsets**2
        merged_variances = (1 - proportions) * second_moments + proportions * variances[None]
        merged_log_dets = pair_weights * xp.log(merged_variances).sum(2)
        costs = (merged_log_dets - weighted_log_dets[None] - weighted_log_dets[block][:, None]) / 2
        with_itself = xp.arange(k)[None] == block[:, None]
        return xp.where(with_itself, np.inf, costs)

    block_size = max(1, min(k, BLOCK_ELEMENTS // (k * dims)))
    num_blocks = math.ceil(k / block_size)
    padded = xp.minimum(xp.arange(num_blocks * block_size), k - 1)  # repeats the last component
    costs = backend.map(block_costs, padded.reshape(num_blocks, block_size)).reshape(-1, k)[:k]
    return xp.maximum(costs, costs.T)  # exactly symmetric, so that rounding cannot rank the two of a pair


def _merge(model: GMM, kept: Array, removed: Array) -> GMM:
    """Gives ``kept`` the pair's total weight and mean. Its variances are left for EM to fit."""
    pair_weight = model.weights[kept] + model.weights[removed]
    mean_shift = (model.means[removed] - model.means[kept]) * model.weights[removed] / pair_weight
    return model.replace(
        weights=backend.set_at(model.weights, kept, pair_weight),
        means=backend.set_at(model.means, kept, model.means[kept] + mean_shift),
    )


@jaxgmm.hookimpl
def register_trainers(register: jaxgmm.Register) -> None:
    register("swap", Swap)
