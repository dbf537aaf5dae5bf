"""Population search by directed split and merge."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

import jaxgmm
from jaxgmm import GMM, backend
from jaxgmm_plugins._options import at_least

SPLIT_OFFSET = 0.8  # in deviations: the means of a Gaussian's two halves
NUMBERS_AT_ONCE = 2**18


class Search(NamedTuple):
    models: GMM  # the parent, and then its children
    age: Array


@dataclass(frozen=True)
class Swap(jaxgmm.Trainer):
    """Move components from where they are spare to where they are short, which EM alone cannot do.

    Each child merges two components that are cheap to merge, and splits a heavy, wide one. Parent and
    children take a few EM steps, and the likeliest becomes the next parent.

    Attributes:
        population: the parent and its children together.
        steps: EM steps in a generation.
        generations: how many may pass without a gain before the search ends.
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

    def init(self, key: Array, starts: GMM) -> Search:
        return Search(starts, starts.xp.zeros((), np.int32))

    def models(self, state: Search) -> GMM:
        return state.models

    def finish(self, key: Array, state: Search, stats: jaxgmm.Stats) -> GMM:
        return jaxgmm.m_step(stats)

    def step(self, key: Array, state: Search, stats: jaxgmm.Stats, measured: None) -> Search:
        xp, models, age = stats.model.xp, jaxgmm.reseed(jaxgmm.m_step(stats)), state.age + 1

        def next_generation() -> GMM:
            parent = models[xp.argmax(xp.nan_to_num(jaxgmm.fitness(stats), nan=-np.inf))]
            children = _children(key, parent, self.population - 1)
            return jax.tree.map(lambda one, rest: xp.concatenate([one[None], rest]), parent, children)

        if models.num_components == 1:
            return Search(models, age)
        return Search(backend.cond(age % self.steps == 0, next_generation, lambda: models), age)


def _children(key: Array, parent: GMM, count: int) -> GMM:
    xp, (k, dims) = parent.xp, parent.means.shape
    columns = parent.variances
    if parent.axes is not None:
        columns = xp.diagonal(jaxgmm.covariances(parent), axis1=1, axis2=2)
    costs = merge_costs(parent.weights, parent.means, columns)
    widths = parent.variances / (parent.weights[:, None] * parent.variances).sum(0, keepdims=True)
    spare, crowded = _ranks(costs.min(1)), _ranks(-parent.weights * widths.mean(1))

    def child(draws: Array) -> GMM:
        """Gumbel noise picks rank r with odds of 1 / (r + 1)^2 to merge, and 1 / (r + 1) to split."""
        gumbel = -xp.log(-xp.log(draws[: 2 * k].reshape(2, k)))
        removed = xp.argmax(gumbel[0] - 2 * xp.log1p(spare))
        kept = xp.argmin(costs[removed])
        # With two components, the merged one is all that there is to split.
        barred = (xp.arange(k) == removed) | ((xp.arange(k) == kept) & (k > 2))
        source = xp.argmax(xp.where(barred, -np.inf, gumbel[1] - xp.log1p(crowded)))
        direction = (draws[2 * k :] - 0.5) * widths[source]
        offset = SPLIT_OFFSET * direction / xp.linalg.norm(direction)
        return jaxgmm.split(_absorb(parent, kept, removed), source, removed, offset)

    draws = backend.uniform(key, (count, 2 * k + dims))
    return backend.vmap(child, draws.astype(parent.dtype))


def _ranks(values: Array) -> Array:
    return (values[None, :] < values[:, None]).sum(1).astype(values.dtype)


def merge_costs(weights: Array, means: Array, variances: Array) -> Array:
    """(K, K) Runnalls's bound on the likelihood lost by merging each pair of diagonal components."""
    xp, (k, dims) = backend.namespace(means), means.shape
    own = weights * xp.log(variances).sum(1)

    def with_each(group: Array) -> Array:
        total = weights[group][:, None] + weights[None]
        share, gaps = (weights[None] / total)[..., None], means[None] - means[group][:, None]
        merged = (1 - share) * (variances[group][:, None] + share * gaps**2) + share * variances[None]
        cost = (total * xp.log(merged).sum(2) - own[None] - own[group][:, None]) / 2
        return xp.where(xp.arange(k)[None] == group[:, None], np.inf, cost)

    size = max(1, min(k, NUMBERS_AT_ONCE // (k * dims)))
    groups = xp.minimum(xp.arange(-(-k // size) * size), k - 1).reshape(-1, size)
    costs = backend.map(with_each, groups).reshape(-1, k)[:k]
    return xp.maximum(costs, costs.T)  # or rounding would rank the two of a pair


def _absorb(model: GMM, kept: Array, removed: Array) -> GMM:
    """``kept`` takes over the weight of ``removed``, and their joint mean. EM soon fits its width."""
    total = model.weights[kept] + model.weights[removed]
    move = (model.means[removed] - model.means[kept]) * model.weights[removed] / total
    means = backend.set_at(model.means, kept, model.means[kept] + move)
    return model.replace(weights=backend.set_at(model.weights, kept, total), means=means)


@jaxgmm.hookimpl
def register_trainers(register: jaxgmm.Register) -> None:
    register("swap", Swap)
