"""A fit's options, checked once."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxgmm import registry
from jaxgmm.core.columns import Names, positions
from jaxgmm.core.families import FAMILIES, family_named
from jaxgmm.core.init import check_method
from jaxgmm.core.model import GMM, assemble
from jaxgmm.data.padding import padded_length
from jaxgmm.data.samples import SAMPLE_ROWS, fewest_sample_rows
from jaxgmm.data.validation import (
    as_count,
    as_flag,
    as_key_words,
    as_labels,
    as_numbers,
    as_rank,
    check_model,
)
from jaxgmm.protocols import Trainer, name_of, runs_eagerly
from jaxgmm.runtime.dispatch import to_host
from jaxgmm.runtime.random import as_key

SAMPLE_ROWS_PER_COMPONENT = 16


@dataclass(frozen=True)
class Options:
    k: int
    trainer: Trainer
    covariance: str  # of the starts
    method: str
    given: tuple[GMM, ...]  # starts from the caller, on the host; `method` makes any more that are needed
    restarts: int
    max_steps: int
    tolerance: float | None
    floor: np.ndarray | None
    key: np.ndarray
    compiled: bool | None
    missing: bool = False
    labels: np.ndarray | None = None  # each row's component in the first start
    rank: int | None = 0  # 0 without loadings; None until `prepare` has set the default
    is_candidate: bool = False  # whether it is one of `select`'s candidates
    is_screened: bool = False  # whether it is to stop early, as a first look at a candidate

    @property
    def num_starts(self) -> int:
        return self.restarts * self.trainer.num_starts

    def sample_rows(self, columns: int, rows: int | None = None) -> int:
        """For the initialisation. Given the table's ``rows``, a sample of wide ones is thinned."""
        family, usual = FAMILIES[self.covariance], SAMPLE_ROWS
        if rows is not None:  # longer tables, and low-rank steps, can afford more
            thinned = fewest_sample_rows(columns)
            usual = min(
                SAMPLE_ROWS,
                max(padded_length(rows // 32, 2), 4 * thinned if family.has_loadings else thinned),
            )
        for_matrices = 3 * columns * self.k if family.own_axes else min(3 * columns, SAMPLE_ROWS)
        least = max(SAMPLE_ROWS_PER_COMPONENT * self.k, for_matrices if family.fits_axes else 0)
        return max(usual, padded_length(least, 2))

    def check_data(self, name: str, rows: int, columns: int, names: Names) -> None:
        if rows < self.k:
            raise ValueError(
                f"{name} has {rows} rows with weight, too few for {self.k} components; "
                "bring more rows or ask for fewer components"
            )
        as_rank(self.rank or None, math.inf if self.given else columns)
        if self.given and self.given[0].columns and names:
            positions(names, self.given[0].columns, name)
        if self.given and self.given[0].num_dimensions != columns:
            raise ValueError(f"{name} has {columns} columns, but start has {self.given[0].num_dimensions}")
        if self.floor is not None and self.floor.shape not in ((), (columns,)):
            raise ValueError(
                f"floor must be a number or have one entry for each of {name}'s {columns} columns"
            )


def checked_options(
    k: int,
    *,
    trainer: str | Trainer = "auto",
    covariance: str | None = None,
    start: Any = "k-means++",
    restarts: int = 1,
    max_steps: int | None = None,
    tolerance: float | None = None,
    floor: Any = None,
    key: Any = 0,
    compiled: bool | None = None,
    missing: bool = False,
    rank: int | None = None,
    **unknown: Any,
) -> Options:
    if unknown:
        raise TypeError(f"a fit has no option {min(unknown)!r}; see help(jaxgmm.fit)")
    k, restarts = as_count(k, "the number of components"), as_count(restarts, "restarts")
    trainer = resolved_trainer(trainer, floor)
    is_model = isinstance(start, GMM) or hasattr(start, "model")
    given = _given_starts(start, k, restarts * trainer.num_starts) if is_model else ()
    labels = None if is_model or isinstance(start, str) else _given_labels(start, k)
    missing = checked_missing(missing, trainer)
    method = start if isinstance(start, str) else "k-means++"
    check_method(method)
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and tolerance >= 0):
        raise ValueError(f"tolerance must be a number, zero or more; got {tolerance!r}")
    if floor is not None:
        floor = as_numbers(floor, "floor").astype(np.float64)
        if not np.all(np.isfinite(floor) & (floor >= 0)):
            raise ValueError(f"floor must be finite and not negative; got {floor}")
    if compiled not in (None, True, False):
        raise ValueError(f"compiled must be True, False or None; got {compiled!r}")
    max_steps = min(
        as_count(trainer.max_steps if max_steps is None else max_steps, "max_steps", 0), 2**31 - 2
    )
    family = _start_family(trainer, covariance, given)
    if given and rank not in (None, given[0].rank):
        raise ValueError(f"start has rank {given[0].rank}, but rank is {rank!r}; leave rank out")
    return Options(
        k,
        trainer,
        family,
        method,
        given,
        restarts,
        max_steps,
        tolerance,
        floor,
        as_key_words(key),
        None if compiled is None else bool(compiled),
        missing,
        labels,
        rank=given[0].rank if given else checked_rank(rank, family),
    )


def checked_rank(rank: Any, covariance: str, columns: float = math.inf) -> int | None:
    """0 for a family that has no loadings."""
    if family_named(covariance).has_loadings:
        return as_rank(rank, columns)
    if rank is not None:
        raise ValueError(f'rank goes with covariance="low-rank", not {covariance!r}')
    return 0


def resolved_trainer(trainer: str | Trainer, floor: Any) -> Trainer:
    """A caller who sets the floor has chosen how to regularise, so "auto" then adds nothing."""
    return registry.trainer("em" if trainer == "auto" and floor is not None else trainer)


def _given_labels(start: Any, k: int) -> np.ndarray:
    labels, count = as_labels(start, "start")
    if count != k:
        raise ValueError(f"start has {count} different labels, but {k} components were asked for")
    return labels


def _given_starts(start: GMM, k: int, most: int) -> tuple[GMM, ...]:
    check_model(start, "start")
    if start.num_components != k:
        raise ValueError(f"start has {start.num_components} components, but {k} were asked for")
    start = to_host(start.replace(weights=start.weights))  # the loop carries weights, not log-weights
    if start.is_stack and len(start.weights) > most:
        raise ValueError(f"start holds {len(start.weights)} models, but the fit uses {most}; raise restarts")
    return tuple(start[i] for i in range(len(start.weights))) if start.is_stack else (start,)


def _start_family(trainer: Trainer, covariance: str | None, given: tuple[GMM, ...]) -> str:
    covariance = None if covariance is None else family_named(covariance).name
    learnt = covariance is not None and family_named(covariance).learnt_axes
    if given:
        family = given[0].covariance
    elif covariance is None or learnt:
        family = "diag"
    else:
        family = covariance
    check_serves(trainer, family)
    if covariance in (None, family):
        return family
    if not learnt:
        raise ValueError(
            f"start is a {family!r} model, but covariance is {covariance!r}; "
            "leave covariance out, or convert the start with jaxgmm.project"
        )
    if _family_learnt(trainer) != covariance:
        raise ValueError(f"{name_of(trainer)} does not learn {covariance!r} axes; use trainer={covariance!r}")
    return family


def _family_learnt(trainer: Trainer) -> str:
    """What the trainer makes of diagonal starts."""
    ones = np.ones((trainer.num_starts, 2, 2), np.float32)
    arguments = np.zeros(2, np.uint32), assemble(ones[..., 0] / 2, ones, ones)

    def first_models(key: Any, starts: GMM) -> GMM:
        return trainer.models(trainer.init(as_key(key), starts))

    return (
        first_models(*arguments) if runs_eagerly(trainer) else jax.eval_shape(first_models, *arguments)
    ).covariance


def checked_missing(missing: Any, trainer: Trainer) -> bool:
    if as_flag(missing, "missing") and trainer.has_measure:
        raise ValueError(f"{name_of(trainer)} measures the rows itself, so it cannot take missing=True")
    return bool(missing)


def check_serves(trainer: Trainer, covariance: str) -> None:
    if covariance not in trainer.families:
        raise ValueError(
            f"the trainer {name_of(trainer)} cannot fit {covariance!r} covariances; "
            f"it takes {', '.join(trainer.families)}"
        )
