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

    A trainer never reads the data. The loop runs the E-step on ``models(state)``, and hands the sufficient
    statistics to ``step``. It also owns stopping, the history, the variance floor and the model to keep.

    For one model and an update from its statistics, override ``update`` alone. For a population, override
    ``init``, ``models`` and ``step``. The properties are static, and may be overridden by class attributes
    or fields. A subclass that brings methods of its own must set ``eager`` and ``any_columns`` again.

    Example:
        >>> class EqualWeights(jaxgmm.Trainer):
        ...     eager = True
        ...
        ...     def update(self, key, stats):
        ...         model = jaxgmm.m_step(stats)
        ...         return model.replace(weights=0 * model.weights + 1 / model.num_components)
        >>> x = np.random.default_rng(0).normal(size=(100, 2))
        >>> jaxgmm.fit(x, 2, EqualWeights()).model.weights.tolist()
        [0.5, 0.5]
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
        """How many initial models ``init`` receives."""
        return 1

    @property
    def moments(self) -> str | None:
        """The moments that each pass accumulates, as for ``e_step``."""
        return None

    @property
    def has_measure(self) -> bool:
        """Whether each pass must call ``measure``; by default, whether the class defines it."""
        return type(self).measure is not Trainer.measure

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
        """The most steps, unless the caller says."""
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
        """The M-step of a single model.

        Args:
            key: a random key for this call.
            stats: the sufficient statistics of ``stats.model``.

        Returns:
            The next model.
        """
        raise NotImplementedError(f"{type(self).__name__} must define update, or else step")

    def init(self, key: Array, starts: GMM) -> Any:
        """The first state.

        Args:
            key: a random key for this call.
            starts: a stack of ``num_starts`` initial models. The first is plain EM's.

        Returns:
            Any pytree of arrays; by default the stack.
        """
        if type(self).update is Trainer.update:
            return starts
        # The state keeps one structure, so it begins in the family that `update` returns.
        arguments = key, expected_statistics(starts[0], self.moments)
        updated = (
            self.update(*arguments) if arrays.is_eager(starts) else jax.eval_shape(self.update, *arguments)
        )
        return in_family(starts, updated.covariance)

    def models(self, state: Any) -> GMM:
        """The models for the next E-step.

        Args:
            state: as ``init`` or ``step`` gave it.

        Returns:
            A stack of S models.
        """
        return state

    def measure(self, state: Any, x: Array, weights: Array) -> Any:
        """Any statistics beyond those of the E-step.

        Args:
            state: as ``init`` or ``step`` gave it.
            x: (B, D) a block of rows.
            weights: (B,) their weights. A row with none must add nothing.

        Returns:
            A pytree that adds over blocks, and whose total ``step`` receives.
        """
        return None

    def objective(self, state: Any, stats: Stats) -> Array | None:
        """What the trainer raises. The loop stops when it no longer rises, and keeps the best model by it.

        Args:
            state: as ``init`` or ``step`` gave it.
            stats: the sufficient statistics of ``models(state)``, with a leading axis of S.

        Returns:
            (S,) on the scale of a mean log-likelihood. With None, the default for one model, the fit runs
            until the model settles, and returns the last.
        """
        return fitness(stats) if len(stats.counts) > 1 else None

    def rejects(self, state: Any, stats: Stats) -> Any:
        """Whether this pass evaluated only a trial that has failed. The loop then passes over it.

        Args:
            state: as ``init`` or ``step`` gave it.
            stats: the sufficient statistics of ``models(state)``, with a leading axis of S.

        Returns:
            A boolean scalar.
        """
        return False

    def unfinished(self, state: Any) -> Any:
        """Whether it has more to try, so that only ``max_steps`` may end the fit.

        The loop sees only models and objectives. A schedule, such as an annealing temperature, says here that
        it is still running.

        Args:
            state: as ``init`` or ``step`` gave it.

        Returns:
            A boolean scalar.
        """
        return False

    def undetermined(self, model: GMM, rows: Any) -> Array | None:
        """Which components have too few rows, so that ``finish`` must regularise them.

        Args:
            model: the loop's best.
            rows: how many it was fitted to.

        Returns:
            (K,) flags, or None if it never does.
        """
        return None

    def finish(self, key: Array, state: Any, stats: Stats) -> GMM | None:
        """One more update after the loop.

        It is asked for if a component is ``undetermined``, or if the floor of a rounded column can be lifted.

        Args:
            key: a random key for this call.
            state: the last one.
            stats: the sufficient statistics of the loop's best model.

        Returns:
            The model to return, or None to keep that one. By default a trainer that sets ``accelerate``, and
            has no ``measure``, takes one more ``step``.
        """
        if not self.accelerate or self.has_measure:
            return None
        return self.step(key, stats.model[None], jax.tree.map(lambda leaf: leaf[None], stats), None)[0]

    def step(self, key: Array, state: Any, stats: Stats, measured: Any) -> Any:
        """One update. By default, ``update`` of each model.

        Args:
            key: a random key for this call.
            state: as ``init`` or ``step`` gave it.
            stats: the sufficient statistics of ``models(state)``, with a leading axis of S.
            measured: the total of ``measure``.

        Returns:
            The next state, with the same structure and shapes.
        """

        def renew(key: Array, stats: Stats) -> GMM:
            model = self.update(key, stats)
            return reseed(to_host(model) if model.xp is not stats.model.xp else model)

        count = len(stats.counts)
        if count == 1:
            return renew(key, jax.tree.map(lambda leaf: leaf[0], stats))[None]
        return arrays.vmap(renew, random.split(key, count), stats)


@dataclass(frozen=True)
class Scorer:
    """A way to compare models on a sequence of frames: a frozen dataclass of options, with a pure method.

    Example:
        >>> class Worst(jaxgmm.Scorer):
        ...     def score(self, models, x, weights, background):
        ...         return jax.numpy.where(weights[None] > 0, jaxgmm.log_prob(models, x), np.inf).min(1)
        >>> print(jaxgmm.score([jaxgmm.GMM([1.0], [[0.0]], [[1.0]])], [[0.0], [1.0]], Worst()))
        [-1.4189]
    """

    @property
    def eager(self) -> bool:
        """A promise that ``score`` runs on NumPy arrays too, so that small jobs need not be compiled."""
        return False

    def score(self, models: GMM, x: Array, weights: Array, background: GMM | None) -> Array:
        """Score the frames against each model.

        Args:
            models: a stack of S models.
            x: (N, D) frames.
            weights: (N,) their weights. Rows with none are padding.
            background: the universal background model (UBM), if the caller gave one.

        Returns:
            (S,) scores. Higher is likelier.
        """
        raise NotImplementedError(f"{type(self).__name__} must define score")


@dataclass(frozen=True)
class LinearScorer(Scorer):
    """A scorer that needs only the frames' sufficient statistics under the background model.

    A score is the dot product of two vectors. A roster works out its people's once, and not for each clip.

    Example:
        >>> isinstance(jaxgmm.scorer("cosine"), jaxgmm.LinearScorer)
        True
    """

    def model_vectors(self, models: GMM, background: GMM) -> Array:
        """The models' side of the dot product.

        Args:
            models: a stack of S models that were adapted from the background.
            background: the universal background model (UBM).

        Returns:
            (S, E) vectors.
        """
        raise NotImplementedError(f"{type(self).__name__} must define model_vectors")

    def stats_vector(self, stats: Stats) -> Array:
        """The frames' side of the dot product.

        Args:
            stats: their ``counts``, ``first`` and ``total_weight``. ``stats.model`` is the background.

        Returns:
            An (E,) vector.
        """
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
