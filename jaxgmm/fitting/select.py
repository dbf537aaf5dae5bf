"""Choosing the number of components, and the covariance family."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxgmm.core.compilation import to_device, to_host
from jaxgmm.core.description import Grid, counted
from jaxgmm.core.families import CODES, family_named
from jaxgmm.core.geometry import column_variances
from jaxgmm.core.model import in_family
from jaxgmm.fitting.criteria import CRITERIA, Judge
from jaxgmm.fitting.data.sources import ArraySource
from jaxgmm.fitting.data.tables import Table
from jaxgmm.fitting.execution.devices import Devices
from jaxgmm.fitting.many import fit_all
from jaxgmm.fitting.options import Options, checked_options
from jaxgmm.fitting.problem import Problem
from jaxgmm.fitting.progress import Progress
from jaxgmm.fitting.results import FitResult
from jaxgmm.fitting.validation import as_count
from jaxgmm.protocols import name_of

Key = tuple[Any, int]  # the family as the caller named it, and the number of components

HELD_OUT_SHARE = 0.2
# Among several families, most candidates are far behind. So all stop early: at this gain a step for each row
# and column. Those that some more such steps would bring near the lead are fitted again in full.
ROUGH_TOLERANCE, ROUGH_PATIENCE = 2e-5, 3
MORE_STEPS, NEAR = 50, 10
TIE = 1e-6  # of a score: rounding must not choose among candidates that are one model
RUNNERS_UP = 3


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Selection(FitResult):
    """The winning fit, and how every candidate did.

    The mappings are keyed by the number of components; with several families, by ``(family, components)``.

    Attributes:
        components: the number chosen.
        covariance: the family chosen, as it was named.
        criterion: "bic", "aic" or "icl", where lower wins, or "held-out", a mean log-likelihood.
        scores: the criterion, without what a collapsed component gained. NaN for a candidate that failed.
        candidates: the fit that each finite score came from.
    """

    components: int = field(metadata={"static": True})
    criterion: str = field(metadata={"static": True})
    scores: dict[Any, float]
    candidates: dict[Any, FitResult]
    covariance: str = field(default="", kw_only=True, metadata={"static": True})
    reasons: tuple[tuple[Any, str], ...] = field(default=(), kw_only=True, metadata={"static": True})

    @property
    def failures(self) -> dict[Any, str]:
        """Why each candidate that could not be fitted failed."""
        return dict(self.reasons)

    def _further(self, brief: bool) -> list[str | Grid]:
        held_out, several = self.criterion == "held-out", self.components not in self.scores
        name = "held-out log-likelihood" if held_out else self.criterion.upper()
        lines = [
            f"Chosen by {name} ({'higher' if held_out else 'lower'} is better) among {len(self.scores)}."
        ]
        ranked = sorted(self.candidates, key=self.scores.__getitem__, reverse=held_out)[: 1 + RUNNERS_UP]
        grid = [["covariance", "components", name]]
        for key in ranked:
            family, k = key if several else (self.covariance, key)
            grid.append([family, str(k), f"{self.scores[key]:.{4 if held_out else 2}f}"])
        if self.reasons:
            lines.append(f"{counted(len(self.reasons), 'candidate')} could not be fitted; see .failures.")
        failed = [f"{key}: {reason}" for key, reason in self.reasons]
        return ["\n".join(lines), grid, *(["\n".join(failed)] if failed and not brief else [])]


def select(
    x: Any,
    components: Iterable[int] = range(1, 10),
    criterion: str = "bic",
    *,
    covariance: str | Iterable[str] | None = None,
    weights: Any = None,
    progress: Progress = False,
    mesh: Any = None,
    **options: Any,
) -> Selection:
    """Fit each number of components in each family, and return the best. The options are those of ``fit``.

    ``covariance`` is one family, a list of them, or "all" for the fourteen of Celeux and Govaert.
    ``criterion`` is "bic", "aic", "icl" (BIC plus a charge for overlap) or "held-out", which scores each
    candidate on a random fifth of the rows, and then fits the winner again on all.
    A candidate that cannot be fitted is listed in ``failures``, and the rest go on.
    """
    if criterion not in CRITERIA:
        raise ValueError(f"criterion must be one of {', '.join(CRITERIA)}; got {criterion!r}")
    listed = components if isinstance(components, Iterable) else ()
    if not (sizes := sorted({as_count(k, "each number of components") for k in listed})):
        raise ValueError(f"components must list the numbers to try, such as range(1, 13); got {components!r}")
    several = isinstance(covariance, Iterable) and (not isinstance(covariance, str) or covariance == "all")
    families: list[Any] = _families(covariance) if several else [covariance]
    keys = [(family, k) for family in families for k in sizes]
    search = Search(Devices.of(mesh), progress)
    for family, k in keys:
        own: dict[str, Any] = {"trainer": family} if several and family_named(family).learnt_axes else {}
        search.offer((family, k), own | options)
    example = search.any_options()
    whole = ArraySource.of(x, weights, missing=example.missing)
    judge = Judge(criterion, *(_split(whole, example.key) if criterion == "held-out" else (whole, whole)))

    trainer = example.trainer  # one that searches, or follows a schedule, cannot be cut short
    rough = several and example.tolerance is None and (trainer.accelerate or trainer.regularised)
    tolerance = ROUGH_TOLERANCE * whole.table.rows.shape[1]
    fits = search.fit(
        judge.fitted, keys, {"tolerance": tolerance, "patience": ROUGH_PATIENCE} if rough else {}
    )
    unfinished = set(fits) if rough and criterion != "held-out" else set()
    while True:
        scores = judge.scores(fits, trainer.regularised)
        reach = min(scores.values()) + NEAR + 2 * MORE_STEPS * tolerance * judge.scored_rows
        if not (near := [key for key in fits if key in unfinished and scores[key] <= reach]):
            break
        fits |= search.fit(whole, near, {})
        unfinished -= set(near)
    scores = _levelled(scores, fits)
    best = (max if criterion == "held-out" else min)(scores, key=scores.__getitem__)
    winner = search.fit(whole, [best], {})[best] if criterion == "held-out" else fits[best]

    def keyed(values: dict[Key, Any]) -> dict[Any, Any]:
        return {key if several else key[1]: values[key] for key in keys if key in values}

    return Selection(
        **vars(winner),
        components=best[1],
        covariance=best[0] if several else winner.model.covariance,
        criterion=criterion,
        scores=keyed(dict.fromkeys(keys, math.nan) | scores),
        candidates=keyed(fits),
        reasons=tuple(keyed({key: str(e) for key, e in search.errors.items() if key not in fits}).items()),
    )


@dataclass
class Search:
    """The candidates' options, and the errors of those that have failed. Only if all fail is one raised."""

    devices: Devices
    progress: Progress
    options: dict[Key, Options] = field(default_factory=dict)
    errors: dict[Key, ValueError] = field(default_factory=dict)
    memos: dict[int, dict[Any, Any]] = field(default_factory=dict)  # by source

    def offer(self, key: Key, options: dict[str, Any]) -> None:
        try:
            self.options[key] = checked_options(key[1], covariance=key[0], **options)
        except ValueError as error:
            self.errors[key] = error

    def any_options(self) -> Options:
        if not self.options:
            raise next(iter(self.errors.values()))
        return next(iter(self.options.values()))

    def fit(self, source: ArraySource, keys: list[Key], changes: dict[str, Any]) -> dict[Key, FitResult]:
        problems, memo = {}, self.memos.setdefault(id(source), {})
        twins: dict[Key, Key] = {}
        firsts: dict[Any, Key] = {}
        source.check()  # a bad cell is no fault of a candidate's
        for key in (key for key in keys if key in self.options):
            options = self.options[key]
            if source.table.rows.shape[1] == 1 and name_of(options.trainer) == "EM" and not options.given:
                # In one column only the volumes differ, so one fit serves several families.
                twins[key] = firsts.setdefault((family_named(options.covariance).volume, options.k), key)
                if twins[key] != key:
                    continue
            try:
                problems[key] = Problem.of(replace(options, **changes), source, Devices(), memo)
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
    """For a fit of one column."""
    model = to_host(fit.model)
    model = model.replace(variances=column_variances(model), axes=None)
    return replace(fit, model=to_device(in_family(model, covariance)))


def _families(covariance: Any) -> list[Any]:
    families = list(CODES) if isinstance(covariance, str) else list(covariance)
    if len({family_named(family).name for family in families}) != len(families) or not families:
        raise ValueError(f"covariance must list at least one family, and none twice; got {covariance!r}")
    return families


def _levelled(scores: dict[Key, float], fits: dict[Key, FitResult]) -> dict[Key, float]:
    """With one component or one column, several families are one model. Each gets the first one's score."""
    firsts: dict[Any, float] = {}

    def level(key: Key, score: float) -> float:
        model = fits[key].model
        first = firsts.setdefault((key[1], model.family.free_parameters(*model.means.shape)), score)
        return first if abs(score - first) <= TIE * abs(first) else score

    return {key: level(key, score) for key, score in scores.items()}


def _split(source: ArraySource, key: np.ndarray) -> tuple[ArraySource, ArraySource]:
    source.check()  # before the rows are renumbered
    x, missing = source.table.rows, source.table.missing
    weights = np.ones(len(x)) if source.weights is None else source.weights
    order = np.random.default_rng(key).permutation(np.flatnonzero(weights))
    held = max(1, round(HELD_OUT_SHARE * len(order)))
    train, test = np.sort(order[held:]), np.sort(order[:held])
    return (
        ArraySource(
            Table(x[train], "x, less its held-out rows,", source.columns, None, missing), weights[train]
        ),
        ArraySource(Table(x[test], "the held-out rows", missing=missing), weights[test]),
    )
