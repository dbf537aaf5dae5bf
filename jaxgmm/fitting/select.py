"""Choosing the number of components, and the covariance family."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax

from jaxgmm import inference, registry
from jaxgmm.core.families import CODES, Family, family_named
from jaxgmm.core.families.low_rank import default_rank
from jaxgmm.core.floors import floored_directions
from jaxgmm.core.model import GMM
from jaxgmm.core.shrinkage import ROWS_PER_COLUMN
from jaxgmm.data.dataset import Dataset
from jaxgmm.data.samples import SAMPLE_ROWS
from jaxgmm.data.sources import ArraySource
from jaxgmm.data.summary import Summary
from jaxgmm.data.validation import as_count, as_flag, as_key_words, as_rank
from jaxgmm.fitting.candidates import Key, Search, compare, scaled_penalty
from jaxgmm.fitting.progress import Progress
from jaxgmm.fitting.results import FitResult
from jaxgmm.protocols import runs_eagerly
from jaxgmm.runtime.devices import Devices
from jaxgmm.runtime.dispatch import to_host
from jaxgmm.summary import Grid, counted

Pair = tuple[Any, int]  # a family and a number of components

CRITERIA = ("bic", "aic", "icl", "held-out")
# By default all fourteen families are tried up to this many columns, and this many rows x columns squared.
SMALL_COLUMNS, SMALL_WORK = 20, 2.5e6
MOST_TIED_COLUMNS = 1024
RUNNERS_UP = 3


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Selection(FitResult):
    """The winning fit, and how every candidate did.

    The mappings are keyed by the number of components, and hold the best family's fit of each size. If
    ``covariance`` listed families, they are keyed by ``(family, components)``.

    Attributes:
        components: the number chosen.
        covariance: the family chosen, as it was named.
        criterion: "bic", "aic" or "icl", where lower wins, or "held-out", a mean log-likelihood.
        scores: the criterion, with any penalty for degenerate components. NaN for a candidate that failed.
        candidates: the fit that each finite score came from. A low-rank one has the best of the ranks tried.
        rank_scores: every low-rank candidate's score, by ``(components, rank)``.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(200, 2)) + np.repeat([[0, 0], [8, 8]], 100, axis=0)
        >>> list(jaxgmm.select(x, [1, 2], covariance="diag").scores)
        [1, 2]
    """

    components: int = field(metadata={"static": True})
    criterion: str = field(metadata={"static": True})
    scores: dict[Any, float]
    candidates: dict[Any, FitResult]
    covariance: str = field(default="", kw_only=True, metadata={"static": True})
    rank_scores: dict[tuple[int, int], float] = field(default_factory=dict, kw_only=True)
    reasons: tuple[tuple[Any, str], ...] = field(default=(), kw_only=True, metadata={"static": True})

    @property
    def failures(self) -> dict[Any, str]:
        """Why each candidate that could not be fitted failed."""
        return dict(self.reasons)

    @property
    def penalties(self) -> dict[Any, float]:
        """How much worse each candidate's score is than its plain criterion. 0 unless it is degenerate."""
        return {key: scaled_penalty(self.criterion, fit) for key, fit in self.candidates.items()}

    def _further(self, brief: bool) -> list[str | Grid]:
        held_out, several = self.criterion == "held-out", self.components not in self.scores
        name = "held-out log-likelihood" if held_out else self.criterion.upper()
        lines = [
            f"Chosen by {name} ({'higher' if held_out else 'lower'} is better) among {len(self.scores)}."
        ]
        ranked = sorted(self.candidates, key=self.scores.__getitem__, reverse=held_out)[: 1 + RUNNERS_UP]
        grid, digits, penalties = (
            [["covariance", "components", name, "penalty"]],
            2 + 2 * held_out,
            self.penalties,
        )
        for key in ranked:
            family, k = key if several else (self.candidates[key].model.covariance, key)
            plain = self.scores[key] + (penalties[key] if held_out else -penalties[key])
            plain = self.candidates[key].bic if self.criterion == "bic" else plain
            rank = self.candidates[key].model.rank
            name = f"{family} {rank}" if rank else family
            grid.append([name, str(k), f"{plain:.{digits}f}", f"{penalties[key]:.{digits}f}"])
        if any(float(row[-1]) for row in grid[1:]):
            lines.append("The penalty is what components gain by being narrower than the data resolves.")
        else:
            grid = [row[:-1] for row in grid]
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
    rank: int | Iterable[int] | None = None,
    weights: Any = None,
    progress: Progress = False,
    mesh: Any = None,
    **options: Any,
) -> Selection:
    """Choose the number of components and the covariance family, by fitting each candidate.

    A candidate that cannot be fitted is listed in ``failures``, and the rest go on. Among several families,
    candidates that are far behind stop early.

    Args:
        x: (N, D) rows, as an array or a DataFrame.
        components: the numbers of components to try.
        criterion: "bic", "aic", "icl" or "held-out". ICL is BIC less twice the summed logs of each row's
            highest responsibility. The last scores on a random fifth of the rows, and fits the winner again
            on all.
        covariance: one family, a list of them, or "all" for the fourteen codes. By default it is those
            fourteen on a small table, and spherical, diagonal, tied and full on a larger one. Beyond 20
            columns, low-rank joins them.
        rank: the number of factors in a "low-rank" component, or a list to try. By default 2, 4, 8 and so on,
            up to the rank that ``fit`` would take.
        weights: (N,) how many rows each counts as.
        progress: True for a bar, or a function that receives each candidate's result.
        mesh: devices to share the candidates among.
        **options: the other options of ``fit``.

    Returns:
        A ``Selection``: the winner's ``FitResult``, with every candidate's score.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(200, 2)) + np.repeat([[0, 0], [8, 8]], 100, axis=0)
        >>> jaxgmm.select(x, range(1, 4), covariance=["diag", "full"]).components
        2

    References:
        Celeux and Govaert, "Gaussian parsimonious clustering models", 1995.
        Biernacki, Celeux and Govaert, "Assessing a mixture model for clustering with the integrated completed
        likelihood", 2000.
    """
    if criterion not in CRITERIA:
        raise ValueError(f"criterion must be one of {', '.join(CRITERIA)}; got {criterion!r}")
    listed = components if isinstance(components, Iterable) else ()
    if not (sizes := sorted({as_count(k, "each number of components") for k in listed})):
        raise ValueError(f"components must list the numbers to try, such as range(1, 13); got {components!r}")
    lists_families = covariance == "all" if isinstance(covariance, str) else isinstance(covariance, Iterable)
    whole = ArraySource.of(x, weights, missing=as_flag(options.get("missing", False), "missing"))
    search = Search(Devices.of(mesh), progress, as_key_words(options.get("key", 0)))
    summary = search.summary(whole)
    if criterion != "held-out" and summary.counted > 1:
        inference.check_counts_rows(criterion, summary.weight)
    if covariance is None:
        pairs = _default_candidates(summary, sizes, options, wants_ranks=rank is not None)
    else:
        pairs = [
            (family, k)
            for family in (_families(covariance) if lists_families else [covariance])
            for k in sizes
        ]
    keys = _with_ranks(pairs, rank, search.data(whole), isinstance(options.get("start"), GMM))
    for key in keys:
        learnt = key.family is not None and family_named(key.family).learnt_axes
        search.offer(key, ({"trainer": key.family} if learnt else {}) | options)

    roughly = lists_families or len(keys) > len(sizes)
    fits, scores = compare(search, whole, keys, criterion, roughly, by_size=not lists_families)
    best_of: Any = partial(max if criterion == "held-out" else min, key=scores.__getitem__)
    best = best_of(scores)
    winner = fits[best]
    if criterion == "held-out":
        winner = search.fit(whole, [best], {})[best]
        # A fifth of the rows cannot tell a real point mass from chance, but BIC can. On iris's columns, a
        # quarter of the held-out choices have one.
        if _has_point_mass(winner):
            best = min(fits, key=lambda key: fits[key].bic + scaled_penalty("bic", fits[key]))
            winner = search.fit(whole, [best], {})[best]

    def label(key: Key) -> Any:
        return (key.family, key.k) if lists_families else key.k

    # Each label is represented by its best family and rank.
    rivals = [[key for key in keys if label(key) == own] for own in dict.fromkeys(map(label, keys))]
    shown = [best_of(done) if (done := [key for key in own if key in fits]) else own[0] for own in rivals]
    shown = shown if lists_families else sorted(shown, key=label)

    def keyed(values: dict[Key, Any]) -> dict[Any, Any]:
        return {label(key): values[key] for key in shown if key in values}

    return Selection(
        **vars(winner),
        components=best.k,
        rank_scores={(key.k, key.rank): score for key, score in scores.items() if key.rank},
        covariance=best.family if lists_families else winner.model.covariance,
        criterion=criterion,
        scores=keyed(dict.fromkeys(keys, math.nan) | scores),
        candidates=keyed(fits),
        reasons=tuple(keyed({key: str(e) for key, e in search.errors.items() if key not in fits}).items()),
    )


def _default_candidates(
    summary: Summary, sizes: list[int], options: dict[str, Any], wants_ranks: bool
) -> list[Pair]:
    """The families that the trainer can fit and that are worth their time, in each size."""
    trainer, rows, dims = registry.trainer(options.get("trainer", "auto")), summary.counted, summary.varying
    start = options.get("start")
    if isinstance(start, GMM) or hasattr(start, "model"):  # it has a family of its own
        return [(None, k) for k in sizes]
    # A trainer that is compiled would be so for every candidate.
    small = dims <= SMALL_COLUMNS and rows * dims**2 <= SMALL_WORK and runs_eagerly(trainer)

    def is_worth_trying(family: Family, k: int) -> bool:
        if family.has_loadings:
            return wants_ranks or dims > SMALL_COLUMNS
        if family.name == "tied":  # with far more columns than rows, BIC could never repay its matrix
            return small or dims <= min(2 * rows, MOST_TIED_COLUMNS)
        if family.name == "full":
            return small or rows >= ROWS_PER_COLUMN * dims * k
        return small or family.name in ("spherical", "diag")

    families = [
        family for family in (*CODES.values(), family_named("low-rank")) if family.name in trainer.families
    ]
    keys = [(family.name, k) for family in families for k in sizes if is_worth_trying(family, k)]
    return keys if {k for _, k in keys} == set(sizes) else [(None, k) for k in sizes]


def _with_ranks(pairs: list[Pair], rank: Any, data: Dataset, has_model: bool) -> list[Key]:
    """The candidates: a low-rank one for each rank that is to be tried. A given model has its own."""
    given = [] if rank is None else list(rank) if isinstance(rank, Iterable) else [rank]
    ranks = sorted({as_rank(as_count(own, "each rank"), data.dims) or 0 for own in given})
    if rank is not None and not ranks:
        raise ValueError("rank must list at least one number")
    if ranks and not has_model and all(family != "low-rank" for family, _ in pairs):
        raise ValueError('rank goes with covariance="low-rank", which is not among the families')

    def ranks_of(family: Any, k: int) -> list[Any]:
        if has_model or family != "low-rank":
            return (ranks if has_model else []) or [None]
        most = default_rank(data.independent_rows(SAMPLE_ROWS), k, data.summary.varying)
        return ranks or [2**power for power in range(1, most.bit_length())] or [most]

    return [Key(family, k, own) for family, k in pairs for own in ranks_of(family, k)]


def _has_point_mass(fit: FitResult) -> bool:
    """Whether some component lies at the floor in every direction."""
    return bool((floored_directions(to_host(fit.model), fit.floors) == fit.model.num_dimensions).any())


def _families(covariance: Any) -> list[Any]:
    families = list(CODES) if isinstance(covariance, str) else list(covariance)
    if len({family_named(family).name for family in families}) != len(families) or not families:
        raise ValueError(f"covariance must list at least one family, and none twice; got {covariance!r}")
    return families
