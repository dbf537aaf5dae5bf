"""From a caller's data and options to the problem that the loop solves: that of the informative columns."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxgmm.core.columns import first_names, in_order, unnamed
from jaxgmm.core.families import FAMILIES
from jaxgmm.core.families.base import redundant_axes
from jaxgmm.core.families.low_rank import default_rank
from jaxgmm.core.floors import negligible_variances
from jaxgmm.core.shrinkage import ROWS_PER_COLUMN
from jaxgmm.data.dataset import Dataset
from jaxgmm.data.padding import padded_length
from jaxgmm.data.redundancy import Redundancy, linear_relations
from jaxgmm.data.sources import Source, pieces
from jaxgmm.fitting.options import Options
from jaxgmm.fitting.precision import dtype_for
from jaxgmm.fitting.problem import Problem
from jaxgmm.protocols import name_of, promises, runs_eagerly
from jaxgmm.runtime.devices import Devices
from jaxgmm.runtime.routes import routes_of_fits


def read(options: Options, source: Source, devices: Devices) -> Dataset:
    """Check and summarise the rows, in one pass."""
    return Dataset.read(source, devices, options.key, options.missing, options.sample_rows)


def prepare(options: Options, data: Dataset) -> Problem:
    """Check the options against the data, pick the dtype, and leave out redundant columns."""
    source, summary = data.source, data.summary
    options.check_data(source.name, summary.counted, data.dims, source.columns)
    if options.labels is not None:
        _check_labels(options.labels, source, data.devices)
    columns = source.columns or first_names(options.given)
    given = tuple(unnamed(in_order(model, columns, "start")) for model in options.given)
    dtype = dtype_for(summary, options, data.devices)
    problem = Problem(replace(options, given=given), data, dtype, padded_length(summary.length), columns)
    if options.floor is None:  # a caller who sets the floor gets the plain estimate, of all the columns
        problem = _without_relations(_without_constants(problem))
    if options.rank is None:
        rank = default_rank(data.independent_rows(problem.sample_size), options.k, summary.varying)
        problem = replace(problem, options=replace(problem.options, rank=rank))
    return problem


def routed(problems: Sequence[Problem], has_mesh: bool = False) -> list[Problem]:
    """Problems that would share their programs, each with its route."""
    options, data = problems[0].options, problems[0].data
    needs_devices = has_mesh or data.devices.mesh is not None or data.source.on_device
    must_compile = needs_devices or not runs_eagerly(options.trainer)
    if must_compile and options.compiled is False:
        cause = (
            "a mesh is given" if needs_devices else f"{name_of(options.trainer)} does not set eager = True"
        )
        raise ValueError(f"compiled=False is not possible here: {cause}")
    workloads = [problem.workload for problem in problems]
    routes = routes_of_fits(workloads, data.devices, options.compiled, must_compile)
    return [replace(problem, route=route) for problem, route in zip(problems, routes, strict=True)]


def _check_labels(labels: np.ndarray, source: Source, devices: Devices) -> None:
    if source.streamed or devices.is_shared:
        raise ValueError(
            "a start from labels needs all rows in memory; fit some of them, and start from that model"
        )
    x, weights = source.whole()
    if len(labels) != len(x):
        raise ValueError(
            f"start must have a label for each of the {len(x)} rows of {source.name}; got {len(labels)}"
        )
    if not (held := np.bincount(labels, weights)).all():
        raise ValueError(
            f"the label in start's row {np.argmax(labels == held.argmin())} has no rows with weight"
        )


def _without_constants(problem: Problem) -> Problem:
    options, summary = problem.options, problem.data.summary
    if summary.constant.all() or not summary.constant.any():
        return problem
    # A spherical fit stays spherical in all its columns, unless it is `select`'s or goes on from one.
    set_aside = options.is_candidate or any(redundant_axes(model).any() for model in options.given)
    if FAMILIES[options.covariance].shape == "I" and not set_aside:
        return problem
    return _without(problem, Redundancy.of_constants(summary)) or problem


def _without_relations(problem: Problem) -> Problem:
    """Where values are missing a total is not redundant, and among few rows a relation may be chance."""
    family, data = FAMILIES[problem.options.covariance], problem.data
    rows_needed = ROWS_PER_COLUMN * data.dims
    if not family.fits_axes or data.missing or data.summary.counted < rows_needed:
        return problem

    def find() -> Redundancy | None:
        return linear_relations(
            data.summary,
            problem.subsample.complete,
            lambda: pieces(data.source.parts()),
            lambda: negligible_variances(data.summary.variances, problem.subsample.spacing),
            data.devices,
        )

    relations = data.cached("relations", find)
    if relations is None or data.independent_rows(problem.sample_size) < rows_needed:
        return problem
    # Orthogonal axes cannot follow a relation without rotating the others.
    reduced = None if family.orthogonal else _without(problem, relations)
    return reduced or replace(problem, relations=relations)


def _without(problem: Problem, redundancy: Redundancy) -> Problem | None:
    """The problem of the other columns; None if the trainer or a given model needs them all."""
    options = problem.options
    if not promises(options.trainer, "any_columns") or not all(map(redundancy.separates, options.given)):
        return None
    return replace(
        problem,
        options=replace(options, given=tuple(map(redundancy.removed, options.given))),
        data=problem.data.of_columns(redundancy.kept),
        left_out=(*problem.left_out, redundancy),
    )
