"""The whole fit as one pure function."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgmm import registry
from jaxgmm.core.columns import unnamed
from jaxgmm.core.expectation import rows_for, weights_for
from jaxgmm.core.floors import default_floor
from jaxgmm.core.model import GMM
from jaxgmm.core.precision import is_traced, keeps_float64
from jaxgmm.core.scalings import standardised
from jaxgmm.core.spacing import traced_spacing, weighted_rows
from jaxgmm.fitting.inputs import as_key
from jaxgmm.fitting.loop import Loop
from jaxgmm.fitting.plans import check_serves
from jaxgmm.fitting.results import FitResult
from jaxgmm.fitting.stopping import Settings, default_tolerance
from jaxgmm.fitting.tables import read_table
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
    x = x if is_traced(x) or isinstance(x, Array) else read_table(x, "x", expected=starts.columns).rows
    result = _run(as_key(key), trainer, unnamed(starts), x, weights, max_steps, tolerance, floor)
    return replace(result, model=result.model.replace(columns=starts.columns))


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
        variances = standardised(weighted_rows(x, weights), weights)[1]
        floor = default_floor(starts[0], variances, traced_spacing(x, weights))
    floor = jnp.broadcast_to(jnp.asarray(floor, x.dtype), x.shape[1:])
    rows = jnp.maximum(weights.sum(), (weights != 0).sum().astype(x.dtype))
    loop, settings = Loop(trainer), Settings(floor, rows, max_steps, jnp.asarray(tolerance, x.dtype))
    fit = loop.begin(jax.random.key_data(key), starts, settings)
    fit, history = loop.advance(fit, x, weights, max_steps + 1, max_steps + 1)
    record, history = fit.record, jnp.where(history > -jnp.inf, history, jnp.nan)[1:]
    return FitResult(
        *(record.best, record.log_likelihood, history, record.steps, record.converged),
        floor=floor,
        start_log_likelihood=record.start_log_likelihood,
    )
