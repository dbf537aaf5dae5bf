"""From a caller's rows and options to the problem that the loop solves: the informative columns' alone."""

from dataclasses import replace

from jaxgmm.core.families import FAMILIES
from jaxgmm.core.families.base import redundant_axes
from jaxgmm.core.floors import negligible_variances
from jaxgmm.core.shrinkage import ROWS_PER_COLUMN
from jaxgmm.data.redundancy import Redundancy, linear_relations
from jaxgmm.data.sources import ColumnSubset, Source, pieces
from jaxgmm.fitting.options import Options
from jaxgmm.fitting.problem import Memo, Problem, remembered
from jaxgmm.protocols import promises
from jaxgmm.runtime.devices import Devices


def prepare(options: Options, source: Source, devices: Devices, memo: Memo = None) -> Problem:
    """A caller who sets the floor gets the plain estimate, of all the columns."""
    problem = Problem.of(options, source, devices, memo)
    return problem if options.floor is not None else _without_relations(_without_constants(problem))


def _without_constants(problem: Problem) -> Problem:
    options, constant = problem.options, problem.summary.constant
    # A spherical fit stays spherical in all its columns, unless it is `select`'s or goes on from one.
    set_aside = options.compared or any(redundant_axes(model).any() for model in options.given)
    spherical = FAMILIES[options.covariance].shape == "I" and not set_aside
    if spherical or constant.all() or not constant.any():
        return problem
    return _without(problem, Redundancy.of_constants(problem.summary)) or problem


def _without_relations(problem: Problem) -> Problem:
    """Where cells are missing a total is not redundant, and among few rows a relation may be chance."""
    family, summary = FAMILIES[problem.options.covariance], problem.summary
    if not family.fits_axes or problem.options.missing or summary.counted < ROWS_PER_COLUMN * problem.dims:
        return problem
    if not problem.is_small:  # drawing the sample took a pass, so it is kept
        problem = replace(problem, drawn=problem.observed_sample)

    def find() -> Redundancy | None:
        return linear_relations(
            summary,
            problem.plain_sample,
            lambda: pieces(problem.source.parts()),
            lambda: negligible_variances(summary.variances, problem.spacing),
            problem.devices,
        )

    relations = remembered(problem.memo, "relations", find)
    if relations is None or problem.independent_rows() < ROWS_PER_COLUMN * problem.dims:
        return problem
    # Orthogonal axes cannot follow a relation without turning the others.
    reduced = None if family.orthogonal else _without(problem, relations)
    return reduced or replace(problem, relations=relations)


def _without(problem: Problem, redundancy: Redundancy) -> Problem | None:
    """The problem of the other columns; None if the trainer or the start needs them all."""
    options, source, kept = problem.options, problem.source, redundancy.kept
    if not promises(options.trainer, "any_columns") or not all(map(redundancy.separates, options.given)):
        return None
    memo = None if problem.memo is None else problem.memo.setdefault(kept.tobytes(), {})
    return replace(
        problem,
        options=replace(options, given=tuple(map(redundancy.removed, options.given))),
        source=remembered(memo, "source", lambda: ColumnSubset(source, kept, source.streamed)),
        summary=problem.summary.of_columns(kept),
        drawn=problem.drawn and (problem.drawn[0][:, kept], problem.drawn[1]),
        memo=memo,
        left_out=(*problem.left_out, redundancy),
    )
