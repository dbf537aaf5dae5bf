"""What a fit returns."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

import jaxgmm.summary as summaries
from jaxgmm.core.columns import listed, shown_columns
from jaxgmm.core.floors import floored_directions
from jaxgmm.core.model import GMM
from jaxgmm.inference import penalised
from jaxgmm.runtime.arrays import is_traced
from jaxgmm.runtime.dispatch import to_host


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class FitResult:
    """A fitted model, and how the fit went.

    From ``run`` every field is an array; elsewhere the scalars are Python numbers.

    Attributes:
        model: the best by the trainer's objective; the last, if it states none. One more M-step follows,
            outside the history, if a covariance must be regularised or a floor can be lifted.
        log_likelihood: that model's mean per row.
        history: the likelihood after each step, falls included. For a population, its best member's.
        steps: the number of steps taken.
        converged: whether the fit stopped because it no longer gained or moved. Never true if it failed.
        termination: a ``Termination``, which says why the fit ended.
        floors: what held the variances up: (D,) ``directions`` in every direction, and (K, D) ``columns`` in
            each column alone. ``floor`` and ``floored`` give the gist.
        regularised: (K,) whether a prior or shrinkage, and not its rows alone, set each covariance.
        redundant: (D,) whether each column was left out of the fit, and then put back.
        penalty: for a candidate of ``select``, the mean log-likelihood that degenerate components gained.
        start_log_likelihood: the likelihood before the first step.
        reruns: why the fit was run again, each time: "float32" if that blurred the model, and "collapse" if a
            component ended on too few rows or on one point.
        total_weight: the sum of the rows' weights; without any, the number of rows.

    Example:
        >>> result = jaxgmm.fit(np.array([[-1.0], [1.0]]), 1)
        >>> round(result.log_likelihood, 3), result.termination.name
        (-1.419, 'CONVERGED')
    """

    model: GMM
    log_likelihood: Any
    history: Any
    steps: Any
    converged: Any
    termination: Any = field(default=None, kw_only=True)
    floors: Any = field(default=None, kw_only=True)
    regularised: Any = field(default=None, kw_only=True)
    redundant: Any = field(default=None, kw_only=True)
    penalty: Any = field(default=None, kw_only=True)
    start_log_likelihood: Any = field(default=None, kw_only=True)
    reruns: tuple[str, ...] = field(default=(), kw_only=True, metadata={"static": True})
    total_weight: Any = field(default=None, kw_only=True)

    @property
    def floor(self) -> Any:
        """(D,) the least variance that was allowed in each column."""
        return None if self.floors is None else self.floors.least_variances

    @property
    def floored(self) -> Any:
        """(K,) whether the floor, and not its rows, sets each component's width in some direction."""
        directions = floored_directions(self.model, self.floors)
        return (directions if is_traced(directions) else np.asarray(directions)) > 0

    @property
    def bic(self) -> Any:
        """The Bayesian information criterion on the fitted rows; lower is better."""
        return penalised("bic", self.model.num_parameters, self.log_likelihood, self.total_weight)

    def summary(self, columns: Any = None) -> summaries.Report:
        """The family, likelihood and BIC, and each component's size, means and standard deviations.

        Args:
            columns: the names or positions of those to show. By default all, up to 24; of more, the eight
                that separate the components most.

        Returns:
            A string, which shows as tables in a notebook. The repr is the same, up to 12 components and
            columns.

        Example:
            >>> print(jaxgmm.fit(np.array([[-1.0], [1.0]]), 1).summary().splitlines()[0])
            Gaussian mixture of 1 component in 1 column
        """
        return self._report(False, shown_columns(self.model, columns))

    def __repr__(self) -> str:
        return str(self._report(brief=True))

    def _repr_html_(self) -> str:
        return self._report(brief=True)._repr_html_()

    def _report(self, brief: bool, shown: Any = None) -> summaries.Report:
        if not summaries.is_describable(self.model) or self.total_weight is None or is_traced(self):
            fields = f"log_likelihood={self.log_likelihood}, steps={self.steps}, converged={self.converged}"
            return summaries.Report.of(f"{type(self).__name__}({fields})")
        model, rows, mean = to_host(self.model), float(self.total_weight), float(self.log_likelihood)
        parameters = model.num_parameters
        # Weights that sum to 1 say nothing of the number of rows.
        bic = f"{penalised('bic', parameters, mean, rows):.2f}" if rows > 1.001 else "undefined"
        steps = summaries.counted(int(self.steps), "step")
        lines = [
            summaries.heading(model),
            f"Log-likelihood: {rows * mean:.2f} on {summaries.counted(rows, 'row')} ({mean:.4f} a row)",
            f"BIC: {bic} (lower is better), with {summaries.counted(parameters, 'parameter')}",
            f"{'Converged' if self.converged else 'Not converged'} after {steps}",
        ]
        if self.redundant is not None and len(redundant := np.flatnonzero(self.redundant)):
            names = [repr(model.columns[column]) if model.columns else str(column) for column in redundant]
            lines.append(f"Left out as constant, dead or linear in others: column {listed(names)}")
        if self.regularised is not None and len(regularised := np.flatnonzero(self.regularised)):
            lines.append(f"Regularised covariance: component {', '.join(map(str, regularised))}")
        if len(floored := np.flatnonzero(self.floored)):
            lines.append(f"Held up by the variance floor: component {', '.join(map(str, floored))}")
        table = summaries.components(model, rows, summaries.BRIEF if brief else None, shown)
        return summaries.Report.of("\n".join(lines), *table, *self._further(brief))

    def _further(self, brief: bool) -> list[str | summaries.Grid]:
        return []


class FitInterrupted(KeyboardInterrupt):
    """Ctrl-C during a fit. Pass ``start=error.result.model`` to go on from where it was.

    Attributes:
        result: the best ``FitResult`` so far. From ``fit_many`` or ``select``, the finished results, with
            None for the others.
    """

    def __init__(self, result: Any) -> None:
        super().__init__("the fit was interrupted; what it had reached is in this exception's .result")
        self.result = result
