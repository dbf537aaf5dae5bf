"""The whole fit as one pure function."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgmm import registry
from jaxgmm.core.expectation import rows_for, weights_for
from jaxgmm.core.floors import default_floor
from jaxgmm.core.model import GMM
from jaxgmm.core.precision import keeps_float64
from jaxgmm.fitting.inputs import as_key
from jaxgmm.fitting.loop import Loop, Settings, default_tolerance
from jaxgmm.fitting.plans import check_serves
from jaxgmm.fitting.results import FitResult
from jaxgmm.protocols import Trainer


@keeps_float64
def run(
    key: Any,
    trainer: str | Trainer,
    starts: GMM,
    x: Array,
    weights: Array | None = None,
    *,
    max_steps: int | None = None,
    tolerance: Array | float | None = None,
    floor: Array | float | None = None,
) -> FitResult:
    """The compiled fit, with no checks on values, for use inside your own ``jit`` and ``vmap``.

    ``starts`` is a stack of the trainer's ``num_starts`` models, or a single model if that is 1. ``trainer``
    and ``max_steps`` are static. The history has ``max_steps`` entries, NaN after the last step taken.
    """
    trainer = registry.trainer(trainer)
    check_serves(trainer, starts.covariance)
    given = len(starts.weights) if starts.is_stack else 1
    if given != trainer.num_starts:
        raise ValueError(
            f"starts must be a stack of {trainer.num_starts} models for this trainer; got {given}"
        )
    if tolerance is None:
        tolerance = default_tolerance(trainer, starts.num_components, starts.num_dimensions)
    max_steps = trainer.max_steps if max_steps is None else max_steps
    return _run(as_key(key), trainer, starts, x, weights, max_steps, tolerance, floor)


@partial(jax.jit, static_argnames=("trainer", "max_steps"))
def _run(
    key: Array,
    trainer: Trainer,
    starts: GMM,
    x: Array,
    weights: Any,
    max_steps: int,
    tolerance: Any,
    floor: Any,
) -> FitResult:
    starts = starts if starts.is_stack else starts[None]
    x = rows_for(starts, x)
    weights = weights_for(x, weights)
    if floor is None:
        floor = default_floor(starts[0], _column_variances(x, weights))
    floor = jnp.broadcast_to(jnp.asarray(floor, x.dtype), x.shape[1:])
    loop = Loop(trainer)
    fit = loop.begin(jax.random.key_data(key), starts, Settings(floor, max_steps, tolerance))
    fit, history = loop.advance(fit, x, weights, max_steps + 1, max_steps + 1)
    record = fit.record
    return FitResult(record.best, record.log_likelihood, history[1:], record.steps, record.converged)


def _column_variances(x: Array, weights: Array) -> Array:
    shares = (weights / weights.sum())[:, None]
    centred = jnp.where(shares != 0, x - x[jnp.argmax(weights)][None], 0)
    return (shares * (centred - (shares * centred).sum(0, keepdims=True)) ** 2).sum(0)
