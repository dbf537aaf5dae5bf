"""Fitting and scoring the candidates of a selection."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jaxgmm import inference
from jaxgmm.core.families import family_named
from jaxgmm.core.geometry import column_variances
from jaxgmm.core.model import in_family
from jaxgmm.data.dataset import Dataset
from jaxgmm.data.sources import ArraySource
from jaxgmm.data.summary import Summary, summarise
from jaxgmm.data.tables import Table
from jaxgmm.fitting.many import fit_all
from jaxgmm.fitting.options import Options, checked_options
from jaxgmm.fitting.preparation import prepare
from jaxgmm.fitting.progress import Progress
from jaxgmm.fitting.results import FitResult
from jaxgmm.runtime.devices import Devices
from jaxgmm.runtime.dispatch import to_device, to_host
from jaxgmm.runtime.random import host_generator


class Key(NamedTuple):
    """A candidate. The family is as the caller named it, and only a low-rank one has a rank."""

    family: Any
    k: int
    rank: int | None = None


HELD_OUT_SHARE = 0.2
# Among several families, most candidates are far behind. So all stop early: at this gain a step for each row
# and column. Those that some more such steps would bring into the lead are fitted again in full. Fitting all
# in full gives the same scores by size on iris, penguins, thyroid and wine, in 1.5 to 2.3 times the time.
SCREENING_TOLERANCE = 2e-5
MORE_STEPS = 50
TIE = 1e-6  # of a score: rounding must not choose among candidates that are one model


@dataclass
class Search:
    """The candidates' options, and the errors of those that have failed. Only if all fail is one raised."""

    devices: Devices
    progress: Progress
    key: np.ndarray
    options: dict[Key, Options] = field(default_factory=dict)
    errors: dict[Key, ValueError] = field(default_factory=dict)
    datasets: dict[int, Dataset] = field(default_factory=dict)  # by source

    def offer(self, key: Key, options: dict[str, Any]) -> None:
        try:
            self.options[key] = replace(
                checked_options(key.k, covariance=key.family, rank=key.rank, **options), is_candidate=True
            )
        except ValueError as error:
            self.errors[key] = error

    def data(self, source: ArraySource) -> Dataset:
        """Read once, for all the candidates."""
        if id(source) not in self.datasets:
            missing = bool(source.table.missing)
            summary = summarise(source, Devices(), None, missing)
            self.datasets[id(source)] = Dataset(source, Devices(), summary, self.key, missing)
        return self.datasets[id(source)]

    def summary(self, source: ArraySource) -> Summary:
        return self.data(source).summary

    def any_options(self) -> Options:
        if not self.options:
            raise next(iter(self.errors.values()))
        return next(iter(self.options.values()))

    def fit(self, source: ArraySource, keys: list[Key], changes: dict[str, Any]) -> dict[Key, FitResult]:
        varying = self.summary(source).varying
        problems = {}
        twins: dict[Key, Key] = {}
        firsts: dict[Any, Key] = {}
        for key in (key for key in keys if key in self.options):
            options = self.options[key]
            one_column = source.table.rows.shape[1] == 1 or (varying == 1 and options.floor is None)
            has_plain_update = options.trainer.accelerate and not options.trainer.regularised
            if one_column and has_plain_update and not options.given and options.rank == 0:
                # In one column only the volumes differ, so families share a fit. That is four times as fast.
                twins[key] = firsts.setdefault((family_named(options.covariance).volume, options.k), key)
                if twins[key] != key:
                    continue
            try:
                problems[key] = prepare(replace(options, **changes), self.data(source))
            except ValueError as error:
                self.errors[key] = error
        outcomes = fit_all(list(problems.values()), self.devices, self.progress, tolerant=True)
        fits = {key: fit for key, fit in zip(problems, outcomes, strict=True) if isinstance(fit, FitResult)}
        self.errors |= {key: error for key, error in zip(problems, outcomes, strict=True) if key not in fits}
        for key, first in twins.items():
            if first not in fits:
                self.errors[key] = self.errors[first]
            elif key != first:
                fits[key] = _as_family(fits[first], self.options[key].covariance)
        if not fits:
            raise next(self.errors[key] for key in keys if key in self.options)
        return {key: fits[key] for key in keys if key in fits}


def _as_family(fit: FitResult, covariance: str) -> FitResult:
    """For a fit of one column that varies."""
    model = to_host(fit.model)
    model = model.replace(variances=column_variances(model), axes=None)
    return replace(fit, model=to_device(in_family(model, covariance)))


def compare(
    search: Search, whole: ArraySource, keys: list[Key], criterion: str, roughly: bool, by_size: bool
) -> tuple[dict[Key, FitResult], dict[Key, float]]:
    """Each candidate's fit and score.

    If ``roughly``, those that are far behind stop early; but not the best of each size, if the scores are to
    be reported ``by_size``.
    """
    example, summary = search.any_options(), search.summary(whole)
    fitted, scored = _split(whole, example.key) if criterion == "held-out" else (whole, whole)
    # A trainer that searches, or follows a schedule, cannot be cut short.
    roughly &= example.tolerance is None and (example.trainer.accelerate or example.trainer.regularised)
    tolerance = SCREENING_TOLERANCE * max(1, summary.varying)
    fits = search.fit(fitted, keys, {"tolerance": tolerance, "is_screened": True} if roughly else {})
    scores = {key: _score(criterion, fit, scored) for key, fit in fits.items()}
    unfinished = set(fits) if roughly else set()
    reach = 2 * MORE_STEPS * tolerance * summary.rows
    best_of = max if criterion == "held-out" else min

    def is_contender(key: Key) -> bool:
        best_of_its_size = best_of(score for own, score in scores.items() if own.k == key.k)
        may_win = criterion != "held-out" and scores[key] <= min(scores.values()) + reach
        return may_win or (by_size and scores[key] == best_of_its_size)

    while contenders := [key for key in fits if key in unfinished and is_contender(key)]:
        finished = search.fit(fitted, contenders, {})
        fits |= finished
        scores |= {key: _score(criterion, fit, scored) for key, fit in finished.items()}
        unfinished -= set(contenders)
    return fits, _levelled(scores, fits)


def scaled_penalty(criterion: str, fit: FitResult) -> float:
    """The fit's penalty for degeneracy, on the criterion's scale."""
    return fit.penalty if criterion == "held-out" else 2 * fit.total_weight * fit.penalty


def _score(criterion: str, fit: FitResult, scored: ArraySource) -> float:
    model, likelihood, penalty = to_host(fit.model), fit.log_likelihood, scaled_penalty(criterion, fit)
    x, weights, missing = scored.table.rows, scored.weights, bool(scored.table.missing)
    if criterion == "held-out":
        return float(inference.evaluate_population(model, x, weights, missing=missing)) - penalty
    if criterion == "icl":  # the likelihood of the rows together with their likeliest labels
        joint = inference.component_log_probs(model, x, missing=missing).max(1)
        likelihood = np.average(np.asarray(joint, np.float64), weights=weights)
    return inference.penalised(criterion, model.num_parameters, likelihood, fit.total_weight) + penalty


def _levelled(scores: dict[Key, float], fits: dict[Key, FitResult]) -> dict[Key, float]:
    """With one component or one column, several families are one model. Each gets the first one's score."""
    firsts: dict[Any, float] = {}

    def level(key: Key, score: float) -> float:
        model = fits[key].model
        first = firsts.setdefault((key.k, int(model.num_parameters)), score)
        return first if abs(score - first) <= TIE * abs(first) else score

    return {key: level(key, score) for key, score in scores.items()}


def _split(source: ArraySource, key: np.ndarray) -> tuple[ArraySource, ArraySource]:
    source.check()  # before the rows are renumbered
    x, missing = source.table.rows, source.table.missing
    weights = np.ones(len(x)) if source.weights is None else source.weights
    order = host_generator(key).permutation(np.flatnonzero(weights))
    held = max(1, round(HELD_OUT_SHARE * len(order)))
    train, test = np.sort(order[held:]), np.sort(order[:held])
    return (
        ArraySource(
            Table(x[train], "x without its held-out rows", source.columns, None, missing), weights[train]
        ),
        ArraySource(Table(x[test], "the held-out rows", missing=missing), weights[test]),
    )
