"""What a fit returns."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxgmm.core.collapse import floored_directions
from jaxgmm.core.model import GMM
from jaxgmm.core.precision import is_traced


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class FitResult:
    """From ``run`` every field is an array; elsewhere the scalars are Python numbers.

    Attributes:
        model: the best by the trainer's objective; the last, if it states none.
        log_likelihood: that model's mean per row.
        history: the likelihood after each step, falls included. For a population, its best member's.
        steps: the number of steps taken.
        converged: whether the fit stopped because it no longer gained or moved. Never true if it failed.
        floor: (D,) the least variance that was allowed in each column.
        start_log_likelihood: the likelihood before the first step.
    """

    model: GMM = field(repr=False)
    log_likelihood: Any
    history: Any = field(repr=False)
    steps: Any
    converged: Any
    floor: Any = field(default=None, repr=False, kw_only=True)
    start_log_likelihood: Any = field(default=None, repr=False, kw_only=True)

    @property
    def floored(self) -> Any:
        """(K,) whether the floor, and not its rows, sets each component's width in some direction."""
        if self.model.is_stack:
            return jax.vmap(lambda result: result.floored)(self)
        if is_traced(self.model):
            return floored_directions(self.model, self.floor) > 0
        return floored_directions(jax.device_get(self.model), np.asarray(self.floor), np) > 0


class FitInterrupted(KeyboardInterrupt):
    """Ctrl-C during a fit. ``result`` is the best so far: pass ``start=result.model`` to go on from it.

    From ``fit_many`` or ``select``, it is a list of the finished results, with None for the others.
    """

    def __init__(self, result: Any) -> None:
        super().__init__("the fit was interrupted; what it had reached is in this exception's .result")
        self.result = result
