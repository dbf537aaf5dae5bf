"""Learning from batches that are seen once, by stepwise EM (Cappé and Moulines, 2009)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxgmm.core.compilation import to_host
from jaxgmm.core.components import reseed
from jaxgmm.core.maximisation import m_step
from jaxgmm.core.model import GMM
from jaxgmm.core.statistics import own_statistics
from jaxgmm.fitting.inference import e_step
from jaxgmm.fitting.results import FitResult

Batch = tuple[np.ndarray, np.ndarray]  # rows and their weights

# A step cannot leave a poor optimum, which a small first batch may well give. So the first rows are kept,
# and fitted afresh each time that they have doubled, until there are this many.
KEPT_ROWS = 4096
# The model stands for this share of the weight so far: older rows were shared out by a worse model.
MEMORY = 1 / 3


@dataclass(frozen=True)
class Learner:
    """What is carried from one batch to the next, beside the model."""

    weight: float = 0.0
    floor: Any = None
    kept: tuple[Batch, ...] | None = ()  # None, once no more are needed
    fitted_rows: int = 0

    def refit(self, batch: Batch, fit: Callable[[np.ndarray, np.ndarray], FitResult]) -> "Learner | None":
        """After a whole fit of the rows so far; None if none is due."""
        if self.kept is None:
            return None
        rows = sum(len(x) for x, _ in (*self.kept, batch))
        if rows < min(2 * self.fitted_rows, KEPT_ROWS):
            return None
        x, weights = map(np.concatenate, zip(*self.kept, batch, strict=True))
        result = fit(x, weights)
        return Learner(result.total_weight, result.floor, ((x, weights),) if rows < KEPT_ROWS else None, rows)

    def step(self, model: GMM, batch: Batch, ridge: float) -> "tuple[Learner, GMM, float]":
        """Also gives the batch's mean log-likelihood before the step."""
        stats, own = to_host(e_step(model, *batch)), own_statistics(model, None)
        memory = self.weight * (MEMORY if self.kept is None else 1)
        past = own.replace(
            **{name: memory * sums for name, sums in own.sums._asdict().items() if sums is not None}
        )
        model = reseed(m_step(stats.widened(np.full_like(model.variances, ridge)) + past, self.floor))
        kept = None if self.kept is None else (*self.kept, (batch[0].copy(), batch[1].copy()))
        return (
            replace(self, weight=self.weight + float(stats.total_weight), kept=kept),
            model,
            float(stats.log_likelihood),
        )
