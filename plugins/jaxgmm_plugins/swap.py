"""Population search by directed split and merge."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxgmm
from jaxgmm import GMM
from jaxgmm_plugins._options import at_least
from jaxgmm_plugins.em import EM

SPLIT_OFFSET = 0.8  # in deviations: the means of a Gaussian's two halves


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
        return Search(starts, jnp.int32(0))

    def models(self, state: Search) -> GMM:
        return state.models

    def step(self, key: Array, state: Search, stats: jaxgmm.Stats, measured: None) -> Search:
        models, age = EM().step(key, state.models, stats, None), state.age + 1

        def next_generation() -> GMM:
            parent = models[jnp.argmax(jnp.nan_to_num(jaxgmm.fitness(stats), nan=-jnp.inf))]
            children = _children(key, parent, self.population - 1)
            return jax.tree.map(lambda one, rest: jnp.concatenate([one[None], rest]), parent, children)

        if models.num_components == 1:
            return Search(models, age)
        return Search(lax.cond(age % self.steps == 0, next_generation, lambda: models), age)


def _children(key: Array, parent: GMM, count: int) -> GMM:
    k, dims = parent.means.shape
    columns = parent.variances
    if parent.axes is not None:
        columns = jnp.diagonal(jaxgmm.covariances(parent), axis1=1, axis2=2)
    costs = merge_costs(parent.weights, parent.means, columns)
    widths = parent.variances / (parent.weights[:, None] * parent.variances).sum(0, keepdims=True)
    spare, crowded = _ranks(costs.min(1)), _ranks(-parent.weights * widths.mean(1))

    def child(draws: Array) -> GMM:
        """Gumbel noise picks rank r with odds of 1 / (r + 1)^2 to merge, and 1 / (r + 1) to split."""
        gumbel = -jnp.log(-jnp.log(draws[: 2 * k].reshape(2, k)))
        removed = jnp.argmax(gumbel[0] - 2 * jnp.log1p(spare))
        kept = jnp.argmin(costs[removed])
        # With two components, the merged one is all that there is to split.
        barred = (jnp.arange(k) == removed) | ((jnp.arange(k) == kept) & (k > 2))
        source = jnp.argmax(jnp.where(barred, -jnp.inf, gumbel[1] - jnp.log1p(crowded)))
        direction = (draws[2 * k :] - 0.5) * widths[source]
        offset = SPLIT_OFFSET * direction / jnp.linalg.norm(direction)
        return jaxgmm.split(_absorb(parent, kept, removed), source, removed, offset)

    draws = jax.random.uniform(key, (count, 2 * k + dims), jnp.float32, minval=1e-7)
    return jax.vmap(child)(draws.astype(parent.dtype))


def _ranks(values: Array) -> Array:
    return (values[None, :] < values[:, None]).sum(1).astype(values.dtype)


def merge_costs(weights: Array, means: Array, variances: Array) -> Array:
    """(K, K) Runnalls's bound on the likelihood lost by merging each pair of diagonal components."""
    own = weights * jnp.log(variances).sum(1)

    def with_each(index: Array) -> Array:
        total = weights[index] + weights
        share = (weights / total)[:, None]
        gaps = means - means[index][None]
        merged = (1 - share) * (variances[index][None] + share * gaps**2) + share * variances
        cost = (total * jnp.log(merged).sum(1) - own - own[index]) / 2
        return jnp.where(jnp.arange(len(weights)) == index, jnp.inf, cost)

    return lax.map(with_each, jnp.arange(len(weights)))


def _absorb(model: GMM, kept: Array, removed: Array) -> GMM:
    """``kept`` takes over the weight of ``removed``, and their joint mean. EM soon fits its width."""
    total = model.weights[kept] + model.weights[removed]
    move = (model.means[removed] - model.means[kept]) * model.weights[removed] / total
    return model.replace(weights=model.weights.at[kept].set(total), means=model.means.at[kept].add(move))


@jaxgmm.hookimpl
def register_trainers(register: jaxgmm.Register) -> None:
    register("swap", Swap)
