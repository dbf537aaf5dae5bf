"""The one training loop, as pure functions. It owns the passes, the floors and the check for convergence.

A step is ``accumulate`` on each part of the data, whose sufficient statistics add; an ``epoch`` of any
minibatches; and then ``update``. The first pass evaluates the initial model and is not counted, so that step
n's likelihood is that of the model after n updates.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxgmm.core.e_step import accumulate
from jaxgmm.core.floors import admissible
from jaxgmm.core.model import GMM
from jaxgmm.core.statistics import Accumulator, Stats, resolve_moments
from jaxgmm.fitting import convergence
from jaxgmm.fitting.convergence import ConvergenceState, Settings
from jaxgmm.protocols import Trainer, name_of
from jaxgmm.runtime import random
from jaxgmm.runtime.arrays import fori_loop, namespace, set_at, while_loop
from jaxgmm.runtime.blocks import for_platform

Totals = tuple[Accumulator, Any]  # the sufficient statistics, and the sum of the trainer's own `measure`


class LoopState(NamedTuple):
    key: Array  # raw words, which can be copied to the host
    settings: Settings
    trainer_state: Any
    status: ConvergenceState


@dataclass(frozen=True)
class Loop:
    """The static part of a fit.

    Attributes:
        copies: how many fits run side by side under ``vmap``.
        axis: the mesh axis along which devices share the rows, if any.
        devices: how many do.
        missing: whether NaN cells are unobserved.
        truncated: whether the E-step drops small responsibilities.
    """

    trainer: Trainer
    copies: int = 1
    axis: str | None = None
    devices: int = 1
    missing: bool = False
    truncated: bool = False

    def init(self, key: Array, starts: GMM, settings: Settings) -> LoopState:
        trainer_state = self.trainer.init(random.fold_in(key, 0), starts)
        trainer_state = jax.tree.map(partial(_strongly_typed, xp=starts.xp), trainer_state)
        return LoopState(
            key, settings, trainer_state, ConvergenceState.before(self._proposed(trainer_state)[0])
        )

    def run(
        self, fit: LoopState, x: Array, weights: Array, passes: Any, room: int
    ) -> tuple[LoopState, Array]:
        """Make up to ``passes`` passes over rows in memory. Returns their likelihoods, padded to ``room``."""

        def one_pass(carry: tuple[LoopState, Array, Any]) -> tuple[LoopState, Array, Any]:
            fit, history, done = carry
            models = self.models(fit.trainer_state, fit.settings)
            totals = self.accumulate(fit, models, x, weights)
            fit, log_likelihood = self.update(fit, models, self.epoch(fit, x, weights), totals)
            return fit, set_at(history, done, log_likelihood), done + 1

        def goes_on(carry: tuple[LoopState, Array, Any]) -> Array:
            fit, _, done = carry
            return fit.status.running & (done < passes)

        history = namespace(x).full(room, -np.inf, x.dtype)
        fit, history, _ = while_loop(goes_on, one_pass, (fit, history, np.int32(0)))
        return fit, history

    def models(self, trainer_state: Any, settings: Settings) -> GMM:
        """The stack that the next pass evaluates."""
        return admissible(self._proposed(trainer_state), settings.floors)

    def accumulate(self, fit: LoopState, models: GMM, x: Array, weights: Array) -> Totals:
        """The E-step on one part of the data."""
        if self.copies > 1:  # the CPU kernel skips a model without weights, so finished fits cost nothing
            models = models.replace(weights=models.xp.where(fit.status.running, models.weights, 0))
        return self._totals(models, fit.trainer_state, x, weights, for_step=self.trainer.batch_rows is None)

    def epoch(self, fit: LoopState, x: Array, weights: Array) -> Any:
        """The trainer's state after a step on each random minibatch; as it was, if it takes none."""
        if self.trainer.batch_rows is None:
            return fit.trainer_state
        xp = namespace(x)
        shuffle_key, step_key = random.split(_step_key(fit), 2)
        order = xp.argsort(xp.where(weights != 0, random.uniform(shuffle_key, weights.shape), 2), stable=True)
        size = min(len(x), -(-self.trainer.batch_rows // self.devices))
        rows = (weights != 0).sum(dtype=np.int32)
        batches = -(-rows // size) if self.axis is None else lax.pmax(-(-rows // size), self.axis)

        def minibatch(index: Array, trainer_state: Any) -> Any:
            positions = index + batches * xp.arange(
                size, dtype=np.int32
            )  # strided, so that none is a remnant
            chosen = order[xp.minimum(positions, len(x) - 1)]
            batch_weights = xp.where(positions < rows, weights[chosen], 0)
            models = self.models(trainer_state, fit.settings)
            sums, measured = self._totals(models, trainer_state, x[chosen], batch_weights, for_step=True)
            stats = with_settings(models, sums, fit.settings)
            return self._step(random.fold_in(step_key, index), trainer_state, stats, measured)

        return fori_loop(0, batches, minibatch, fit.trainer_state)

    def update(
        self, fit: LoopState, models: GMM, trainer_state: Any, totals: Totals
    ) -> tuple[LoopState, Array]:
        """The M-step and the check for convergence, after a whole pass and any ``epoch``.

        Returns:
            The next state, and this step's log-likelihood: minus infinity if the model was not finite.
        """
        trainer, (sums, measured) = self.trainer, totals
        stats = with_settings(models, sums, fit.settings)
        objectives = self._objectives(fit.trainer_state, stats)
        rejected = models.xp.asarray(trainer.rejects(fit.trainer_state, stats))
        info = convergence.step_info(stats, objectives, rejected).of_best()
        if trainer.batch_rows is None:
            trainer_state = self._step(_step_key(fit), trainer_state, stats, measured)

        if objectives is None:
            progress = convergence.progress_in_parameters(fit.status, info, fit.settings, trainer.accelerate)
        else:
            progress = convergence.progress_in_objective(fit.status, info, len(models.weights) > 1)
        status = convergence.updated(
            fit.status, info, progress, fit.settings, trainer.unfinished(trainer_state)
        )
        return LoopState(fit.key, fit.settings, trainer_state, status), convergence.recorded(fit.status, info)

    def _proposed(self, trainer_state: Any) -> GMM:
        models = self.trainer.models(trainer_state)
        if not isinstance(models, GMM) or not models.is_stack:
            raise ValueError(f"{name_of(self.trainer)}.models must return a stack of models")
        return models

    def _totals(self, models: GMM, trainer_state: Any, x: Array, weights: Array, for_step: bool) -> Totals:
        moments = resolve_moments(models, self.trainer.moments)
        sums = accumulate(models, x, weights, moments, self.copies, self.missing, self.truncated)
        measured = None
        if for_step and self.trainer.has_measure:
            measure, width = partial(self.trainer.measure, trainer_state), self.copies * models.means.size
            measured = for_platform(lambda blocks: blocks.sum(measure, x, weights, width), x)
        return (sums, measured) if self.axis is None else lax.psum((sums, measured), self.axis)

    def _objectives(self, trainer_state: Any, stats: Stats) -> Array | None:
        if (stated := self.trainer.objective(trainer_state, stats)) is None:
            return None
        objectives = stats.model.xp.asarray(stated, stats.model.dtype).reshape(-1)
        if objectives.shape != stats.total_weight.shape:
            raise ValueError(f"{name_of(self.trainer)}.objective must return one number a model")
        return objectives

    def _step(self, key: Array, trainer_state: Any, stats: Stats, measured: Any) -> Any:
        """The trainer's next state, in the dtypes of this one."""
        structure: Any
        before, structure = jax.tree.flatten(trainer_state)
        after, new_structure = jax.tree.flatten(self.trainer.step(key, trainer_state, stats, measured))
        after = [
            stats.model.xp.asarray(new, None if _is_key(old) else old.dtype)
            for old, new in zip(before, after, strict=False)
        ]
        if structure != new_structure or [a.shape for a in before] != [a.shape for a in after]:
            raise ValueError(f"{name_of(self.trainer)}.step must return a state shaped like init's")
        return structure.unflatten(after)


def _step_key(fit: LoopState) -> Array:
    return random.fold_in(fit.key, fit.status.steps + 2)  # steps count from -1, and `init` has 0


def with_settings(models: GMM, sums: Accumulator, settings: Settings) -> Stats:
    """A stack's sufficient statistics, with what a trainer may need to know of the fit."""

    def for_each(value: Array) -> Array:
        return value[None].repeat(len(models.weights), 0)

    return Stats(
        models,
        *sums,
        floor=for_each(settings.floors.directions),
        rows=for_each(settings.rows),
        tolerance=for_each(settings.tolerance),
        column_floor=for_each(settings.floors.columns),
        resolutions=for_each(settings.resolutions),
    )


def _is_key(leaf: Any) -> bool:
    return not isinstance(leaf.dtype, np.dtype)


def _strongly_typed(leaf: Any, xp: Any) -> Any:
    """A Python number's weak type would change after one step, and cost a second compilation."""
    if hasattr(leaf, "dtype") and _is_key(leaf):
        return xp.asarray(leaf)
    return xp.asarray(leaf, jax.numpy.result_type(leaf))
