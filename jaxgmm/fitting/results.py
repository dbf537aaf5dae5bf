"""What a fit returns."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxgmm.core.backend import is_traced
from jaxgmm.core.floors import floored_directions
from jaxgmm.core.model import GMM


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
        reruns: why the fit was run again, each time: "float32" if that blurred the model, and "collapse" if a
            component ended on too few rows or on one point.
    """

    model: GMM = field(repr=False)
    log_likelihood: Any
    history: Any = field(repr=False)
    steps: Any
    converged: Any
    floor: Any = field(default=None, repr=False, kw_only=True)
    start_log_likelihood: Any = field(default=None, repr=False, kw_only=True)
    reruns: tuple[str, ...] = field(default=(), repr=False, kw_only=True, metadata={"static": True})

    @property
    def floored(self) -> Any:
        """(K,) whether the floor, and not its rows, sets each component's width in some direction."""
        directions = floored_directions(self.model, self.floor)
        return (directions if is_traced(directions) else np.asarray(directions)) > 0


class FitInterrupted(KeyboardInterrupt):
    """Ctrl-C during a fit. ``result`` is the best so far: pass ``start=result.model`` to go on from it.

    From ``fit_many`` or ``select``, it is a list of the finished results, with None for the others.
    """

    def __init__(self, result: Any) -> None:
        super().__init__("the fit was interrupted; what it had reached is in this exception's .result")
        self.result = result
