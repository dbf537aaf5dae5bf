"""Whether a fit shows the marks of float32 or of a collapse, and how good it is without the latter."""

from dataclasses import replace

import numpy as np

from jaxgmm.core import collapse
from jaxgmm.core.geometry import host_column_variances
from jaxgmm.core.model import GMM, float32_resolves
from jaxgmm.fitting.jobs import FLOAT64, Job
from jaxgmm.fitting.surveys import rounded_columns


def in_enough_precision(job: Job, model: GMM) -> Job:
    return replace(job, dtype=FLOAT64) if _float32_shows(job, model) else job


def may_avoid_collapse(job: Job, model: GMM) -> bool:
    """Whether another start might do without a component on too few rows, or on one point.

    Among many rows such a component is no accident: it holds outliers, or a repeated row.
    """
    rows = job.overview.rows
    if job.plan.given or not job.is_small or model.num_components == 1 or not collapse.has_room(model, rows):
        return False
    points = collapse.floored_directions(model, job.settings.floor, np) == model.num_dimensions
    return bool((collapse.starved(model, rows) | points).any())


def unearned(job: Job, model: GMM) -> float:
    """What to take from a fit's objective before comparing it with another of the same size."""
    rows = job.overview.rows
    starved = collapse.starved_gain(model, rows, np) if collapse.has_room(model, rows) else 0
    return float(starved) + collapse.floored_gain(model, job.settings.floor)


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
