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


class GeneticState(NamedTuple):
    """The population, and the models that are competing to join it."""

    population: GMM  # a stack, fittest first
    fitness: Array  # of each individual
    candidates: GMM  # the stack now taking EM steps: the offspring, or the population while it is refined
    refining: Array  # whether the candidates are the population itself
    steps_left: Array  # EM steps until the next selection
    generation: Array


@dataclass(frozen=True)
class Genetic(jaxgmm.Trainer):
    """A genetic algorithm over whole mixtures, with EM as its local search.

    Fitness is the mean log-likelihood, penalised for degenerate components (see ``jaxgmm.fitness``). Each
    generation has four stages:

    1. Parents are chosen by tournaments of two.
    2. Each offspring copies one parent, and takes some whole components from the other (crossover).
    3. Its parameters are multiplied by random factors (mutation), and it takes a few EM steps.
    4. The fittest of the parents and the offspring survive.

    The published method leaves the population size, selection and survival open, and sets the other defaults.

    Attributes:
        population: the number of individuals, and of offspring in each generation.
        local: the EM operator, "em" or "common-axes". With the latter each individual has its own axes.
        crossover: the number of components taken from the second parent; at most half of them all.
        mutation: the variance of the normal factors, with mean 1, that multiply every parameter.
        offspring_steps: EM steps for each offspring.
        refine_every: the number of generations between refinements of the whole population by EM.
        refine_steps: EM steps in such a refinement.
        founder_steps: EM steps for the initial population, before the first generation.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> x = np.concatenate([rng.normal(0, 1, (100, 2)), rng.normal(10, 1, (300, 2))])
        >>> trainer = jaxgmm.trainer("genetic", population=4, founder_steps=5)
        >>> model = jaxgmm.fit(x, 2, trainer).model
        >>> print(np.sort(model.weights).round(2))
        [0.25 0.75]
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

    def init(self, key: Array, starts: GMM) -> GeneticState:
        xp = starts.xp
        initial_population = LOCAL_TRAINERS[self.local].init(key, starts)
        zero = xp.zeros((), np.int32)
        return GeneticState(
            population=initial_population,
            fitness=xp.full(self.population, -np.inf, starts.dtype),
            candidates=initial_population,
            refining=xp.ones((), bool),
            steps_left=zero + self.founder_steps,
            generation=zero,
        )

    def models(self, state: GeneticState) -> GMM:
        return state.candidates

    def finish(self, key: Array, state: GeneticState, stats: jaxgmm.Stats) -> GMM:
        return jaxgmm.m_step(stats)

    def step(self, key: Array, state: GeneticState, stats: jaxgmm.Stats, measured: None) -> GeneticState:
        updated = LOCAL_TRAINERS[self.local].update(key, stats)  # both updates take a stack
        state = state._replace(candidates=jaxgmm.reseed(updated), steps_left=state.steps_left - 1)

        def next_generation() -> GeneticState:
            # This fitness is from before the last EM step: evaluating it after would cost another pass.
            return self._next_generation(key, state, jaxgmm.fitness(stats))

        return backend.cond(state.steps_left > 0, lambda: state, next_generation)

    def _next_generation(self, key: Array, state: GeneticState, candidate_fitness: Array) -> GeneticState:
        """Selects the survivors, and then either breeds from them or begins to refine them."""
        xp = state.candidates.xp
        population, fitness = self._survivors(state, candidate_fitness)
        were_offspring = ~state.refining
        generation = state.generation + were_offspring.astype(np.int32)
        refining = were_offspring & (generation % self.refine_every == 0)
        offspring = self._offspring(key, population)
        return GeneticState(
            population=population,
            fitness=fitness,
            candidates=backend.choose(refining, population, offspring),
            refining=refining,
            steps_left=xp.where(refining, self.refine_steps, self.offspring_steps).astype(np.int32),
            generation=generation,
        )

    def _survivors(self, state: GeneticState, candidate_fitness: Array) -> tuple[GMM, Array]:
        """The fittest of the population and the candidates, best first, and their fitness."""
        xp = state.candidates.xp
        # A refined individual replaces its earlier self, or the population would fill with near-copies.
        superseded = state.refining & xp.isfinite(candidate_fitness)
        parent_fitness = xp.where(superseded, -np.inf, state.fitness)
        fitness = xp.concatenate([parent_fitness, candidate_fitness])
        fitness = xp.where(xp.isnan(fitness), -np.inf, fitness)
        fittest = backend.top_k(fitness, self.population)

        def select(parents: Array, candidates: Array) -> Array:
            return xp.concatenate([parents, candidates])[fittest]

        return jax.tree.map(select, state.population, state.candidates), fitness[fittest]

    def _offspring(self, key: Array, population: GMM) -> GMM:
        """Selection, crossover and mutation, for a population that is sorted with the fittest first."""
        xp = population.xp
        size, k, dims = population.means.shape
        choice_key, mutation_key = backend.split(key)
        draws = backend.uniform(choice_key, (size, 4 + k))

        # The lower of two random indices wins a tournament. The second tournament leaves out the mother.
        mothers = (draws[:, :2].min(1) * size).astype(np.int32)
        among_others = (draws[:, 2:4].min(1) * (size - 1)).astype(np.int32)
        fathers = xp.where(among_others >= mothers, among_others + 1, among_others)

        permutations = xp.argsort(draws[:, 4:], axis=1, stable=True)
        from_father = permutations < min(self.crossover, k // 2)
        offspring = backend.vmap(cross, population[mothers], population[fathers], from_father)

        noise = backend.normal(mutation_key, (size, k, 1 + 2 * dims)).astype(population.dtype)
        factors = 1 + self.mutation**0.5 * noise
        return backend.vmap(mutate, offspring, factors)


def cross(mother: GMM, father: GMM, from_father: Array) -> GMM:
    """Crossover: the mother, with the father's whole components where the (K,) mask is set."""
    if mother.axes is not None:
        father = jaxgmm.rotate(father, mother.axes)
    xp = mother.xp
    return mother.replace(
        weights=xp.where(from_father, father.weights, mother.weights),
        means=xp.where(from_father[:, None], father.means, mother.means),
        variances=xp.where(from_father[:, None], father.variances, mother.variances),
    )


def mutate(model: GMM, factors: Array) -> GMM:
    """Mutation: multiplies each parameter by its entry of the (K, 1 + 2 D) ``factors``.

    Means are scaled about the mixture's own mean, so that shifting the data changes nothing.
    """
    dims = model.num_dimensions
    weight_factors = abs(factors[:, 0])
    mean_factors = factors[:, 1 : 1 + dims]
    variance_factors = abs(factors[:, 1 + dims :])

    centre = (model.weights[:, None] * model.means).sum(0, keepdims=True) / model.weights.sum()
    weights = model.weights * weight_factors
    return model.replace(
        weights=weights / weights.sum(),
        means=centre + (model.means - centre) * mean_factors,
        variances=model.variances * variance_factors,
    )


@jaxgmm.hookimpl
def register_trainers(register: jaxgmm.Register) -> None:
    register("genetic", Genetic)
