"""The E-step on a CPU: lays a model out for the C++ kernel in this folder, and unpacks its result."""

import itertools
import math

import numpy as np
from jax import Array

from jaxgmm.core.factors import factor_basis, with_basis
from jaxgmm.core.geometry import along_axes, log_normalisers, weighted_mean
from jaxgmm.core.model import GMM, in_family
from jaxgmm.core.parameterisations import MAX_EXPANDED_DISTANCE, model_centre
from jaxgmm.core.statistics import Accumulator, products_about_means
from jaxgmm.runtime.arrays import any_in_batch, cond, matmul
from jaxgmm.runtime.native import Job, run

LN2 = math.log(2)
# A responsibility below this times the component's weight is dropped. All such rows together hold less
# than this fraction of the count that the weight implies, and in practice about the dtype's rounding.
NEGLIGIBLE = {np.dtype(np.float32): 2.0**-19, np.dtype(np.float64): 2.0**-48}
# The same for a truncated E-step. On speech with 1,024 components it lowers the mean log-likelihood by 4e-6.
TRUNCATED = 2.0**-10
# As in request.h.
MATRICES = {None: 0, "diagonal": 0, "shared": 1, "scatter": 1, "own": 2, "full": 2, "low-rank": 3}


def _on_model(
    job: Job,
    shape: tuple[int, ...],
    model: GMM,
    x: Array,
    weights: Array | None = None,
    moments: str | None = None,
    truncated: bool = False,
) -> tuple[Array, Array]:
    """The kernel's result, and the means in the coordinates that it worked in. It counts in powers of 2.

    The rows and their weights may have leading axes that broadcast against a stack's.
    """
    assert x.shape[-1] == model.num_dimensions and (weights is None or weights.shape[-1] == x.shape[-2])
    model = with_basis(model)
    members, centre, means = model.weights.shape[:-1], model.means[..., 0, :], model.means
    if model.family.axes == "shared":
        centre = model_centre(model)
        means = along_axes(model, means - centre[..., None, :])
    shared = (None,) * (len(members) + 2 - x.ndim)
    arrays = [
        x[shared],
        centre if weights is None else weights[shared],
        means,
        (0.5 / LN2) / model.variances,
        log_normalisers(model) / LN2,
    ]
    kind: str | None = model.family.axes
    matrices = centre if model.axes is None else model.axes
    if model.loadings is not None:
        kind, matrices = "low-rank", factor_basis(model).columns
    arrays += [(TRUNCATED if truncated else NEGLIGIBLE[x.dtype]) * model.weights, centre, matrices]
    return run(job, members + shape, arrays, MATRICES[kind], MATRICES[moments]), means


def for_each_row(job: Job, model: GMM, x: Array) -> Array:
    shape = (len(x), model.num_components) if job in (Job.RESPONSIBILITIES, Job.LOG_JOINT) else (len(x),)
    return _on_model(job, shape, model, x)[0]


def serves(model: GMM, moments: str | None) -> bool:
    """Whether the kernel can accumulate these moments. For a low-rank model it has no (D, D) ones."""
    return model.loadings is None or moments in (None, "diagonal")


def accumulate(
    model: GMM, x: Array, weights: Array, moments: str | None, truncated: bool = False
) -> Accumulator:
    if moments and model.loadings is not None:
        return _accumulate_low_rank(with_basis(model), x, weights)
    if moments != "scatter":
        return _accumulate(model, x, weights, moments, truncated)

    def component_by_component() -> Accumulator:
        sums = _accumulate(model, x, weights, "full")
        return sums._replace(scatter=sums.full.sum(-3), full=None)

    # The cheap scatter is a second moment about the centre, which cancels for clusters far apart.
    centred = along_axes(model, model.means - weighted_mean(model, model.means))
    between, within = weighted_mean(model, centred**2), weighted_mean(model, model.variances)
    cancels = any_in_batch((between > MAX_EXPANDED_DISTANCE[x.dtype] * within).any())
    # The kernel centres only what it rotates.
    rotated = in_family(model, "common-axes") if model.axes is None else model
    return cond(cancels, component_by_component, lambda: _accumulate(rotated, x, weights, moments))


def _accumulate_low_rank(model: GMM, x: Array, weights: Array) -> Accumulator:
    """The kernel's products are with the rows' coordinates in the basis, and in its own units."""
    sums = _accumulate(model, x, weights, "low-rank")
    to_factors = math.sqrt(2 * LN2) * factor_basis(model).bottom.mT
    return sums._replace(cross=matmul(sums.cross.mT, to_factors))


def _accumulate(
    model: GMM, x: Array, weights: Array, moments: str | None, truncated: bool = False
) -> Accumulator:
    *members, k, dims = model.means.shape
    shapes: list[tuple[int, ...]] = [(), (), (k,), (k, dims), (k, dims)] if moments else [(), ()]
    products = {"scatter": (dims, dims), "full": (k, dims, dims), "low-rank": (k, model.rank, dims)}
    shapes += [products[moments]] if moments in products else []
    ends = list(itertools.accumulate(map(math.prod, shapes), initial=0))
    packed, means = _on_model(Job.STATS, (ends[-1],), model, x, weights, moments, truncated)
    parts = [packed[..., ends[i] : ends[i + 1]].reshape((*members, *shape)) for i, shape in enumerate(shapes)]
    sums = Accumulator(parts[0] * LN2, *parts[1:5])
    if moments == "scatter":
        return sums._replace(scatter=products_about_means(parts[5], sums.counts, sums.first, means))
    if moments == "low-rank":
        return sums._replace(cross=parts[5])
    return sums._replace(full=parts[5]) if moments == "full" else sums
