"""What a fit returns."""

from dataclasses import dataclass, field
from typing import Any

import jax

from jaxgmm.core.model import GMM


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class FitResult:
    """From ``run`` every field is an array; elsewhere the scalars are Python numbers.

    Attributes:
        model: the best model seen.
        log_likelihood: that model's mean per row.
        history: the likelihood after each step, falls included. For a population, its best member's.
        steps: the number of steps taken.
        converged: whether the fit stopped because it no longer gained. Never true of a non-finite fit.
    """

    model: GMM = field(repr=False)
    log_likelihood: Any
    history: Any = field(repr=False)
    steps: Any
    converged: Any


class FitInterrupted(KeyboardInterrupt):
    """Ctrl-C during a fit. ``result`` is the best so far: pass ``start=result.model`` to go on from it.

    From ``fit_many`` or ``select``, it is a list of the finished results, with None for the others.
    """

    def __init__(self, result: Any) -> None:
        super().__init__("the fit was interrupted; what it had reached is in this exception's .result")
        self.result = result
