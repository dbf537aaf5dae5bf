"""scikit-learn's regulariser, for any trainer."""

from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from jaxgmm.core.model import GMM
from jaxgmm.core.statistics import Stats
from jaxgmm.protocols import Trainer


def _delegated(name: str) -> Any:
    return property(lambda self: getattr(self.trainer, name))


@dataclass(frozen=True)
class Ridge(Trainer):
    """Adds the fit's floor to every variance, where the loop would only clamp to it.

    The amount travels as the floor, not as an option, so that a new value compiles nothing. A ridge that
    matters pulls against the likelihood, which the safeguard on extrapolation would then undo.
    """

    trainer: Trainer
    negligible: bool

    num_starts, moments, batch_rows = (
        _delegated("num_starts"),
        _delegated("moments"),
        _delegated("batch_rows"),
    )
    max_steps, tolerance, patience = _delegated("max_steps"), _delegated("tolerance"), _delegated("patience")
    families = _delegated("families")

    @property
    def accelerate(self) -> bool:
        return self.negligible and self.trainer.accelerate

    def init(self, key: Array, starts: GMM) -> Any:
        return self.trainer.init(key, starts)

    def models(self, state: Any) -> GMM:
        return self.trainer.models(state)

    def measure(self, state: Any, x: Array, weights: Array) -> Any:
        return self.trainer.measure(state, x, weights)

    def step(self, key: Array, state: Any, stats: Stats, measured: Any) -> Any:
        return self.trainer.step(key, state, jax.vmap(lambda own: own.widened(own.floor))(stats), measured)
