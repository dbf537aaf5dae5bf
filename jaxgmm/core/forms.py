"""A model made ready for blocks of rows, in plain array operations.

The *expanded* form multiplies out the squares, so that a block costs two matrix products; it cancels when a
component lies many deviations from the centre of the data. The *direct* form takes differences from each
mean first. The *mixed* form takes only a few tight components directly.

Blocks are transposed on arrival: rows on the last axis vectorise best.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array, lax

from jaxgmm.core.backend import matmul, namespace, set_at, stop_gradient, top_k
from jaxgmm.core.blocks import block_rows, counted_rows, sum_blocks
from jaxgmm.core.geometry import column_variances, log_peaks, matrix_along_axes
from jaxgmm.core.linalg import diagonals
from jaxgmm.core.model import GMM, components_of
from jaxgmm.core.statistics import Sums, products_about_means


@dataclass
class Form:
    """A model made ready for blocks. ``moments`` is None where only likelihoods are wanted."""

    model: GMM
    centre: Array
    moments: str | None

    def __post_init__(self) -> None:
        self.xp, self.own_axes = self.model.xp, self.model.family.own_axes
        self.shared_axes = None if self.own_axes else self.model.axes
        self.peaks = log_peaks(self.model)
        self.means = self.place(self.model.means.T).T

    def place(self, columns: Array) -> Array:
        """From the data's coordinates to those that the form works in."""
        centred = columns - self.centre[:, None]
        return centred if self.shared_axes is None else matmul(self.shared_axes.T, centred)

    @property
    def width(self) -> int:
        """Numbers a row in the widest intermediate."""
        raise NotImplementedError

    def log_joint(self, columns: Array) -> tuple[Array, Array]:
        """(K, B) log(weight * density), and whatever ``moment_sums`` reuses."""
        raise NotImplementedError

    def moment_sums(self, shares: Array, scales: Array, reused: Array) -> dict[str, Array]:
        """The block's sums, for responsibilities times weights of ``shares * scales``."""
        raise NotImplementedError

    def finish(self, sums: Sums) -> Sums:
        return sums

    def in_order(self, log_joint: Array) -> Array:
        """``log_joint``'s result with a row for each component."""
        return log_joint

    def block_sums(self, rows: Array, weights: Array) -> Sums:
        counted = counted_rows(rows, weights)
        log_joint, reused = self.log_joint(self.xp.where(counted[None], rows.T, self.centre[:, None]))
        shares, totals, log_densities = exponentiate(log_joint)
        moments = self.moment_sums(shares, weights / totals, reused) if self.moments else {}
        return Sums(self.xp.where(counted, weights * log_densities, 0).sum(), weights.sum(), **moments)

    def sums(self, x: Array, weights: Array, copies: int) -> Sums:
        return self.finish(sum_blocks(self.block_sums, x, weights, block_rows(copies * self.width)))


def exponentiate(log_joint: Array) -> tuple[Array, Array, Array]:
    """Unnormalised responsibilities (K, B), their totals and the log-densities, with one ``exp``."""
    xp = namespace(log_joint)
    top = stop_gradient(xp.maximum(log_joint.max(0), np.finfo(log_joint.dtype).min))
    shares = xp.exp(log_joint - top[None])
    totals = shares.sum(0)
    return shares, totals, top + xp.log(totals)


class Direct(Form):
    def place(self, columns: Array) -> Array:
        return columns if self.shared_axes is None else super().place(columns)

    @property
    def width(self) -> int:
        return self.means.size

    def log_joint(self, columns: Array) -> tuple[Array, Array]:
        gaps = self.place(columns)[None] - self.means[:, :, None]
        if self.own_axes and self.model.axes is not None:
            gaps = matmul(self.model.axes.mT, gaps)
        distances = (gaps * (0.5 / self.model.variances)[:, :, None] * gaps).sum(1)
        return self.peaks[:, None] - distances, gaps

    def moment_sums(self, shares: Array, scales: Array, reused: Array) -> dict[str, Array]:
        responsibilities = shares * scales[None]
        weighted = responsibilities[:, None, :] * reused
        sums = {"counts": responsibilities.sum(1), "first": weighted.sum(2)}
        if self.moments == "diagonal":
            return sums | {"second": (weighted * reused).sum(2)}
        full = matmul(weighted, reused.mT)
        products = {"full": full} if self.moments == "full" else {"scatter": full.sum(0)}
        return sums | {"second": diagonals(full)} | products


class Expanded(Form):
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
        peaks = self.xp.maximum(self.peaks, np.finfo(self.peaks.dtype).min / 2)
        constant = peaks - (self.means * linear).sum(1) / 2
        self.coefficients = self.xp.concatenate(
            [constant[:, None], linear, -self.precisions / 2, *cross], axis=1
        )

    @property
    def reaches(self) -> Array:
        """(K,) squared deviations from the centre, summed over columns. Epsilon times this is the error."""
        extent = self.means**2 + (column_variances(self.model) if self.own_axes else 0)
        return self.xp.where(self.model.weights != 0, (extent * self.precisions).sum(1), 0)

    @property
    def width(self) -> int:
        return max(self.model.num_components, 2 * self.model.num_dimensions + len(self.pairs[0]))

    def log_joint(self, columns: Array) -> tuple[Array, Array]:
        y = self.place(columns)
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

    def moment_sums(self, shares: Array, scales: Array, reused: Array) -> dict[str, Array]:
        """Sums about the centre, with every feature's in ``first``; ``finish`` sorts them out."""
        if len(reused) < len(shares):  # scale the smaller operand
            sums = {"first": matmul(shares, (reused * scales[None]).T)}
        else:
            sums = {"first": matmul(shares * scales[None], reused.T)}
        if self.moments == "scatter":
            y = reused[1 : 1 + self.model.num_dimensions]
            sums["scatter"] = matmul(y * (scales * shares.sum(0))[None], y.T)
        return sums

    def finish(self, sums: Sums) -> Sums:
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


class Mixed(Form):
    """Real data often holds a repeated row, such as silence, whose component must not slow all the others."""

    def __init__(self, expanded: Expanded, count: int) -> None:
        model = expanded.model
        super().__init__(model, expanded.centre, expanded.moments)
        self.tight = top_k(stop_gradient(expanded.reaches), count)
        loose = set_at(self.xp.ones(model.num_components, bool), self.tight, False)
        others = model.replace(
            weights=self.xp.where(loose, model.weights, 0),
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

    def moment_sums(self, shares: Array, scales: Array, reused: Any) -> dict[str, Any]:
        k = self.model.num_components
        expanded = self.expanded.moment_sums(shares[:k], scales, reused[0])
        return {"first": (expanded, self.direct.moment_sums(shares[k:], scales, reused[1]))}

    def finish(self, sums: Sums) -> Sums:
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
