"""What a trainer and a scorer are."""

from dataclasses import dataclass, fields
from typing import Any

import jax
from jax import Array

from jaxgmm.core.components import reseed
from jaxgmm.core.degeneracy import fitness
from jaxgmm.core.e_step import e_step
from jaxgmm.core.families import FAMILIES
from jaxgmm.core.model import GMM, in_family
from jaxgmm.core.statistics import Stats, expected_statistics
from jaxgmm.runtime import arrays, random
from jaxgmm.runtime.dispatch import to_host

TRAINER_METHODS = {"update", "init", "models", "measure", "objective", "rejects", "unfinished", "step"}
METHODS = TRAINER_METHODS | {"undetermined", "finish", "score", "model_vectors", "stats_vector"}


@dataclass(frozen=True)
class Trainer:
    """A training method: a frozen dataclass of options, with pure methods.

    A trainer never reads the data. The loop measures ``models(state)`` in one pass and hands the statistics
    to ``step``; it also owns stopping, the history, the variance floor and the model to keep.

    For one model and an update from its statistics, override ``update`` alone. For a population, override
    ``init``, ``models`` and ``step``. The properties are static, and may be overridden by class attributes
    or fields.
    """

    @property
    def eager(self) -> bool:
        """A promise that its methods run on NumPy arrays too, so that small fits need not be compiled."""
        return False

    @property
    def any_columns(self) -> bool:
        """A promise that it refers to no particular column, so that a fit may leave redundant ones out."""
        return False

    @property
    def num_starts(self) -> int:
        """How many starting models ``init`` receives."""
        return 1

    @property
    def moments(self) -> str | None:
        """What each pass measures, as for ``e_step``."""
        return None

    @property
    def batch_rows(self) -> int | None:
        """If set, ``step`` runs after each random minibatch of about this many rows."""
        return None

    @property
    def families(self) -> tuple[str, ...]:
        """The covariance families that it can start from."""
        return tuple(FAMILIES)

    @property
    def accelerate(self) -> bool:
        """Whether the loop may extrapolate from ``update``'s results. For a smooth, deterministic update."""
        return False

    @property
    def regularised(self) -> bool:
        """Whether a prior keeps a component from gaining by few rows, so that such a one is no fault."""
        return False

    @property
    def max_steps(self) -> int:
        return 1000

    @property
    def tolerance(self) -> float | None:
        """The least gain in the objective a step; None follows the size of the model."""
        return None

    @property
    def patience(self) -> int:
        """The number of steps over which that gain is averaged."""
        return 10

    def update(self, key: Array, stats: Stats) -> GMM:
        """The next model, from the statistics of ``stats.model``."""
        raise NotImplementedError(f"{type(self).__name__} must define update, or else step")

    def init(self, key: Array, starts: GMM) -> Any:
        """The state, any pytree, from a stack of ``num_starts`` models. The first is plain EM's start."""
        if type(self).update is Trainer.update:
            return starts
        # The state keeps one structure, so it begins in the family that `update` returns.
        arguments = key, expected_statistics(starts[0], self.moments)
        updated = (
            self.update(*arguments) if arrays.is_eager(starts) else jax.eval_shape(self.update, *arguments)
        )
        return in_family(starts, updated.covariance)

    def models(self, state: Any) -> GMM:
        """The stack that the next pass measures."""
        return state

    def measure(self, state: Any, x: Array, weights: Array) -> Any:
        """Any further pytree that adds over blocks of rows. Rows with zero weight must add nothing."""
        return None

    def objective(self, state: Any, stats: Stats) -> Array | None:
        """For each of ``models(state)``, what the trainer raises, on the scale of a mean log-likelihood.

        The loop stops when this no longer rises, and keeps the model for which it was highest. With None, the
        default for one model, the fit runs until the model settles and returns the last.
        """
        return fitness(stats) if len(stats.counts) > 1 else None

    def rejects(self, state: Any, stats: Stats) -> Any:
        """Whether this pass measured only a trial that has failed. The loop then passes over it."""
        return False

    def unfinished(self, state: Any) -> Any:
        """Whether it has more to try, so that only ``max_steps`` may end the fit.

        The loop sees only models and objectives. A schedule, such as an annealing temperature, says here that
        it is still running.
        """
        return False

    def undetermined(self, model: GMM, rows: Any) -> Array | None:
        """(K,) which components of the loop's best model, fitted to so many rows, ``finish`` must mend."""
        return None

    def finish(self, key: Array, state: Any, stats: Stats) -> GMM | None:
        """One more update after the loop, from the statistics of its best model; None keeps that model.

        It is asked for if a component is ``undetermined``, or if the floor of a rounded column can be lifted.
        By default only a trainer that sets ``accelerate`` makes it, since its update is deterministic.
        """
        if not self.accelerate or type(self).measure is not Trainer.measure:
            return None
        return self.step(key, stats.model[None], jax.tree.map(lambda leaf: leaf[None], stats), None)[0]

    def step(self, key: Array, state: Any, stats: Stats, measured: Any) -> Any:
        """The next state. ``stats`` has a leading axis, with an entry for each of ``models(state)``."""

        def renew(key: Array, stats: Stats) -> GMM:
            model = self.update(key, stats)
            return reseed(to_host(model) if arrays.is_eager(key) else model)

        count = len(stats.counts)
        if count == 1:
            return renew(key, jax.tree.map(lambda leaf: leaf[0], stats))[None]
        return arrays.vmap(renew, random.split(key, count), stats)


@dataclass(frozen=True)
class Scorer:
    """A way to compare models on a sequence of frames: a frozen dataclass of options, with a pure method."""

    @property
    def eager(self) -> bool:
        """A promise that ``score`` runs on NumPy arrays too, so that small jobs need not be compiled."""
        return False

    def score(self, models: GMM, x: Array, weights: Array, background: GMM | None) -> Array:
        """(S,) a score for each of a stack of models; higher is likelier. Rows of zero weight are padding."""
        raise NotImplementedError(f"{type(self).__name__} must define score")


@dataclass(frozen=True)
class LinearScorer(Scorer):
    """A scorer that needs only the frames' counts and sums under the background, and so no frames.

    A score is the dot product of two vectors. A roster works out its people's once, and not for each clip.
    """

    def model_vectors(self, models: GMM, background: GMM) -> Array:
        """(S, E) for a stack of models that were adapted from the background."""
        raise NotImplementedError(f"{type(self).__name__} must define model_vectors")

    def stats_vector(self, stats: Stats) -> Array:
        """(E,) from ``counts``, ``first`` and ``total_weight``; ``stats.model`` is the background."""
        raise NotImplementedError(f"{type(self).__name__} must define stats_vector")

    def score(self, models: GMM, x: Array, weights: Array, background: GMM | None) -> Array:
        if background is None or background.num_components != models.num_components:
            name = type(self).__name__.lower()
            raise ValueError(f"the {name} scorer needs the background that the models were adapted from")
        vector = self.stats_vector(e_step(background, x, weights, "diagonal"))
        return arrays.matmul(self.model_vectors(models, background), vector[:, None])[:, 0]


def last_update(trainer: Trainer, key: Array, state: Any, stats: Stats) -> GMM | None:
    """The trainer's ``finish``. A subclass with its own ``step`` does not inherit one that ignores it."""
    deciding = next(kind for kind in type(trainer).__mro__ if {"finish", "step"} & vars(kind).keys())
    return vars(deciding).get("finish", Trainer.finish)(trainer, key, state, stats)


def runs_eagerly(plugin: Trainer | Scorer) -> bool:
    return promises(plugin, "eager")


def promises(plugin: Trainer | Scorer, name: str) -> bool:
    """A promise is not inherited by a subclass that brings methods of its own."""
    deciding = next(
        vars(kind) for kind in type(plugin).__mro__ if name in vars(kind) or METHODS & vars(kind).keys()
    )
    return name in deciding and bool(getattr(plugin, name))


def name_of(trainer: Trainer) -> str:
    """For messages: that of the innermost, if it wraps others."""
    inner = getattr(trainer, "trainer", None)
    return name_of(inner) if isinstance(inner, Trainer) else type(trainer).__name__


def check_options(plugin: Trainer | Scorer) -> None:
    """Equal instances share compiled code, so every option must take part in the comparison."""
    name = type(plugin).__name__
    if hidden := set(vars(plugin)) - {field.name for field in fields(plugin)}:
        raise ValueError(f"{name}'s option {min(hidden)!r} must be a field: use @dataclass(frozen=True)")
    try:
        hash(plugin)
    except TypeError as error:
        raise ValueError(f"{name}'s options must be hashable, such as numbers and tuples: {error}") from None
