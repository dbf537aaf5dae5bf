"""Three ways to evaluate the E-step's quadratic form on a block of rows, and the choice among them.

With precision matrix P, a component's log joint density is ``c - (x - m)' P (x - m) / 2``.

direct:    subtract each mean first. This is always accurate, and takes a (K, D, B) array.
expanded:  multiply the square out, so that a block costs two matrix products. The terms cancel when a
           component lies many standard deviations from the centre of the data.
mixed:     take a few such components directly, and the others expanded.

In place of the last, sums over the rows try ``shortlist.py`` where components have no axes of their own.
A ``low-rank`` model always takes direct differences, through ``factors.py``.

Blocks are transposed on arrival, since rows on the last axis vectorise best.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
from jax import Array, lax

from jaxgmm.core.factors import factors_and_distances, with_basis
from jaxgmm.core.geometry import column_variances, log_normalisers, matrix_along_axes
from jaxgmm.core.model import GMM, components_of, masked
from jaxgmm.core.statistics import Accumulator, products_about_means
from jaxgmm.runtime.arrays import any_in_batch, cond, matmul, namespace, set_at, stop_gradient, top_k
from jaxgmm.runtime.linalg import diagonals

T = TypeVar("T")

# The largest `Expanded.centre_distances` at which the expanded square is accurate.
MAX_EXPANDED_DISTANCE = {np.dtype(np.float32): 2048.0, np.dtype(np.float64): 2.0**16}
# Multiplications in a direct pass beyond which a second parameterisation, and a third, repay compiling.
WORTH_EXPANDING, WORTH_MIXING = 2**19, 2**25
PROBE_ROWS = 512


@dataclass
class Parameterisation:
    """A model made ready for blocks. ``moments`` is None where only likelihoods are wanted."""

    model: GMM
    centre: Array
    moments: str | None

    def __post_init__(self) -> None:
        self.xp, self.own_axes = self.model.xp, self.model.family.own_axes
        self.shared_axes = None if self.own_axes else self.model.axes
        self.log_normalisers = log_normalisers(self.model)
        self.means = self.transform(self.model.means.T).T

    def transform(self, columns: Array) -> Array:
        """From the data's coordinates to those that this parameterisation works in."""
        centred = columns - self.centre[:, None]
        return centred if self.shared_axes is None else matmul(self.shared_axes.T, centred)

    @property
    def width(self) -> int:
        """Numbers a row in the widest intermediate."""
        raise NotImplementedError

    def log_joint(self, columns: Array) -> tuple[Array, Array]:
        """(K, B) log(weight * density), and whatever ``moment_sums`` reuses."""
        raise NotImplementedError

    def moment_sums(self, exponentials: Array, scales: Array, reused: Array) -> dict[str, Array]:
        """The block's sums, for responsibilities times weights of ``exponentials * scales``."""
        raise NotImplementedError

    def finish(self, sums: Accumulator) -> Accumulator:
        return sums

    def in_order(self, log_joint: Array) -> Array:
        """``log_joint``'s result with a row for each component."""
        return log_joint


def normalise(log_joint: Array) -> tuple[Array, Array, Array]:
    """Log-sum-exp over the components of a (K, B) log joint density, with a single ``exp``.

    Returns:
        The (K, B) shifted exponentials, their (B,) totals, and the (B,) log-densities. The responsibilities
        are the first divided by the second.
    """
    xp = namespace(log_joint)
    largest = stop_gradient(xp.maximum(log_joint.max(0), np.finfo(log_joint.dtype).min))
    exponentials = xp.exp(log_joint - largest[None])
    totals = exponentials.sum(0)
    return exponentials, totals, largest + xp.log(totals)


class Direct(Parameterisation):
    def transform(self, columns: Array) -> Array:
        return columns if self.shared_axes is None else super().transform(columns)

    @property
    def width(self) -> int:
        return self.means.size

    def log_joint(self, columns: Array) -> tuple[Array, Array]:
        residuals = self.transform(columns)[None] - self.means[:, :, None]
        if self.own_axes and self.model.axes is not None:
            residuals = matmul(self.model.axes.mT, residuals)
        distances = (residuals * (0.5 / self.model.variances)[:, :, None] * residuals).sum(1)
        return self.log_normalisers[:, None] - distances, residuals

    def moment_sums(self, exponentials: Array, scales: Array, reused: Array) -> dict[str, Array]:
        responsibilities = exponentials * scales[None]
        weighted = responsibilities[:, None, :] * reused
        sums = {"counts": responsibilities.sum(1), "first": weighted.sum(2)}
        if self.moments == "diagonal":
            return sums | {"second": (weighted * reused).sum(2)}
        full = matmul(weighted, reused.mT)
        products = {"full": full} if self.moments == "full" else {"scatter": full.sum(0)}
        return sums | {"second": diagonals(full)} | products


class Factored(Direct):
    """For a ``low-rank`` model, by direct differences too."""

    def log_joint(self, columns: Array) -> tuple[Array, Any]:
        residuals = columns[None] - self.means[:, :, None]
        factors, distances = factors_and_distances(self.model, residuals)
        return self.log_normalisers[:, None] - distances / 2, (residuals, factors)

    def moment_sums(self, exponentials: Array, scales: Array, reused: Any) -> dict[str, Array]:
        residuals, factors = reused
        cross = matmul(residuals, ((exponentials * scales[None])[:, None, :] * factors).mT)
        return super().moment_sums(exponentials, scales, residuals) | {"cross": cross}


class Expanded(Parameterisation):
    """Features are ``[1, y, y * y]``, followed by the products of different columns where those count."""

    def __post_init__(self) -> None:
        super().__post_init__()
        dims = self.model.num_dimensions
        self.pairs = np.triu_indices(dims if self.own_axes or self.moments == "full" else 0, 1)
        if self.own_axes:
            assert self.model.axes is not None
            precision = matrix_along_axes(self.model.axes.mT, 1 / self.model.variances)
            self.precisions, linear = diagonals(precision), matmul(precision, self.means[:, :, None])[..., 0]
            cross = [-precision[:, *self.pairs]]
        else:
            self.precisions, cross = 1 / self.model.variances, []
            linear = self.means * self.precisions
        # Finite, because a matrix product may pad its operands with zeros, and 0 * inf is NaN.
        log_normalisers = self.xp.maximum(self.log_normalisers, np.finfo(self.log_normalisers.dtype).min / 2)
        constant = log_normalisers - (self.means * linear).sum(1) / 2
        self.coefficients = self.xp.concatenate(
            [constant[:, None], linear, -self.precisions / 2, *cross], axis=1
        )

    @property
    def centre_distances(self) -> Array:
        """(K,) squared Mahalanobis distances of the centre. Epsilon times this is the error."""
        extent = self.means**2 + (column_variances(self.model) if self.own_axes else 0)
        return self.xp.where(self.log_normalisers > -np.inf, (extent * self.precisions).sum(1), 0)

    @property
    def width(self) -> int:
        return max(self.model.num_components, 2 * self.model.num_dimensions + len(self.pairs[0]))

    def log_joint(self, columns: Array) -> tuple[Array, Array]:
        y = self.transform(columns)
        if len(self.pairs[0]):
            extended = self.xp.concatenate([self.xp.ones_like(y[:1]), y])
            if self.xp is not np:  # stops XLA from redoing the transposition for every product
                extended = lax.optimization_barrier(extended)
            every = np.arange(len(y)) + 1
            left = np.concatenate([[0], every, every, self.pairs[0] + 1])
            right = np.concatenate([[0], 0 * every, every, self.pairs[1] + 1])
            features = extended[left] * extended[right]
        else:
            features = self.xp.concatenate([self.xp.ones_like(y[:1]), y, y * y])
        return matmul(self.coefficients, features[: self.coefficients.shape[1]]), features

    def moment_sums(self, exponentials: Array, scales: Array, reused: Array) -> dict[str, Array]:
        """Sums about the centre, with every feature's in ``first``; ``finish`` sorts them out."""
        if len(reused) < len(exponentials):  # scale the smaller operand
            sums = {"first": matmul(exponentials, (reused * scales[None]).T)}
        else:
            sums = {"first": matmul(exponentials * scales[None], reused.T)}
        if self.moments == "scatter":
            y = reused[1 : 1 + self.model.num_dimensions]
            sums["scatter"] = matmul(y * (scales * exponentials.sum(0))[None], y.T)
        return sums

    def finish(self, sums: Accumulator) -> Accumulator:
        if self.moments is None:
            return sums
        dims = self.model.num_dimensions
        counts, linear, quadratic = sums.first[:, 0], sums.first[:, 1 : 1 + dims], sums.first[:, 1 + dims :]
        first = linear - counts[:, None] * self.means
        second = quadratic[:, :dims] - self.means * (linear + first)
        sums = sums._replace(counts=counts, first=first, second=second)
        if self.moments == "scatter":
            return sums._replace(scatter=products_about_means(sums.scatter, counts, first, self.means))
        if self.moments == "diagonal" and not self.own_axes:
            return sums
        position = np.diag(np.arange(dims))
        position[self.pairs] = position[self.pairs[::-1]] = dims + np.arange(len(self.pairs[0]))
        full = products_about_means(quadratic[:, position], counts, first, self.means)
        if self.own_axes and (axes := self.model.axes) is not None:
            first, full = matmul(first[:, None, :], axes)[:, 0], matmul(axes.mT, matmul(full, axes))
        return sums._replace(
            first=first, second=diagonals(full), full=full if self.moments == "full" else None
        )


class Mixed(Parameterisation):
    """Real data often holds a repeated row, such as silence, whose component must not slow all the others."""

    def __init__(self, expanded: Expanded, count: int) -> None:
        model = expanded.model
        super().__init__(model, expanded.centre, expanded.moments)
        self.tight = top_k(stop_gradient(expanded.centre_distances), count)
        loose = set_at(self.xp.ones(model.num_components, bool), self.tight, False)
        others = masked(model, loose).replace(
            means=self.xp.where(loose[:, None], model.means, self.centre[None]),
            variances=self.xp.where(loose[:, None], model.variances, model.variances.max(0, keepdims=True)),
        )
        self.expanded = Expanded(others, self.centre, self.moments)
        self.direct = Direct(components_of(model, self.tight), self.centre, self.moments)

    @property
    def width(self) -> int:
        return max(self.expanded.width, self.direct.width)

    def log_joint(self, columns: Array) -> tuple[Array, Any]:
        """The tight components come last, and leave rows without weight in their own places."""
        values, reused = zip(self.expanded.log_joint(columns), self.direct.log_joint(columns), strict=True)
        return self.xp.concatenate(values), reused

    def in_order(self, log_joint: Array) -> Array:
        k = self.model.num_components
        return set_at(log_joint[:k], self.tight, log_joint[k:])

    def moment_sums(self, exponentials: Array, scales: Array, reused: Any) -> dict[str, Any]:
        k = self.model.num_components
        expanded = self.expanded.moment_sums(exponentials[:k], scales, reused[0])
        return {"first": (expanded, self.direct.moment_sums(exponentials[k:], scales, reused[1]))}

    def finish(self, sums: Accumulator) -> Accumulator:
        if self.moments is None:
            return sums
        expanded, direct = sums.first
        sums = self.expanded.finish(sums._replace(**expanded))
        merged = {
            name: getattr(sums, name) + part
            if name == "scatter"
            else set_at(getattr(sums, name), self.tight, part)
            for name, part in direct.items()
        }
        return sums._replace(**merged)


def data_centre(x: Array, weights: Array) -> Array:
    """Roughly the data's mean. A population shares it, and so its features, in one wide product."""
    stride = max(1, -(-len(x) // PROBE_ROWS))
    xp, counted = namespace(x), (weights[::stride] != 0)[:, None]
    return stop_gradient(xp.where(counted, x[::stride], 0).sum(0) / xp.maximum(counted.sum(dtype=x.dtype), 1))


def model_centre(model: GMM) -> Array:
    """Where rows are scored one by one, no row may move the centre and so the others' rounding."""
    return stop_gradient((model.weights[..., None] * model.means).sum(-2))


def with_cheapest(
    run: Callable[[Parameterisation], T],
    model: GMM,
    centre: Array,
    moments: str | None,
    rows: int,
    by_shortlist: Callable[[], tuple[T, Array]] | None = None,
) -> T:
    """``run`` of the cheapest parameterisation that is accurate for this model, on so many rows.

    ``by_shortlist`` makes an attempt at the same result, and says whether it is accurate.
    """
    if model.loadings is not None:
        return run(Factored(with_basis(model), centre, moments))
    k, dims = model.means.shape
    direct = Direct(model, centre, moments)
    pairwise = direct.own_axes or moments == "full"
    multiplications = rows * k * dims * (dims if pairwise or moments == "scatter" else 1)
    # Products of every pair of columns repay their cost only when enough components share them.
    if multiplications < WORTH_EXPANDING or (pairwise and dims > 8 * k):
        return run(direct)
    expanded = Expanded(model, centre, moments)
    inaccurate = (expanded.centre_distances > MAX_EXPANDED_DISTANCE[model.dtype]).sum()
    few = k // 8

    def without_cancellation() -> T:
        if multiplications < WORTH_MIXING or not few:
            return run(direct)
        if by_shortlist is not None and not pairwise:
            result, is_accurate = by_shortlist()
            return cond(any_in_batch(~is_accurate), partial(run, direct), lambda: result)
        return cond(any_in_batch(inaccurate > few), partial(run, direct), lambda: run(Mixed(expanded, few)))

    return cond(any_in_batch(inaccurate > 0), without_cancellation, partial(run, expanded))
