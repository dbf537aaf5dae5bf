"""Whether a model shows the marks of float32, or of the default floor; if so, the job to run in its place."""

from dataclasses import replace

import jax
import numpy as np

from jaxgmm.core.expectation import e_step
from jaxgmm.core.geometry import host_column_variances
from jaxgmm.core.maximisation import m_step
from jaxgmm.core.model import GMM, float32_resolves
from jaxgmm.fitting.jobs import FLOAT64, Job
from jaxgmm.fitting.surveys import rounded_columns

# A component's spread is real if this many rows, beyond one for each column, show it.
CONVINCING_ROWS = 20
LOWEST_FLOOR_SCALE = 1e-12


def resolving_its_start(job: Job) -> Job:
    return replace(job, dtype=FLOAT64) if _float32_shows(job, job.starts[0]) else job


def second_attempt(job: Job, model: GMM) -> Job | None:
    model = jax.device_get(model)
    if _float32_shows(job, model):
        return replace(job, dtype=FLOAT64)
    if (
        job.plan.floor is None
        and job.floor_scale > LOWEST_FLOOR_SCALE
        and (share := _spread_hidden(job, model))
    ):
        return replace(job, floor_scale=job.floor_scale * share / 1000)
    return None


def _float32_shows(job: Job, model: GMM) -> bool:
    if job.dtype == FLOAT64:
        return False
    variances, floor, varies = host_column_variances(model), job.settings.floor, job.overview.variances > 0
    magnitudes = np.abs(model.means, dtype=np.float64) * (varies | (model.covariance == "spherical"))
    # Components that share a variance share the coarsest resolution among them.
    shared_over = {"tied": 0, "spherical": 1}.get(model.covariance, ())
    resolution = (np.finfo(np.float32).eps * magnitudes.max(shared_over, keepdims=True)) ** 2
    at_resolution = (variances <= 4 * resolution) & (resolution > floor)
    if not job.overview.wide:  # float32 rows get float64 only if most of the model is lost without it
        return bool((model.weights @ at_resolution >= 0.49).any())
    floored = variances <= 1.01 * floor
    blurred = ~floored & ~float32_resolves(magnitudes, variances)
    if (at_resolution | blurred)[model.weights > 0].any():
        return True
    # Rounding may be what made every component a point.
    points = floored.all(0) & varies
    return bool(points.any() and (points & rounded_columns(job.source, len(floor), job.cluster)).any())


def _spread_hidden(job: Job, model: GMM) -> float | None:
    """If the floor lies above a component's real spread, the least such spread as a share of the floor.

    That happens when the start's cells mix tight clusters with wild rows. A repeated row has no spread.
    """
    bound = _floor_along_axes(model, job.settings.floor)
    heavy = (model.weights * job.overview.counted >= CONVINCING_ROWS)[:, None]
    if not (heavy & (model.variances <= 1.01 * bound)).any():
        return None
    x, weights = job.sample
    with jax.enable_x64(job.dtype == FLOAT64):
        stats = e_step(model, x, (weights > 0).astype(x.dtype))
        free, counts = jax.device_get((m_step(stats), stats.counts))
    shares = free.variances / _floor_along_axes(free, job.settings.floor)
    resolution = _floor_along_axes(free, (100 * np.finfo(job.dtype).eps * free.means.astype(FLOAT64)) ** 2)
    # Along axes, dependent columns leave a trace of rounding that looks like a spread.
    real = (free.variances > resolution) & (shares > (1e-12 if model.axes is None else 1e-3))
    hidden = real & (shares < 0.9) & (counts >= CONVINCING_ROWS + model.num_dimensions)[:, None]
    return float(shares[hidden].min()) if hidden.any() else None


def _floor_along_axes(model: GMM, floor: np.ndarray) -> np.ndarray:
    floor = np.broadcast_to(floor, model.means.shape).astype(FLOAT64)
    return floor if model.axes is None else (floor[:, None, :] @ np.square(model.axes, dtype=FLOAT64))[:, 0]
