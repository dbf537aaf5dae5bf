"""The E-step by matrix products for clusters that lie far apart, where the expanded square cancels.

The expanded square still shows which components are likeliest for a row. Those few are then evaluated, and
their statistics summed, from direct differences. The others keep the expanded square, whose error matters
only in proportion to the responsibility that they hold. So the result tells whether it is accurate.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxgmm.core.parameterisations import MAX_EXPANDED_DISTANCE, Direct, Expanded, Parameterisation
from jaxgmm.core.statistics import Accumulator
from jaxgmm.runtime.arrays import matmul, stop_gradient

# Components evaluated directly for each row. With two, a pair of components may share a far cluster.
LENGTH = 2


class UnfinishedSums(NamedTuple):
    """What takes the place of ``Accumulator.first`` until the pass ends."""

    expanded: dict[str, Array]  # from `Expanded.moment_sums`, of the components that were not chosen
    direct: Array  # (K, 1 + 2 D) the counts, and the first and second moments, of those that were


class Shortlist(Parameterisation):
    """For components without axes of their own. ``log_joint`` is (K + LENGTH, B), the chosen last."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expanded = Expanded(self.model, self.centre, self.moments)
        self.direct = Direct(self.model, self.centre, self.moments)
        self.distances = stop_gradient(self.expanded.centre_distances)

    @property
    def width(self) -> int:
        return self.expanded.width

    def log_joint(self, columns: Array) -> tuple[Array, Any]:
        xp, dtype = self.xp, self.model.dtype
        others, features = self.expanded.log_joint(columns)
        # Where rounding is large enough to hide a component that matters, its values are raised by as much.
        errors = (4 + self.model.num_dimensions**0.5) * float(np.finfo(dtype).eps) * self.distances
        others = others + xp.where(errors > 1, errors, 0)[:, None]

        transformed, exact, choices = self.direct.transform(columns), [], []
        for _ in range(LENGTH):
            chosen = others.argmax(0)
            is_chosen = xp.arange(len(others), dtype=chosen.dtype)[:, None] == chosen[None]
            residuals = transformed - self.direct.means[chosen].T
            distances = (residuals * (0.5 / self.model.variances)[chosen].T * residuals).sum(0)
            exact.append(self.log_normalisers[chosen] - distances)
            choices.append((is_chosen, residuals))
            others = xp.where(is_chosen, np.finfo(dtype).min, others)
        return xp.concatenate([others, xp.stack(exact)]), (features, choices)

    def moment_sums(self, exponentials: Array, scales: Array, reused: Any) -> dict[str, Any]:
        xp, k, (features, choices) = self.xp, self.model.num_components, reused
        moments: Any = 0
        scatter: Any = 0
        for responsibilities, (is_chosen, y) in zip(exponentials[k:] * scales[None], choices, strict=True):
            weighted = responsibilities[None] * y
            own = xp.concatenate([responsibilities[None], weighted, weighted * y])
            moments += matmul(is_chosen.astype(y.dtype), own.T)
            if self.moments == "scatter":
                scatter += matmul(weighted, y.T)
        others = self.expanded.moment_sums(exponentials[:k], scales, features)
        return {
            "first": UnfinishedSums(others, moments),
            "scatter": scatter if self.moments == "scatter" else None,
        }

    def finish(self, sums: Accumulator) -> Accumulator:
        (others, moments), dims = sums.first, self.model.num_dimensions
        expanded = self.expanded.finish(sums._replace(**others))
        return expanded._replace(
            counts=expanded.counts + moments[:, 0],
            first=expanded.first + moments[:, 1 : 1 + dims],
            second=expanded.second + moments[:, 1 + dims :],
            scatter=None if sums.scatter is None else expanded.scatter + sums.scatter,
        )

    def is_accurate(self, sums: Accumulator) -> Array:
        """Whether the expanded square took little enough of each far component, in these unfinished sums."""
        expanded_counts, direct_counts = sums.first.expanded["first"][:, 0], sums.first.direct[:, 0]
        limit = MAX_EXPANDED_DISTANCE[self.model.dtype]
        is_within_limit = expanded_counts * self.distances <= limit * (expanded_counts + direct_counts)
        negligible = np.finfo(self.model.dtype).eps * self.model.weights * sums.total_weight
        return (is_within_limit | (expanded_counts <= negligible)).all()
