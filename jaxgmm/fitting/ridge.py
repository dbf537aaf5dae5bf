"""scikit-learn's regulariser, for any trainer."""

from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from jaxgmm.core.geometry import diagonal_along_axes
from jaxgmm.core.model import GMM
from jaxgmm.core.statistics import Stats
from jaxgmm.protocols import Trainer


def _delegated(name: str) -> Any:
    return property(lambda self: getattr(self.trainer, name))


@dataclass(frozen=True)
class Ridge(Trainer):
    """The trainer, with ``amount`` added to every variance."""

    trainer: Trainer
    amount: float

    num_starts, moments, batch_rows = map(_delegated, ("num_starts", "moments", "batch_rows"))
    max_steps, tolerance, patience = map(_delegated, ("max_steps", "tolerance", "patience"))
    families, accelerate = map(_delegated, ("families", "accelerate"))
    init, models, measure = map(_delegated, ("init", "models", "measure"))

    def step(self, key: Array, state: Any, stats: Stats, measured: Any) -> Any:
        return self.trainer.step(key, state, jax.vmap(lambda own: own.widened(self.amount))(stats), measured)

    def objective(self, state: Any, stats: Stats) -> Array | None:
        """A plain update settles. A search needs the likelihood less what rows so widened would lose."""
        stated = self.trainer.objective(state, stats)
        if stated is None or type(self.trainer).step is Trainer.step:
            return None

        def loss(model: GMM) -> Array:
            widths = diagonal_along_axes(model, 0 * model.variances + self.amount) / model.variances
            return (model.weights * widths.sum(1)).sum() / 2

        return stated - jax.vmap(loss)(stats.model)
