"""Rows with missing (NaN) cells: their exact densities, expectations and sufficient statistics.

Under a component, a whole row is ``x = mean + z @ A`` with z standard normal, and ``z = (x - mean) @ W``.
Given some cells of x, z is still Gaussian, and its covariance is an orthogonal projection. It can be found
from either block of columns:

    the missing ones:   with Q an orthonormal basis of W's rows there, the covariance is Q'Q;
    the observed ones:  with Q a basis of A's columns there, it is I - Q'Q.

Each row takes the smaller block. No covariance or precision matrix is formed, so the condition number is not
squared, and float32 serves even where columns are nearly dependent.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxgmm.core.factors import factor_basis, with_basis
from jaxgmm.core.geometry import for_each_component, inverse_axes, log_normalisers, log_volumes
from jaxgmm.core.missing_factors import factor_posterior, uncertainty_sums
from jaxgmm.core.model import GMM, as_full
from jaxgmm.core.parameterisations import normalise
from jaxgmm.core.statistics import Accumulator
from jaxgmm.runtime.arrays import any_in_batch, cond, fori_loop, matmul, namespace, segment_sum
from jaxgmm.runtime.blocks import Blocks, counted_rows, for_platform, sum_all
from jaxgmm.runtime.linalg import diagonal_matrices, diagonals, outer

LOG_TWO_PI = math.log(2 * math.pi)
CACHE_FACTOR = 4  # blocks this much smaller than a plain pass's stay in cache while they are orthogonalised
LITTLE_CANCELLATION = 100  # a squared overlap with an earlier row, over the squared length that remains
COMMON_PATTERN = 2048  # rows times their smaller block: from here on, a pattern repays a group of its own


class Posterior(NamedTuple):
    """What a block of B rows says of z, under each component.

    Attributes:
        log_joint: (K, B) log(weight * density) of the observed cells.
        expected: (K, D, B) the conditional means of z.
        covariance_sums: from (K, B) weights, the weighted sums of its conditional covariances. They are
            (K, D, D), or their diagonals for a model without axes. For a low-rank one, z is the residual in
            units of the noise, and the (K, D, R) sums of its expected products with the factors come too.
    """

    log_joint: Array
    expected: Array
    covariance_sums: Callable[[Array], Any]


def _diagonal_posterior(model: GMM, rows: Array) -> Posterior:
    xp, missing = model.xp, namespace(rows).isnan(rows.T)
    offsets = xp.where(missing, 0, rows.T)[None] - model.means[:, :, None]
    z = xp.where(missing[None], 0, offsets * model.variances[:, :, None] ** -0.5)
    indicators = missing.astype(model.dtype)
    left_out = matmul(xp.log(model.variances) + LOG_TWO_PI, indicators)
    log_joint = log_normalisers(model)[:, None] + (left_out - (z * z).sum(1)) / 2
    return Posterior(log_joint, z, lambda weights: matmul(weights, indicators.T))


def _low_rank_posterior(model: GMM, rows: Array) -> Posterior:
    noise_alone, basis = _diagonal_posterior(model, rows), factor_basis(model)
    residuals, missing = noise_alone.expected, namespace(rows).isnan(rows.T).astype(model.dtype)
    posterior = factor_posterior(basis, residuals, missing)
    left_out = matmul(model.xp.log(model.variances) + LOG_TWO_PI, missing)
    log_joint = log_normalisers(model)[:, None] + (left_out - posterior.penalties) / 2

    def covariance_sums(weights: Array) -> tuple[Array, Array]:
        variances, with_factors = uncertainty_sums(basis, posterior, missing, weights)
        of_expectations = matmul(posterior.completed, (weights[:, None] * posterior.factors).mT)
        return noise_alone.covariance_sums(weights) + variances, of_expectations + with_factors

    return Posterior(log_joint, posterior.completed, covariance_sums)


def _square_roots(model: GMM) -> Array:
    """(K, 2 D, D) the rows of W, and then the columns of A. K is 1 if the components share a covariance."""
    variances = model.variances[:1] if model.family.one_covariance else model.variances
    stds = model.xp.sqrt(variances)[:, None, :]
    whitening = for_each_component(model, model.axes) / stds  # type: ignore[arg-type]
    colouring = for_each_component(model, inverse_axes(model)).mT * stds
    return model.xp.concatenate([whitening, colouring], axis=1)


def _gram_schmidt(vectors: Array, dims: int) -> tuple[Array, Array]:
    """Orthonormal rows for each (M, D) matrix, and the log of the volume that its nonzero rows span.

    Any entries beyond the first ``dims`` are only carried along. A row that mostly cancels is projected
    twice, which keeps the basis orthogonal to rounding (Giraud and others, 2005).
    """
    xp = namespace(vectors)

    def next_row(vector: Array, earlier: Array) -> tuple[Array, Array]:
        for _ in range(2):
            overlaps = matmul(vector[..., :dims], earlier[..., :dims].mT)
            vector = vector - matmul(overlaps, earlier)
            square = matmul(vector[..., :dims], vector[..., :dims].mT)
            if xp is np and (overlaps**2 <= LITTLE_CANCELLATION * square).all():
                break
        length = xp.sqrt(xp.where(square > 0, square, 1))
        return (vector / length)[..., 0, :], xp.log(length[..., 0, 0])

    def step(index: Any, carry: tuple[Any, Array]) -> tuple[Array, Array]:
        basis, log_volume = carry
        vector = vectors[..., index, :][..., None, :]
        if xp is np:
            basis[..., index, :], log_length = next_row(vector, basis[..., :index, :])
            return basis, log_volume + log_length

        def extended() -> tuple[Array, Array]:
            row, log_length = next_row(vector, basis)
            return basis.at[..., index, :].set(row), log_volume + log_length

        return cond(any_in_batch((vector != 0).any()), extended, lambda: carry)

    return fori_loop(0, vectors.shape[-2], step, (xp.zeros_like(vectors), xp.zeros_like(vectors[..., 0, 0])))


def _uses_observed(missing: Array) -> Array:
    """For each row, whether its observed block is the smaller."""
    return 2 * missing.sum(1) > missing.shape[1]


def _patterns(missing: Array) -> tuple[Array, Any]:
    """The patterns to factorise, and each row's. In NumPy, neighbouring rows of one pattern share it."""
    if not isinstance(missing, np.ndarray):
        return missing, slice(None)
    new = _begins_pattern(missing)
    return missing[new], slice(None) if new.sum() in (1, len(new)) else np.cumsum(new) - 1  # one broadcasts


def _begins_pattern(missing: np.ndarray) -> np.ndarray:
    new = np.ones(len(missing), bool)
    new[1:] = (missing[1:] != missing[:-1]).any(1)
    return new


def _correlated_posterior(model: GMM, roots: Array, size: int, rows: Array) -> Posterior:
    """``size`` is at least that of any row's smaller block."""
    xp, dims, dtype = model.xp, model.num_dimensions, model.dtype
    missing = xp.isnan(rows)
    patterns, pattern_of = _patterns(missing)
    by_observed = _uses_observed(patterns)
    in_block = patterns ^ by_observed[:, None]
    columns = xp.argsort(~in_block, axis=1, stable=True)[:, :size]
    real = xp.take_along_axis(in_block, columns, 1).astype(dtype)
    vectors = roots.take(xp.where(by_observed[:, None], dims + columns, columns), 1) * real[None, :, :, None]
    may_use_observed = xp is not np or by_observed.any()
    if may_use_observed:  # the identity, carried along, becomes the inverse of the triangular factor
        identity = xp.broadcast_to(diagonal_matrices(real)[None], (*vectors.shape[:-1], size))
        vectors = xp.concatenate([vectors, identity], axis=-1)
    basis, log_volume = _gram_schmidt(vectors, dims)

    offsets = xp.where(missing[None], 0, xp.where(missing, 0, rows)[None] - model.means[:, None])
    row_basis, row_by_observed = basis[:, pattern_of], by_observed[pattern_of]
    whitened = xp.where(row_by_observed[None, :, None], 0, matmul(offsets, roots[:, :dims]))
    coordinates = -matmul(row_basis[..., :dims], whitened[..., None])
    if may_use_observed:
        observed = xp.take_along_axis(offsets, columns[pattern_of][None], 2)
        solved = matmul(row_basis[..., dims:], observed[..., None])
        coordinates = xp.where(row_by_observed[None, :, None, None], solved, coordinates)
    z = whitened + matmul(coordinates.mT, row_basis[..., :dims])[..., 0, :]

    # The observed block's volume replaces the whole covariance's; the missing block's corrects it.
    scales = xp.where(by_observed[None], log_volumes(model)[:, None], 0) - log_volume
    scales = scales + LOG_TWO_PI / 2 * patterns.sum(1, dtype=dtype)[None]
    log_joint = log_normalisers(model)[:, None] + scales[:, pattern_of] - (z * z).sum(2) / 2

    def covariance_sums(weights: Array) -> Array:
        if len(patterns) == 1:
            weights = weights.sum(1, keepdims=True)
        elif len(patterns) < len(rows):
            weights = segment_sum(weights.T, pattern_of, len(patterns)).T
        signed = xp.where(by_observed[None], -weights, weights)
        weighted = (signed[:, :, None, None] * basis[..., :dims]).reshape(len(weights), -1, dims)
        projections = matmul(weighted.mT, basis[..., :dims].reshape(len(basis), -1, dims))
        identities = xp.where(by_observed[None], weights, 0).sum(1, keepdims=True)
        return projections + diagonal_matrices(identities * xp.ones_like(model.variances))

    return Posterior(log_joint, z.mT, covariance_sums)


class Group(NamedTuple):
    """Rows that are worked on together: which they are, how, and the numbers that each then takes."""

    rows: Any
    posterior: Callable[[Array], Posterior]
    width: int


def _groups(model: GMM, x: Array) -> Iterator[Group]:
    """NumPy's rows are grouped by the size of their smaller block. Compiled code has one size for all."""
    dims, width = model.num_dimensions, CACHE_FACTOR * model.means.size
    if model.loadings is not None:
        each = model.num_components * max(dims, model.rank**2)
        yield Group(slice(None), partial(_low_rank_posterior, with_basis(model)), each)
        return
    if model.axes is None:
        yield Group(slice(None), partial(_diagonal_posterior, model), 4 * width)
        return
    roots = _square_roots(model)

    def group(rows: Any, size: int, one_pattern: bool = False) -> Group:
        basis_size = 1 if one_pattern else size  # which each row has, unless they share one
        return Group(rows, partial(_correlated_posterior, model, roots, size), width * basis_size)

    if not isinstance(x, np.ndarray) or not len(x):
        yield group(slice(None), max(1, dims // 2))
        return
    missing = np.isnan(x)
    counts = missing.sum(1)
    sizes = np.maximum(np.minimum(counts, dims - counts), 1)
    order = np.lexsort((*np.packbits(missing, axis=1).T, counts))
    pattern_of = np.cumsum(_begins_pattern(missing[order]))
    common = np.bincount(pattern_of)[pattern_of] * sizes[order] >= COMMON_PATTERN
    for rows in _runs(order[common], pattern_of[common]):
        yield group(rows, int(sizes[rows[0]]), one_pattern=True)
    for rows in _runs(order[~common], counts[order[~common]]):
        yield group(rows, int(sizes[rows[0]]))


def _runs(rows: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """The rows, cut wherever their label changes."""
    return np.split(rows, np.flatnonzero(np.diff(labels)) + 1) if len(rows) else []


def _block_sums(model: GMM, group: Group, moments: str | None, rows: Array, weights: Array) -> Accumulator:
    xp = model.xp
    counted = counted_rows(rows, weights, missing=True)
    rows = xp.where(counted[:, None], rows, model.means[:1])
    posterior = group.posterior(rows)
    unnormalised, totals, log_densities = normalise(posterior.log_joint)
    sums = Accumulator(xp.where(counted, weights * log_densities, 0).sum(), weights.sum())
    if moments is None:
        return sums
    responsibilities, z = unnormalised * (weights / totals)[None], posterior.expected
    weighted, conditional = responsibilities[:, None] * z, posterior.covariance_sums(responsibilities)
    stds = xp.sqrt(model.variances)
    sums = sums._replace(counts=responsibilities.sum(1), first=weighted.sum(2) * stds)
    if model.loadings is not None:
        conditional, cross = conditional
        sums = sums._replace(cross=cross * stds[..., None])
    if moments == "diagonal":
        squares = (weighted * z).sum(2) + (conditional if model.axes is None else diagonals(conditional))
        return sums._replace(second=squares * model.variances)
    conditional = diagonal_matrices(conditional) if model.axes is None else conditional
    full = (matmul(weighted, z.mT) + conditional) * outer(stds, stds)
    products = {"full": full} if moments == "full" else {"scatter": full.sum(0)}
    return sums._replace(second=diagonals(full), **products)


def accumulate(model: GMM, x: Array, weights: Array, moments: str | None, blocks: Blocks) -> Accumulator:
    """The statistics that the whole rows are expected to have, and the likelihood of the observed cells."""
    if model.loadings is not None and moments in ("scatter", "full"):
        whole = as_full(model)  # the caller has asked for (D, D) matrices
        to_columns = inverse_axes(whole)
        full = matmul(to_columns.mT, matmul(accumulate(whole, x, weights, "full", blocks).full, to_columns))
        products: Any = {"full": full} if moments == "full" else {"scatter": full.sum(0)}
        return accumulate(model, x, weights, "diagonal", blocks)._replace(**products)
    parts = [
        blocks.sum(
            partial(_block_sums, model, group, moments), x[group.rows], weights[group.rows], group.width
        )
        for group in _groups(model, x)
    ]
    return parts[0] if len(parts) == 1 else sum_all(parts)


def for_each_row(reduce: Callable[[Posterior], Array], model: GMM, x: Array, blocks: Blocks) -> Array:
    """``reduce`` takes a block's posterior to an array with a row for each of the block's."""

    def of(group: Group) -> Array:
        return blocks.map(lambda rows: reduce(group.posterior(rows)), x[group.rows], group.width)

    groups = list(_groups(model, x))
    if isinstance(groups[0].rows, slice):
        return of(groups[0])
    values: Any = np.concatenate([of(group) for group in groups])
    return values[np.argsort(np.concatenate([group.rows for group in groups]))]


def expectations(model: GMM, x: Array) -> Array:
    """(N, D) each row's expectation, given its observed cells."""
    stds = model.xp.sqrt(model.variances)[:, :, None]
    to_columns = None if model.axes is None else for_each_component(model, inverse_axes(model)).mT

    def mix(posterior: Posterior) -> Array:
        unnormalised, totals, _ = normalise(posterior.log_joint)
        offsets = stds * posterior.expected
        offsets = offsets if to_columns is None else matmul(to_columns, offsets)
        return ((unnormalised / totals[None])[:, None] * (model.means[:, :, None] + offsets)).sum(0).T

    return for_platform(partial(for_each_row, mix, model, x), x)
