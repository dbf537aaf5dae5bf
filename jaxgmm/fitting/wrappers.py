"""Trainers that wrap a trainer: momentum, and scikit-learn's regulariser."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxgmm.core.factors import column_precisions
from jaxgmm.core.geometry import diagonal_along_axes
from jaxgmm.core.model import GMM
from jaxgmm.core.statistics import Stats
from jaxgmm.fitting.extrapolation import extrapolated
from jaxgmm.protocols import Trainer, last_update, runs_eagerly
from jaxgmm.runtime.arrays import choose, cond


def _delegated(name: str) -> Any:
    return property(lambda self: getattr(self.trainer, name))


@dataclass(frozen=True)
class Wrapper(Trainer):
    trainer: Trainer

    num_starts, moments, batch_rows = map(_delegated, ("num_starts", "moments", "batch_rows"))
    max_steps, tolerance, patience = map(_delegated, ("max_steps", "tolerance", "patience"))
    families, accelerate, regularised = map(_delegated, ("families", "accelerate", "regularised"))
    init, models, measure, rejects = map(_delegated, ("init", "models", "measure", "rejects"))
    has_measure, unfinished, undetermined = map(_delegated, ("has_measure", "unfinished", "undetermined"))


@dataclass(frozen=True)
class Ridge(Wrapper):
    """A trainer with a constant added to every variance, as by scikit-learn's ``reg_covar``.

    Attributes:
        trainer: an instance, from ``jaxgmm.trainer``.
        amount: what each update adds to the diagonal of each covariance, in the columns' squared units.
        settles: whether the fit returns the update's fixed point, as scikit-learn's EM does, and not the best
            model by the penalised objective.

    Example:
        >>> ridge = jaxgmm.Ridge(jaxgmm.trainer("em"), 0.5)
        >>> print(jaxgmm.fit([[-1.0], [1.0]], 1, ridge).model.variances)
        [[1.5]]
    """

    amount: float
    settles: bool = False

    eager = property(lambda self: runs_eagerly(self.trainer))

    def __post_init__(self) -> None:
        if not isinstance(self.trainer, Trainer) or np.ndim(self.amount) or not 0 <= self.amount < np.inf:
            raise ValueError(f"Ridge takes jaxgmm.trainer(name) and one number, zero or more; got {self!r}")

    def step(self, key: Array, state: Any, stats: Stats, measured: Any) -> Any:
        return self.trainer.step(key, state, stats.with_noise(self._amounts(stats.model)), measured)

    def objective(self, state: Any, stats: Stats) -> Array | None:
        """The trainer's own, less what rows with that much noise would lose."""
        stated, model = self.trainer.objective(state, stats), stats.model
        if stated is None or self.settles:
            return None
        widths = diagonal_along_axes(model, self._amounts(model)) / model.variances
        if model.loadings is not None:
            widths = self.amount * column_precisions(model)
        return stated - (model.weights * widths.sum(-1)).sum(-1) / 2

    def finish(self, key: Array, state: Any, stats: Stats) -> GMM | None:
        return last_update(self.trainer, key, state, stats.with_noise(self._amounts(stats.model)))

    def _amounts(self, model: GMM) -> Array:
        return model.xp.full_like(model.variances, self.amount)


class Momentum(NamedTuple):
    trial: GMM  # what the next pass measures
    plain: GMM  # the update's own result, to go on from if the trial disappoints
    objective: Array  # the objective, or else the likelihood, of the last trial that was kept
    streak: Array  # trials kept in a row. From -1, since the move away from the start shows no trend.


@dataclass(frozen=True)
class Accelerated(Wrapper):
    """Nesterov's extrapolation with restarts, for an update that creeps as EM's does: still one pass a step.

    Each trial lies beyond the update's result, along its last move. A trial that lowers the objective is
    rejected, at the cost of its pass, and the momentum builds again. A tolerance of 0 turns it off.

    Attributes:
        independent: whether each model of the stack is a fit of its own, and not one of a population.
    """

    independent: bool = False

    def init(self, key: Array, starts: GMM) -> Momentum:
        models = self.trainer.init(key, starts)
        xp, shape = starts.xp, starts.weights.shape[:1] if self.independent else ()
        return Momentum(models, models, xp.zeros(shape, starts.dtype), xp.full(shape, -1, np.int32))

    def models(self, state: Momentum) -> GMM:
        return state.trial

    def measure(self, state: Momentum, x: Array, weights: Array) -> Any:
        return self.trainer.measure(state.trial, x, weights)

    def objective(self, state: Momentum, stats: Stats) -> Array | None:
        return self.trainer.objective(state.trial, stats)

    def unfinished(self, state: Momentum) -> Any:
        return self.trainer.unfinished(state.trial)

    def finish(self, key: Array, state: Momentum, stats: Stats) -> GMM | None:
        return last_update(self.trainer, key, state.trial, stats)

    def _objective(self, state: Momentum, stats: Stats) -> Array:
        stated = self.objective(state, stats)
        objectives = stats.log_likelihood if stated is None else stated
        return objectives if self.independent else objectives.max()

    def rejects(self, state: Momentum, stats: Stats) -> Any:
        return (state.streak > 1) & ~(self._objective(state, stats) >= state.objective)

    def step(self, key: Array, state: Momentum, stats: Stats, measured: Any) -> Momentum:
        assert stats.tolerance is not None
        plain = self.trainer.step(key, stats.model, stats, measured)
        streak = state.streak.astype(plain.dtype)

        rate = plain.xp.maximum(streak, 0) / (streak + 3)
        beyond = partial(extrapolated, state.plain, plain, rate, stats.column_floor)
        trial = cond((rate > 0).any(), beyond, lambda: plain)
        longer = choose(stats.tolerance[0] > 0, state.streak + 1, state.streak)
        kept = Momentum(trial, plain, self._objective(state, stats), longer)
        return choose(
            self.rejects(state, stats), state._replace(trial=state.plain, streak=0 * state.streak), kept
        )


def as_run(trainer: Trainer) -> Trainer:
    """The trainer as the loop runs it."""
    return Accelerated(trainer) if trainer.accelerate else trainer
