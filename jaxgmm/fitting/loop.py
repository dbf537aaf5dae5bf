"""The one loop, as pure functions. It owns the passes, the history, finiteness and the floor.

A step is a ``visit`` to each part of the data, whose sums add; an ``epoch`` of any minibatches; and then
``conclude``. The first pass measures the start and is not counted, so that step n's likelihood is that of
the model after n updates.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxgmm.core.e_step import accumulate
from jaxgmm.core.floors import admissible
from jaxgmm.core.model import GMM
from jaxgmm.core.statistics import Accumulator, Stats, resolve_moments
from jaxgmm.fitting import convergence
from jaxgmm.fitting.convergence import Outcome, Settings, Standing
from jaxgmm.fitting.wrappers import measures
from jaxgmm.protocols import Trainer, name_of
from jaxgmm.runtime import arrays, random
from jaxgmm.runtime.arrays import any_in_batch, choose, cond, namespace
from jaxgmm.runtime.blocks import block_rows, sum_blocks
from jaxgmm.runtime.random import fold_in


class LoopState(NamedTuple):
    key: Array  # raw words, which can be copied to the host
    settings: Settings
    state: Any  # the trainer's
    standing: Standing


@dataclass(frozen=True)
class Loop:
    """``copies`` fits run side by side; ``devices`` share the rows along the mesh axis ``axis``."""

    trainer: Trainer
    copies: int = 1
    axis: str | None = None
    devices: int = 1
    missing: bool = False  # whether NaN cells are unobserved

    def begin(self, key: Array, starts: GMM, settings: Settings) -> LoopState:
        state = jax.tree.map(lambda leaf: _firm(leaf, starts.xp), self.trainer.init(fold_in(key, 0), starts))
        return LoopState(key, settings, state, Standing.before(self._proposed(state)[0]))

    def _proposed(self, state: Any) -> GMM:
        models = self.trainer.models(state)
        if not isinstance(models, GMM) or not models.is_stack:
            raise ValueError(f"{name_of(self.trainer)}.models must return a stack of models")
        return models

    def models(self, state: Any, settings: Settings) -> GMM:
        """What the trainer proposes, as true mixtures above the floor, so that likelihoods compare."""
        return admissible(self._proposed(state), settings.floors)

    def _sums(
        self, models: GMM, state: Any, x: Array, weights: Array, stepping: bool
    ) -> tuple[Accumulator, Any]:
        moments = resolve_moments(models, self.trainer.moments)
        sums, measured = accumulate(models, x, weights, moments, self.copies, self.missing), None
        if stepping and measures(self.trainer):
            rows = block_rows(self.copies * models.means.size)
            measured = sum_blocks(
                lambda x, weights: self.trainer.measure(state, x, weights), x, weights, rows
            )
        return (sums, measured) if self.axis is None else lax.psum((sums, measured), self.axis)

    def visit(self, fit: LoopState, models: GMM, x: Array, weights: Array) -> tuple[Accumulator, Any]:
        """The sums of one part of the data, and what the trainer measures there."""
        if self.copies > 1:  # the CPU kernel skips a model without weights, so finished fits cost nothing
            models = models.replace(weights=models.xp.where(fit.standing.running, models.weights, 0))
        return self._sums(models, fit.state, x, weights, stepping=self.trainer.batch_rows is None)

    def epoch(self, fit: LoopState, x: Array, weights: Array) -> Any:
        """The state after a step on each random minibatch of these rows; as it was, for other trainers."""
        if self.trainer.batch_rows is None:
            return fit.state
        keys = random.split(_step_key(fit), 2)
        xp, size = namespace(x), min(len(x), -(-self.trainer.batch_rows // self.devices))
        order = xp.argsort(xp.where(weights != 0, random.uniform(keys[0], weights.shape), 2), stable=True)
        rows = (weights != 0).sum(dtype=np.int32)
        batches = -(-rows // size) if self.axis is None else lax.pmax(-(-rows // size), self.axis)

        def minibatch(index: Array, state: Any) -> Any:
            # Dealt like cards, so that no batch is a remnant.
            places = index + batches * xp.arange(size, dtype=np.int32)
            chosen = order[xp.minimum(places, len(x) - 1)]
            models = self.models(state, fit.settings)
            own = xp.where(places < rows, weights[chosen], 0)
            sums, measured = self._sums(models, state, x[chosen], own, stepping=True)
            return self._step(
                fold_in(keys[1], index), state, _statistics(models, sums, fit.settings), measured
            )

        return arrays.fori_loop(0, batches, minibatch, fit.state)

    def conclude(
        self, fit: LoopState, models: GMM, state: Any, totals: tuple[Accumulator, Any]
    ) -> tuple[LoopState, Array]:
        """The fit after a whole pass, and that step's likelihood: minus infinity if it failed."""
        stats, trainer = _statistics(models, totals[0], fit.settings), self.trainer
        stated, rejected = (
            trainer.objective(fit.state, stats),
            models.xp.asarray(trainer.rejects(fit.state, stats)),
        )
        outcome = self._outcome(stats, stated, rejected)
        if trainer.batch_rows is None:
            state = self._step(_step_key(fit), state, stats, totals[1])
        if stated is None:
            verdict = cond(  # with no tolerance, nothing hangs on how far the model moved
                any_in_batch(fit.settings.tolerance > 0),
                lambda: convergence.settling(fit.standing, outcome),
                lambda: convergence.Verdict(outcome.usable, *[models.xp.zeros_like(outcome.objective)] * 2),
            )
        else:
            verdict = convergence.climbing(fit.standing, outcome, searching=len(models.weights) > 1)
        standing = convergence.judge(fit.standing, outcome, verdict, fit.settings, trainer.unfinished(state))
        reported = choose(rejected, fit.standing.log_likelihood, outcome.log_likelihood)
        return LoopState(fit.key, fit.settings, state, standing), reported

    def _outcome(self, stats: Stats, stated: Any, rejected: Array) -> Outcome:
        models, likelihoods = stats.model, stats.log_likelihood
        xp = models.xp
        objectives = likelihoods if stated is None else xp.asarray(stated, likelihoods.dtype).reshape(-1)
        if objectives.shape != likelihoods.shape:
            raise ValueError(f"{name_of(self.trainer)}.objective must return one number a model")
        # Any number that is not finite spoils its model's likelihood, unless its component has no weight.
        sound = xp.isfinite(likelihoods + objectives + (0 * models.means + 0 * models.variances).sum((1, 2)))
        likelihoods, objectives = xp.where(sound, likelihoods, -np.inf), xp.where(sound, objectives, -np.inf)
        at = objectives.argmax()
        by_likelihood = sound[at] & (objectives[at] == likelihoods[at]) & (stated is not None)
        slack = cond(
            by_likelihood, lambda: convergence.slack_of(stats)[at], lambda: -xp.ones((), models.dtype)
        )
        return Outcome(
            models[at], likelihoods[at], objectives[at], sound[at] & ~rejected, ~sound[at] & ~rejected, slack
        )

    def _step(self, key: Array, state: Any, stats: Stats, measured: Any) -> Any:
        """The next state, in this one's dtypes."""
        structure: Any
        before, structure = jax.tree.flatten(state)
        after, new_structure = jax.tree.flatten(self.trainer.step(key, state, stats, measured))
        after = [
            stats.model.xp.asarray(new, None if _is_key(old) else old.dtype)
            for old, new in zip(before, after, strict=False)
        ]
        if structure != new_structure or [a.shape for a in before] != [a.shape for a in after]:
            raise ValueError(f"{name_of(self.trainer)}.step must return a state shaped like init's")
        return structure.unflatten(after)

    def advance(
        self, fit: LoopState, x: Array, weights: Array, passes: Any, room: int
    ) -> tuple[LoopState, Array]:
        """Make up to ``passes`` passes over rows in memory. Returns their likelihoods, padded to ``room``."""

        def one_pass(carry: tuple[LoopState, Array, Any]) -> tuple[LoopState, Array, Any]:
            fit, history, done = carry
            models = self.models(fit.state, fit.settings)
            totals = self.visit(fit, models, x, weights)
            fit, likelihood = self.conclude(fit, models, self.epoch(fit, x, weights), totals)
            return fit, arrays.set_at(history, done, likelihood), done + 1

        first = (fit, namespace(x).full(room, -np.inf, x.dtype), np.int32(0))
        return arrays.while_loop(lambda c: c[0].standing.running & (c[2] < passes), one_pass, first)[:2]


def _step_key(fit: LoopState) -> Array:
    return fold_in(fit.key, fit.standing.steps + 2)  # steps count from -1, and `init` has 0


def _statistics(models: GMM, sums: Accumulator, settings: Settings) -> Stats:
    """A stack's sums, with what a trainer may need to know of the fit."""
    floors = settings.floors
    shared = floors.directions, settings.rows, settings.tolerance, floors.columns, settings.steps
    return Stats(models, *sums, *(value[None].repeat(len(models.weights), 0) for value in shared))


def _is_key(leaf: Any) -> bool:
    return not isinstance(leaf.dtype, np.dtype)


def _firm(leaf: Any, xp: Any) -> Any:
    """A Python number's weak type would change after one step, and cost a second compilation."""
    return (
        xp.asarray(leaf)
        if hasattr(leaf, "dtype") and _is_key(leaf)
        else xp.asarray(leaf, jax.numpy.result_type(leaf))
    )
