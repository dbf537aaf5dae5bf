"""The one loop, as pure functions. It owns the passes, the history, finiteness and the floor.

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
from jaxgmm.fitting import stopping
from jaxgmm.fitting.acceleration import Accelerated
from jaxgmm.fitting.inputs import wrap_key
from jaxgmm.fitting.stopping import Outcome, Record, Settings
from jaxgmm.protocols import Trainer


class Fit(NamedTuple):
    key: Array  # raw words, which can be copied to the host
    settings: Settings
    state: Any
    record: Record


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
        return _firmly_typed(Fit(key, settings, state, Record.before(self._proposed(state)[0])))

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

    def _sums(self, models: GMM, state: Any, x: Array, weights: Array, stepping: bool) -> tuple[Sums, Any]:
        moments = resolve_moments(models, self.trainer.moments)
        sums, measured = measure(models, x, weights, moments, self.copies), None
        if stepping and type(self.trainer).measure is not Trainer.measure:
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
            return self._sums(models, state, x, weights, stepping=True), state
        key = jax.random.fold_in(self._step_key(fit), part)
        return self._sums(models, state, x, weights, stepping=False), self._epoch(key, fit, state, x, weights)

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
            sums, measured = self._sums(models, state, x[chosen], own, stepping=True)
            stats = _statistics(models, sums, fit.settings)
            return self._like(
                state, self.trainer.step(jax.random.fold_in(key, index), state, stats, measured)
            )

        return lax.fori_loop(0, batches, minibatch, state)

    def _step_key(self, fit: Fit) -> Array:
        return jax.random.fold_in(wrap_key(fit.key), fit.record.steps + 1)

    def conclude(self, fit: Fit, models: GMM, state: Any, totals: tuple[Sums, Any]) -> tuple[Fit, Array]:
        """The fit after a whole pass, and that step's likelihood: minus infinity if it failed."""
        stats, trainer = _statistics(models, totals[0], fit.settings), self.trainer
        stated = trainer.objective(fit.state.trial if trainer.accelerate else fit.state, stats)
        outcome = self._outcome(stats, stated)
        reported = outcome.log_likelihood
        if trainer.accelerate:
            accelerated = Accelerated(trainer)
            dropped = accelerated.drops(state, outcome.objective)
            state = self._like(state, accelerated.step(self._step_key(fit), state, stats, outcome.objective))
            reported = jnp.where(dropped, fit.record.log_likelihood, reported)
            outcome = outcome._replace(usable=outcome.usable & ~dropped, failed=outcome.failed & ~dropped)
        elif trainer.batch_rows is None:
            state = self._like(state, trainer.step(self._step_key(fit), state, stats, totals[1]))
        if stated is None:
            states = ((), ()) if trainer.accelerate else (fit.state, state)
            keep, gain, change = stopping.settling(fit.record, outcome, states)
        else:
            keep, gain, change = stopping.climbing(fit.record, outcome)
        if len(models.weights) > 1:  # one step says nothing of a search
            change = jnp.full_like(change, jnp.inf)
        record = stopping.judge(fit.record, outcome, keep, gain, change, fit.settings, trainer.patience)
        return fit._replace(state=state, record=record), reported

    def _outcome(self, stats: Stats, stated: Any) -> Outcome:
        likelihoods = stats.log_likelihood
        objectives = likelihoods if stated is None else jnp.asarray(stated, likelihoods.dtype).reshape(-1)
        if objectives.shape != likelihoods.shape:
            raise ValueError(f"{type(self.trainer).__name__}.objective must return one number a model")
        sound = _sound(stats.model) & jnp.isfinite(likelihoods) & jnp.isfinite(objectives)
        likelihoods, objectives = (jnp.where(sound, values, -jnp.inf) for values in (likelihoods, objectives))
        leader = jnp.argmax(objectives)
        own = jax.tree.map(lambda leaf: leaf[leader], stats)
        by_likelihood = sound[leader] & (objectives[leader] == likelihoods[leader]) & (stated is not None)
        slack = jnp.where(by_likelihood, stopping.slack_of(own), 0)
        return Outcome(
            own.model, likelihoods[leader], objectives[leader], sound[leader], ~sound[leader], slack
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

        first = (fit, jnp.full(room, -jnp.inf, x.dtype), jnp.int32(0))
        return lax.while_loop(lambda carry: carry[0].record.running & (carry[2] < passes), one_pass, first)[
            :2
        ]


def _statistics(models: GMM, sums: Sums, settings: Settings) -> Stats:
    floor = jnp.broadcast_to(settings.floor, (len(models.weights), models.num_dimensions))
    return Stats(models, *sums, floor=floor, rows=jnp.broadcast_to(settings.rows, len(floor)))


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
