"""A genetic algorithm with EM as one of its operators."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

import jaxgmm
from jaxgmm import GMM, backend
from jaxgmm_plugins._options import at_least
from jaxgmm_plugins.common_axes import CommonAxes
from jaxgmm_plugins.em import EM

LOCAL_TRAINERS = {"em": EM(), "common-axes": CommonAxes()}


class Evolution(NamedTuple):
    population: GMM
    fitness: Array
    brood: GMM  # the models now taking EM steps: offspring, or the population itself
    refining: Array  # whether the brood is the population itself
    steps_left: Array
    generation: Array


@dataclass(frozen=True)
class Genetic(jaxgmm.Trainer):
    """Evolve whole mixtures, with the mean log-likelihood as fitness.

    Parents are chosen by tournaments of two. A child takes some components from its second parent, is
    mutated, and then takes a few EM steps; the best of parents and children survive. The paper leaves the
    population, selection and survival open, and sets the other defaults.

    Attributes:
        population: the number of individuals, and of children in each generation.
        local: the EM operator, "em" or "common-axes". With the latter each individual has its own axes.
        crossover: components taken from the second parent; at most half of them all.
        mutation: the variance of the factors, with mean 1, that multiply every parameter.
        offspring_steps: EM steps for each child.
        refine_every: generations between spells of EM for the whole population.
        refine_steps: the length of such a spell.
        founder_steps: EM steps for the starts, before the first generation.
    """

    population: int = 8
    local: str = "em"
    crossover: int = 5
    mutation: float = 0.001
    offspring_steps: int = 5
    refine_every: int = 10
    refine_steps: int = 8
    founder_steps: int = 20

    eager = True
    any_columns = True
    families = ("diag", "common-axes")
    max_steps = 600
    tolerance = 2e-5

    def __post_init__(self) -> None:
        at_least(self, population=2, crossover=0, mutation=0.0, offspring_steps=1)
        at_least(self, refine_every=1, refine_steps=1, founder_steps=1)
        if self.local not in LOCAL_TRAINERS:
            raise ValueError(f"local must be {' or '.join(LOCAL_TRAINERS)}; got {self.local!r}")

    @property
    def num_starts(self) -> int:
        return self.population

    @property
    def moments(self) -> str | None:
        return LOCAL_TRAINERS[self.local].moments

    @property
    def patience(self) -> int:
        return self.refine_every * self.offspring_steps + self.refine_steps

    def init(self, key: Array, starts: GMM) -> Evolution:
        founders = LOCAL_TRAINERS[self.local].init(key, starts)
        xp = starts.xp
        unknown, zero = xp.full(self.population, -np.inf, starts.dtype), xp.zeros((), np.int32)
        return Evolution(founders, unknown, founders, zero == 0, zero + self.founder_steps, zero)

    def models(self, state: Evolution) -> GMM:
        return state.brood

    def finish(self, key: Array, state: Evolution, stats: jaxgmm.Stats) -> GMM:
        return jaxgmm.m_step(stats)

    def step(self, key: Array, state: Evolution, stats: jaxgmm.Stats, measured: None) -> Evolution:
        brood = jaxgmm.reseed(LOCAL_TRAINERS[self.local].update(key, stats))  # both updates take a stack
        state = state._replace(brood=brood, steps_left=state.steps_left - 1)
        # The fitness is from before the last EM step: measuring after it would cost a pass of its own.
        return backend.cond(
            state.steps_left > 0, lambda: state, lambda: self._turn(key, state, jaxgmm.fitness(stats))
        )

    def _turn(self, key: Array, state: Evolution, brood_fitness: Array) -> Evolution:
        """Choose the survivors, and set the next brood going."""
        xp = state.brood.xp
        replaced = state.refining & xp.isfinite(brood_fitness)
        fitness = xp.concatenate([xp.where(replaced, -np.inf, state.fitness), brood_fitness])
        fitness = xp.where(xp.isnan(fitness), -np.inf, fitness)
        survivors = backend.top_k(fitness, self.population)
        population = jax.tree.map(
            lambda *both: xp.concatenate(both)[survivors], state.population, state.brood
        )
        generation = state.generation + (~state.refining).astype(np.int32)
        refining = ~state.refining & (generation % self.refine_every == 0)
        children = self._children(key, population)
        brood = backend.choose(refining, population, children)
        steps = xp.where(refining, self.refine_steps, self.offspring_steps).astype(np.int32)
        return Evolution(population, fitness[survivors], brood, refining, steps, generation)

    def _children(self, key: Array, ranked: GMM) -> GMM:
        """``ranked`` is sorted by fitness, so the lower index wins a tournament."""
        xp, (size, k, dims) = ranked.xp, ranked.means.shape
        choice_key, noise_key = backend.split(key)
        draws = backend.uniform(choice_key, (size, 4 + k))
        first = (draws[:, :2].min(1) * size).astype(np.int32)
        second = (draws[:, 2:4].min(1) * (size - 1)).astype(np.int32)
        taken = xp.argsort(draws[:, 4:], axis=1, stable=True) < min(self.crossover, k // 2)
        children = backend.vmap(
            cross, ranked[first], ranked[xp.where(second >= first, second + 1, second)], taken
        )
        noise = backend.normal(noise_key, (size, k, 1 + 2 * dims)).astype(ranked.dtype)
        return backend.vmap(mutate, children, 1 + self.mutation**0.5 * noise)


def cross(mother: GMM, father: GMM, taken: Array) -> GMM:
    """The mother, with the father's components, each as a unit, where ``taken`` (K,) holds."""
    if mother.axes is not None:
        father = jaxgmm.rotate(father, mother.axes)
    xp = mother.xp
    return mother.replace(
        weights=xp.where(taken, father.weights, mother.weights),
        means=xp.where(taken[:, None], father.means, mother.means),
        variances=xp.where(taken[:, None], father.variances, mother.variances),
    )


def mutate(model: GMM, factors: Array) -> GMM:
    """Multiply each parameter by its entry of ``factors`` (K, 1 + 2 D).

    Means are measured from the mixture's own mean, so that shifting the data changes nothing.
    """
    dims = model.num_dimensions
    centre = (model.weights[:, None] * model.means).sum(0, keepdims=True) / model.weights.sum()
    weights = model.weights * abs(factors[:, 0])
    return model.replace(
        weights=weights / weights.sum(),
        means=centre + (model.means - centre) * factors[:, 1 : 1 + dims],
        variances=model.variances * abs(factors[:, 1 + dims :]),
    )


@jaxgmm.hookimpl
def register_trainers(register: jaxgmm.Register) -> None:
    register("genetic", Genetic)
