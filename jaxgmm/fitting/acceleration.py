"""Safeguarded momentum for a trainer whose update creeps, as EM's does."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgmm.core.blocks import choose
from jaxgmm.core.model import GMM
from jaxgmm.core.statistics import Stats
from jaxgmm.protocols import Trainer

# The most that one extrapolation may add to the logarithm of a weight or a variance.
LONGEST_LOG_STEP = 1.0


class Momentum(NamedTuple):
    trial: GMM  # what the next pass measures
    plain: GMM  # the update's own result, to go on from if the trial disappoints
    objective: Array  # of the last trial that was kept
    streak: Array  # trials kept in a row
    enabled: Array


@dataclass(frozen=True)
class Accelerated:
    """Nesterov's extrapolation with restarts: still one pass a step.

    Each trial lies beyond the update's result, along its last move. A trial that lowers the objective is
    dropped, at the cost of its pass, and the momentum builds again from nothing.
    """

    trainer: Trainer

    def init(self, models: GMM, enabled: Array) -> Momentum:
        return Momentum(models, models, jnp.array(-jnp.inf, models.dtype), jnp.int32(0), enabled)

    def drops(self, state: Momentum, objective: Array) -> Array:
        return (state.streak > 1) & ~(objective >= state.objective)

    def step(self, key: Array, state: Momentum, stats: Stats, objective: Array) -> Momentum:
        plain = self.trainer.step(key, stats.model, stats, None)
        streak = state.streak.astype(plain.dtype)
        trial = choose(state.streak > 0, _beyond(state.plain, plain, streak / (streak + 3)), plain)
        kept = Momentum(trial, plain, objective, jnp.where(state.enabled, state.streak + 1, 0), state.enabled)
        return choose(
            self.drops(state, objective), state._replace(trial=state.plain, streak=jnp.int32(0)), kept
        )


def _beyond(old: GMM, new: GMM, rate: Array) -> GMM:
    """Weights and variances move in logarithms, which keeps them positive and the path free of units."""

    def scaled(old: Array, new: Array) -> Array:
        move = jnp.where((old > 0) & (new > 0), jnp.log(new / old), 0)
        return new * jnp.exp(jnp.clip(rate * move, -LONGEST_LOG_STEP, LONGEST_LOG_STEP))

    linear = jax.tree.map(lambda old, new: new + rate * (new - old), old, new)
    return linear.replace(
        weights=scaled(old.weights, new.weights),
        variances=scaled(old.variances, new.variances),
        axes=new.axes if new.covariance == "common-axes" else linear.axes,
    )
