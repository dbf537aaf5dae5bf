r"""The E-step: responsibilities, and the sufficient statistics that they weight.

Component k has weight :math:`\pi_k`, mean :math:`\mu_k`, axes :math:`A_k` and variances :math:`v_k` along
them. With the residual :math:`y_{nk} = (x_n - \mu_k) A_k`, its log joint density at row n is

.. math:: \ell_{nk} = \log \pi_k + \log |\det A_k|
    - \frac{1}{2} \sum_d \left( \log 2 \pi v_{kd} + y_{nkd}^2 / v_{kd} \right).

``block_statistics`` goes from there to the statistics. ``parameterisations.py`` and ``shortlist.py``
evaluate the quadratic form, ``kernel/`` does the same work in C++ on a CPU, and ``missing.py`` takes rows
with missing values.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxgmm.core import kernel
from jaxgmm.core import missing as missing_values
from jaxgmm.core.model import GMM, check_shapes
from jaxgmm.core.parameterisations import Parameterisation, data_centre, normalise, with_cheapest
from jaxgmm.core.shortlist import Shortlist
from jaxgmm.core.statistics import Accumulator, Stats, resolve_moments
from jaxgmm.runtime import native
from jaxgmm.runtime.arrays import vmap
from jaxgmm.runtime.blocks import Blocks, counted_rows, may_count
from jaxgmm.runtime.shards import add_shards


def e_step(
    model: GMM, x: Any, weights: Any = None, moments: str | None = None, *, missing: bool = False
) -> Stats:
    r"""The sufficient statistics of the rows under a model, from one pass.

    With row weights :math:`w_n`, responsibilities :math:`r_{nk} = p(k \mid x_n)` and residuals
    :math:`y_{nk} = (x_n - \mu_k) A_k` along each component's axes, they are

    .. math:: N_k = \sum_n w_n r_{nk}, \quad F_k = \sum_n w_n r_{nk} y_{nk}, \quad
        S_k = \sum_n w_n r_{nk} y_{nk} y_{nk}^T.

    They are taken about each component's mean, and not the origin, so that float32 does not cancel. Rows are
    read in blocks, and no (N, K) array is held.

    Args:
        model: one model, or a stack of them.
        x: (N, D) rows, as an array or a DataFrame.
        weights: (N,) how much each row counts; by default 1.
        moments: how much of :math:`S_k` to keep: its "diagonal", its sum over the components as well
            ("scatter"), or all of it ("full"). By default, what the family's M-step needs.
        missing: whether NaN cells are unobserved. The statistics are then expectations given the others.

    Returns:
        The statistics, with the model. For a stack, each field has a leading axis.

    Example:
        >>> model = jaxgmm.GMM([0.5, 0.5], [[0.0], [10.0]], [[1.0], [1.0]])
        >>> stats = jaxgmm.e_step(model, [[-1.0], [1.0], [10.0]])
        >>> stats.counts.round(3).tolist()
        [2.0, 1.0]

    References:
        Dempster, Laird and Rubin, "Maximum likelihood from incomplete data via the EM algorithm", 1977.
    """
    on_shard = partial(accumulate, moments=resolve_moments(model, moments), missing=missing)
    return Stats(model, *add_shards(on_shard, model, x, weights))


def paired_e_step(models: GMM, x: Array | np.ndarray) -> Stats:
    """The E-step of each model of a stack on rows of its own, in one call and with no checks of the values.

    It is ``vmap`` of ``e_step``, for NumPy arrays too. On a few hundred rows, checks would take most of the
    time.

    Args:
        models: a stack of S diagonal models.
        x: (S, N, D) finite rows, in the models' dtype.

    Returns:
        Their sufficient statistics, with a leading axis of S.

    Example:
        >>> models = jax.device_get(jaxgmm.stack([jaxgmm.GMM([1.0], [[0.0]], [[1.0]])] * 2))
        >>> jaxgmm.backend.paired_e_step(models, np.float32([[[1.0]], [[3.0]]])).first.tolist()
        [[[1.0]], [[3.0]]]
    """
    check_shapes(models)
    if (
        not models.is_diagonal
        or x.shape[::2] != models.means.shape[::2]
        or (x.ndim, x.dtype) != (3, models.dtype)
    ):
        raise ValueError(
            "paired_e_step takes a stack of S diagonal models, and (S, N, D) rows of their dtype"
        )

    def portable(models: GMM, x: Array, weights: Array, blocks: Blocks) -> Accumulator:
        return vmap(partial(accumulate_in_blocks, moments="diagonal", blocks=blocks), models, x, weights)

    weights = models.xp.ones(x.shape[:2], x.dtype)
    with np.errstate(all="ignore"):
        sums = native.or_else(partial(kernel.accumulate, moments="diagonal"), portable, models, x, weights)
    return Stats(models, *sums)


def block_statistics(parameterisation: Parameterisation, rows: Array, weights: Array) -> Accumulator:
    """The E-step on one (B, D) block of rows."""
    xp = parameterisation.xp
    counted = counted_rows(rows, weights)
    columns = xp.where(counted[None], rows.T, parameterisation.centre[:, None])

    log_joint, features = parameterisation.log_joint(columns)
    exponentials, totals, log_densities = normalise(log_joint)
    log_likelihood = xp.where(counted, weights * log_densities, 0).sum()
    # Through `counted`, so that under a caller's shard_map it varies by device as the other sums do.
    total_weight = xp.where(counted, weights, 0).sum()
    if parameterisation.moments is None:
        return Accumulator(log_likelihood, total_weight)

    # The weighted responsibilities are `exponentials * weights / totals`. Their factors go apart, since it
    # is often cheaper to scale the features.
    moments = parameterisation.moment_sums(exponentials, weights / totals, features)
    return Accumulator(log_likelihood, total_weight, **moments)


def accumulate(
    model: GMM,
    x: Array,
    weights: Array,
    moments: str | None,
    copies: int = 1,
    missing: bool = False,
    truncated: bool = False,
) -> Accumulator:
    """One pass over one device's rows. With no ``moments``, it sums only the likelihood and the weights.

    ``copies`` counts the members of any ``vmap`` around the call, so that blocks can shrink to match. If
    ``truncated``, the kernel evaluates only the components that have more than a small responsibility for a
    row.
    """
    if missing:
        return _accumulate_with_missing(model, x, weights, moments, copies)
    in_kernel = partial(kernel.accumulate, moments=moments, truncated=truncated)
    in_blocks = partial(accumulate_in_blocks, moments=moments)
    return kernel_or_portable(
        in_kernel if kernel.serves(model, moments) else None, in_blocks, model, x, weights, copies=copies
    )


def accumulate_in_blocks(
    model: GMM, x: Array, weights: Array, moments: str | None, blocks: Blocks
) -> Accumulator:
    """The portable pass, for one model."""
    centre = data_centre(x, weights)

    def unfinished(parameterisation: Parameterisation) -> Accumulator:
        return blocks.sum(partial(block_statistics, parameterisation), x, weights, parameterisation.width)

    def run(parameterisation: Parameterisation) -> Accumulator:
        return parameterisation.finish(unfinished(parameterisation))

    def by_shortlist() -> tuple[Accumulator, Array]:
        shortlist = Shortlist(model, centre, moments or "diagonal")  # its check needs the counts
        sums = unfinished(shortlist)
        is_accurate = shortlist.is_accurate(sums)
        if not isinstance(weights, np.ndarray):  # a derivative needs rows without weight, which that omits
            is_accurate &= ~(may_count(weights) & (weights == 0)).any()
        if moments is None:
            return Accumulator(sums.total_log_likelihood, sums.total_weight), is_accurate
        return shortlist.finish(sums), is_accurate

    return with_cheapest(run, model, centre, moments, len(x), by_shortlist)


def _accumulate_with_missing(
    model: GMM, x: Array, weights: Array, moments: str | None, copies: int
) -> Accumulator:
    """In NumPy, complete rows take the ordinary pass. Compiled code cannot pick them out."""
    incomplete_pass = partial(missing_values.accumulate, moments=moments)
    of_incomplete = partial(kernel_or_portable, None, incomplete_pass, model, copies=copies)
    if not isinstance(x, np.ndarray):
        return of_incomplete(x, weights)
    complete = ~np.isnan(x).any(1)
    if not complete.any():
        return of_incomplete(x, weights)
    sums = accumulate(model, x[complete], weights[complete], moments, copies)
    if complete.all():
        return sums
    return jax.tree.map(np.add, sums, of_incomplete(x[~complete], weights[~complete]))


def kernel_or_portable(
    in_kernel: Callable[..., Any] | None,
    portable: Callable[..., Any],
    model: GMM,
    *rows: Array,
    copies: int = 1,
) -> Any:
    """``in_kernel(model, *rows)`` where the kernel serves, or else ``portable`` for each model."""
    check_shapes(model)  # the kernel trusts the sizes of its buffers

    def for_each_model(model: GMM, *rows: Array, blocks: Blocks) -> Any:
        size = model.weights.size // model.num_components
        for_one = partial(portable, blocks=blocks.shared_by(copies * size))
        return _over_stack(lambda member: for_one(member, *rows), model)

    return native.or_else(in_kernel, for_each_model, model, *rows)


def _over_stack(function: Callable[[GMM], Any], model: GMM) -> Any:
    if not model.is_stack:
        return function(model)
    if len(model.weights) == 1:  # spares vmap's tracing time
        return jax.tree.map(lambda leaf: leaf[None], _over_stack(function, model[0]))
    return vmap(partial(_over_stack, function), model)
