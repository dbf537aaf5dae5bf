"""The whole fit as one pure function."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgmm.core import init
from jaxgmm.core.columns import unnamed
from jaxgmm.core.e_step import e_step
from jaxgmm.core.families.low_rank import default_rank
from jaxgmm.core.floors import Floors, default_floors
from jaxgmm.core.model import GMM
from jaxgmm.core.spacing import column_moments, dead_columns, observed_moments, traced_spacing, weighted_rows
from jaxgmm.data.rows import traced_rows, traced_weights
from jaxgmm.data.tables import read_table
from jaxgmm.data.validation import as_key_words
from jaxgmm.fitting import finishing
from jaxgmm.fitting.convergence import Settings, resolved_tolerance
from jaxgmm.fitting.loop import Loop
from jaxgmm.fitting.options import check_serves, checked_missing, checked_rank, resolved_trainer
from jaxgmm.fitting.results import FitResult
from jaxgmm.fitting.wrappers import as_run
from jaxgmm.protocols import Trainer, last_update
from jaxgmm.runtime.compilation import compiled
from jaxgmm.runtime.dispatch import keeps_float64
from jaxgmm.runtime.random import as_key, fold_in

_start = compiled("k", "method", "covariance", "rank")(init.initial_model)


def traced_start(
    key: Any, x: Any, weights: Any, k: int, method: str, covariance: str, rank: int | None, missing: bool
) -> GMM:
    x = jnp.asarray(x)
    x = x.reshape(len(x), -1).astype(x.dtype if x.dtype == np.float64 else np.float32)
    weights = traced_weights(x, weights)
    x = _filled(x, weights) if missing else x
    means, variances = column_moments(weighted_rows(x, weights), weights)
    x = jnp.where(dead_columns(means, variances)[None], means[None], x)
    rows = x, weights, traced_spacing(x, weights).resolutions
    if checked_rank(rank, covariance, x.shape[1]) is None:
        rank = default_rank(len(x), k, x.shape[1])
    first = fold_in(as_key_words(key), 0)  # as for a fit's first start
    return _start(first, *rows, init.budget_for(k), k=k, method=method, covariance=covariance, rank=rank or 0)


def _filled(x: Array, weights: Array) -> Array:
    """For an initial model or a floor: each missing value has its column's mean."""
    return jnp.where(jnp.isnan(x), observed_moments(x, weights)[1][None], x)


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
    missing: bool = False,
) -> FitResult:
    """The whole fit as a pure function, for use inside your own ``jit`` and ``vmap``.

    It checks no values, and leaves out no redundant columns.

    Args:
        key: an integer or a JAX key.
        trainer: a name or an instance. It is static.
        starts: a stack of the trainer's ``num_starts`` initial models, or a single model if that is 1.
        x: (N, D) rows.
        weights: (N,) how much each row counts.
        max_steps: as for ``fit``. It is static.
        tolerance: as for ``fit``.
        floor: as for ``fit``.
        missing: whether NaN cells are unobserved. It is static.

    Returns:
        A ``FitResult`` of arrays. Its history has ``max_steps`` entries, and is NaN after the last step
        taken.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(200, 2)) + np.repeat([[0, 0], [8, 8]], 100, axis=0)
        >>> first = jaxgmm.start(0, x, 2)
        >>> result = jax.jit(lambda x: jaxgmm.run(0, "em", first, x, max_steps=20))(x)
        >>> bool(result.converged), result.history.shape
        (True, (20,))
    """
    trainer = resolved_trainer(trainer, floor)
    check_serves(trainer, starts.covariance)
    missing = checked_missing(missing, trainer)
    given = len(starts.weights) if starts.is_stack else 1
    if given != trainer.num_starts:
        raise ValueError(
            f"starts must be a stack of {trainer.num_starts} models for this trainer; got {given}"
        )
    max_steps = trainer.max_steps if max_steps is None else max_steps
    x = x if isinstance(x, Array) else read_table(x, expected=starts.columns, missing=missing).rows
    result = _run(
        as_key_words(key),
        unnamed(starts),
        x,
        weights,
        tolerance,
        floor,
        trainer=as_run(trainer),
        max_steps=max_steps,
        missing=missing,
    )
    return replace(result, model=result.model.replace(columns=starts.columns))


@compiled("trainer", "max_steps", "missing")
def _run(
    key: Array,
    starts: GMM,
    x: Any,
    weights: Any,
    tolerance: Any,
    floor: Any,
    trainer: Trainer,
    max_steps: int,
    missing: bool,
) -> FitResult:
    starts = starts.replace(weights=starts.weights)  # the loop carries weights, not log-weights
    starts = starts if starts.is_stack else starts[None]
    x, weights = traced_rows(starts, x, weights)
    whole = _filled(x, weights) if missing else x
    spacing, k = traced_spacing(whole, weights), starts.num_components
    if floor is None:
        means, variances = column_moments(weighted_rows(whole, weights), weights)
        constant = (variances == 0) | dead_columns(means, variances)
        floors = default_floors(starts.family, k, variances, constant, spacing)
    else:
        floors = Floors.given(jnp.broadcast_to(jnp.asarray(floor, x.dtype), x.shape[1:]), k)
    rows = jnp.maximum(weights.sum(), (weights != 0).sum().astype(x.dtype))
    tolerance, is_default = resolved_tolerance(tolerance, trainer, k, starts.num_dimensions, starts.rank)
    tolerance = jnp.asarray(tolerance, x.dtype)
    settings = Settings(
        floors, spacing.resolutions, rows, max_steps, tolerance, jnp.int32(trainer.patience), is_default
    )
    loop = Loop(trainer, missing=missing)
    fit, history = loop.run(loop.init(key, starts, settings), x, weights, max_steps + 1, max_steps + 1)
    status, history = fit.status, jnp.where(history > -jnp.inf, history, jnp.nan)
    if floor is None or trainer.undetermined(status.kept.model, rows) is not None:
        estimate = finishing.finished(
            trainer,
            status,
            settings,
            rows,
            lambda model, moments: e_step(model, x, weights, moments, missing=missing),
            partial(last_update, trainer, as_key(key), fit.trainer_state),
        )
    else:  # there is no floor to lift, so the passes that would check for one need not be compiled
        estimate = finishing.without_last_update(trainer, status, settings)
    return FitResult(
        *(estimate.model, estimate.log_likelihood, history[1:], status.steps, status.converged),
        termination=status.termination,
        floors=estimate.floors,
        regularised=estimate.regularised,
        start_log_likelihood=history[0],
        total_weight=weights.sum(),
    )
