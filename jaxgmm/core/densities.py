"""Row-by-row questions to a model or a stack, and drawing rows from one."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from jax import Array

from jaxgmm.core import backend, kernel, portable, random
from jaxgmm.core import missing as gaps
from jaxgmm.core.backend import matmul
from jaxgmm.core.expectation import by_fastest_pass
from jaxgmm.core.geometry import inverse_axes
from jaxgmm.core.kernel import passes
from jaxgmm.core.model import GMM
from jaxgmm.core.shards import map_shards

FEWEST_FUSED_ROWS = 8  # the kernel reads all of a model's axes before the first row


def _for_each_row(
    job: kernel.Job, reduce: Callable[[Array], Array], model: GMM, x: Array, missing: bool
) -> Array:
    fused = None if missing or len(x) < FEWEST_FUSED_ROWS else partial(passes.for_each_row, job)
    plain = partial(portable.for_each_row, reduce)
    if missing:
        plain = partial(gaps.for_each_row, lambda block: reduce(block.log_joint))
    return map_shards(partial(by_fastest_pass, fused, plain), model, x)


def log_prob(model: GMM, x: Array, missing: bool = False) -> Array:
    return _for_each_row(kernel.Job.DENSITIES, portable.log_densities, model, x, missing)


def component_log_probs(model: GMM, x: Array, missing: bool = False) -> Array:
    values = _for_each_row(kernel.Job.LOG_JOINT, lambda log_joint: log_joint.T, model, x, missing)
    return model.xp.where(model.weights[..., None, :] == 0, -math.inf, values)


def responsibilities(model: GMM, x: Array, missing: bool = False) -> Array:
    return _for_each_row(kernel.Job.SHARES, portable.responsibilities, model, x, missing)


def predict(model: GMM, x: Array, missing: bool = False) -> Array:
    """-1 for a row that has no finite density."""
    return _for_each_row(kernel.Job.LABELS, portable.labels, model, x, missing).astype(np.int32)


def expectations(model: GMM, x: Array, missing: bool) -> Array:
    """(N, D) given the observed cells."""
    return map_shards(gaps.expectations, model, x) if missing else x


def sample(key: Any, model: GMM, n: int) -> tuple[Array, Array]:
    """Rows, and the component that each came from."""
    xp, (label_key, noise_key) = model.xp, random.split(key)
    ends = xp.cumsum(model.weights)
    labels = xp.searchsorted(ends, random.uniform(label_key, (n,), model.dtype) * ends[-1]).astype(np.int32)
    noise = random.normal(noise_key, (n, model.num_dimensions), model.dtype) * xp.sqrt(model.variances).take(
        labels, 0
    )
    if model.axes is not None:
        inverse = inverse_axes(model)
        noise = (
            backend.grouped_matmul(noise, inverse, labels)
            if model.family.own_axes
            else matmul(noise, inverse)
        )
    return model.means.take(labels, 0) + noise, labels
