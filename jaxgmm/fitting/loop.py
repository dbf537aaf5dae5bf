"""The one loop, as pure functions. It owns stopping, the history, finiteness, the floor and the best model.

A step is a ``visit`` to each part of the data, whose sums add, and then ``conclude``. The first pass measures
the start and is not counted, so that step n's likelihood is that of the model after n updates.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgmm.core.blocks import block_rows, sum_blocks
from jaxgmm.core.expectation import measure
from jaxgmm.core.floors import clamp
from jaxgmm.core.model import GMM
from jaxgmm.core.statistics import Stats, Sums, resolve_moments
from jaxgmm.fitting.acceleration import Accelerated, choose
from jaxgmm.fitting.inputs import wrap_key
from jaxgmm.protocols import Trainer

# Near the end, a step gains about half the summed squares of the parameters' moves, in deviations. So a
# tolerance in proportion to K * D asks that the typical parameter has settled, whatever the model's size.
TOLERANCE_PER_COORDINATE = 2e-8


class Settings(NamedTuple):
    """Arrays, not constants: changing them compiles nothing."""

    floor: Any
    max_steps: Any
    tolerance: Any


class Record(NamedTuple):
    """How a fit stands."""

    best: GMM
    log_likelihood: Array
    steps: Array
    mark: Array  # the best likelihood when it last rose by enough
    idle: Array  # steps since then
    converged: Array
    failed: Array
    running: Array


class Fit(NamedTuple):
    key: Array  # raw words, which can be copied to the host
    settings: Settings
    state: Any
    record: Record


def default_tolerance(trainer: Trainer, k: int, dims: int) -> float:
    return TOLERANCE_PER_COORDINATE * k * dims if trainer.tolerance is None else trainer.tolerance


@dataclass(frozen=True)
class Loop:
    """``copies`` fits run side by side; ``devices`` share the rows along the mesh axis ``axis``."""

    trainer: Trainer
    copies: int = 1
    axis: str | None = None
    devices: int = 1

    def begin(self, key: Array, starts: GMM, settings: Settings) -> Fit:
        """``key`` is two raw words."""
        state = self.trainer.init(wrap_key(~key), starts)
        if self.trainer.accelerate:
            state = Accelerated(self.trainer).init(state, jnp.asarray(settings.tolerance > 0))
        lowest, no = jnp.array(-jnp.inf, starts.dtype), jnp.array(False)
        record = Record(self._proposed(state)[0], lowest, jnp.int32(-1), lowest, jnp.int32(0), no, no, ~no)
        return _firmly_typed(Fit(key, settings, state, record))

    def _proposed(self, state: Any) -> GMM:
        models = state.trial if self.trainer.accelerate else self.trainer.models(state)
        if not isinstance(models, GMM) or not models.is_stack:
            raise ValueError(f"{type(self.trainer).__name__}.models must return a stack of models")
        return models

    def models(self, state: Any, settings: Settings) -> GMM:
        """What the trainer proposes, as true mixtures above the floor, so that likelihoods compare."""
        models = self._proposed(state)
        models = models.replace(weights=models.weights / models.weights.sum(1, keepdims=True))
        if len(models.weights) == 1:
            return clamp(models[0], settings.floor)[None]
        return clamp(models, settings.floor)

    def _sums(self, models: GMM, state: Any, x: Array, weights: Array, complete: bool) -> tuple[Sums, Any]:
        moments = resolve_moments(models, self.trainer.moments) if complete else None
        sums, measured = measure(models, x, weights, moments, self.copies), None
        if complete and type(self.trainer).measure is not Trainer.measure:
            rows = block_rows(self.copies * models.means.size)
            measured = sum_blocks(
                lambda x, weights: self.trainer.measure(state, x, weights), x, weights, rows
            )
        return (sums, measured) if self.axis is None else lax.psum((sums, measured), self.axis)

    def visit(self, fit: Fit, models: GMM, state: Any, part: Array | int, x: Array, weights: Array) -> tuple:
        """The sums of one part of the data, and the state, which only minibatches change."""
        if self.copies > 1:  # the CPU kernel skips a model without weights, so finished fits cost nothing
            models = models.replace(weights=jnp.where(fit.record.running, models.weights, 0))
        if self.trainer.batch_rows is None:
            return self._sums(models, state, x, weights, complete=True), state
        key = jax.random.fold_in(self._step_key(fit), part)
        return self._sums(models, state, x, weights, complete=False), self._epoch(key, fit, state, x, weights)

    def _epoch(self, key: Array, fit: Fit, state: Any, x: Array, weights: Array) -> Any:
        size = min(len(x), -(-(self.trainer.batch_rows or 1) // self.devices))
        shuffle_key, key = jax.random.split(key)
        order = jnp.argsort(jnp.where(weights != 0, jax.random.uniform(shuffle_key, weights.shape), 2))
        rows = (weights != 0).sum()
        batches = -(-rows // size) if self.axis is None else lax.pmax(-(-rows // size), self.axis)

        def minibatch(index: Array, state: Any) -> Any:
            places = index + batches * jnp.arange(size)  # dealt like cards, so that no batch is a remnant
            chosen = order[jnp.minimum(places, len(x) - 1)]
            models = self.models(state, fit.settings)
            own = jnp.where(places < rows, weights[chosen], 0)
            sums, measured = self._sums(models, state, x[chosen], own, complete=True)
            stats = _statistics(models, sums, fit.settings)
            return self._like(
                state, self.trainer.step(jax.random.fold_in(key, index), state, stats, measured)
            )

        return lax.fori_loop(0, batches, minibatch, state)

    def _step_key(self, fit: Fit) -> Array:
        return jax.random.fold_in(wrap_key(fit.key), fit.record.steps + 1)

    def conclude(self, fit: Fit, models: GMM, state: Any, totals: tuple[Sums, Any]) -> tuple[Fit, Array]:
        """The fit after a whole pass, and that step's likelihood."""
        stats = _statistics(models, totals[0], fit.settings)
        likelihoods = jnp.where(
            _sound(models) & jnp.isfinite(stats.log_likelihood), stats.log_likelihood, -jnp.inf
        )
        leader = jnp.argmax(likelihoods)
        own = reported = likelihoods[leader]
        if self.trainer.accelerate:
            accelerated = Accelerated(self.trainer)
            reported = jnp.where(accelerated.drops(state, own), state.log_likelihood, own)
            state = self._like(state, accelerated.step(self._step_key(fit), state, stats, own))
        elif self.trainer.batch_rows is None:
            state = self._like(state, self.trainer.step(self._step_key(fit), state, stats, totals[1]))
        record = self._judge(fit.record, fit.settings, models[leader], own, failed=reported == -jnp.inf)
        return fit._replace(state=state, record=record), jnp.where(record.failed, jnp.nan, reported)

    def _judge(
        self, record: Record, settings: Settings, model: GMM, likelihood: Array, failed: Array
    ) -> Record:
        best = choose((likelihood >= record.log_likelihood) & (likelihood > -jnp.inf), model, record.best)
        highest = jnp.maximum(likelihood, record.log_likelihood)
        rose = highest - record.mark > settings.tolerance * self.trainer.patience
        idle, steps = jnp.where(rose, 0, record.idle + 1), record.steps + 1
        converged = (idle >= self.trainer.patience) & (settings.tolerance > 0) & ~failed
        running = ~converged & ~failed & (steps < settings.max_steps)
        return Record(
            best, highest, steps, jnp.where(rose, highest, record.mark), idle, converged, failed, running
        )

    def _like(self, old: Any, new: Any) -> Any:
        """The new state in the old one's dtypes."""
        structure: Any
        before, structure = jax.tree.flatten(old)
        after, new_structure = jax.tree.flatten(_firmly_typed(new))
        if structure != new_structure or [a.shape for a in before] != [a.shape for a in after]:
            raise ValueError(f"{type(self.trainer).__name__}.step must return a state shaped like init's")
        pairs = zip(before, after, strict=True)
        return jax.tree.unflatten(
            structure, [b if a.dtype == b.dtype else b.astype(a.dtype) for a, b in pairs]
        )

    def advance(
        self, fit: Fit, x: Array, weights: Array, passes: Array | int, room: int
    ) -> tuple[Fit, Array]:
        """Make up to ``passes`` passes over rows in memory. Returns their likelihoods, padded to ``room``."""

        def one_pass(carry: tuple[Fit, Array, Array]) -> tuple[Fit, Array, Array]:
            fit, history, done = carry
            models = self.models(fit.state, fit.settings)
            totals, state = self.visit(fit, models, fit.state, 0, x, weights)
            fit, likelihood = self.conclude(fit, models, state, totals)
            return fit, history.at[done].set(likelihood), done + 1

        first = (fit, jnp.full(room, jnp.nan, x.dtype), jnp.int32(0))
        return lax.while_loop(lambda carry: carry[0].record.running & (carry[2] < passes), one_pass, first)[
            :2
        ]


def _statistics(models: GMM, sums: Sums, settings: Settings) -> Stats:
    floor = jnp.broadcast_to(settings.floor, (len(models.weights), models.num_dimensions))
    return Stats(models, *sums, floor=floor)


def _sound(models: GMM) -> Array:
    """(P,) whether each model's numbers are all finite."""
    finite = [jnp.isfinite(leaf).reshape(len(leaf), -1).all(1) for leaf in jax.tree.leaves(models)]
    return jnp.stack(finite).all(0)


def _firmly_typed(tree: Any) -> Any:
    """A Python number's weak type would change after one step, and cost a second compilation."""
    return jax.tree.map(
        lambda leaf: (
            jnp.asarray(leaf, jnp.result_type(leaf)) if jax.typeof(leaf).weak_type else jnp.asarray(leaf)
        ),
        tree,
    )
