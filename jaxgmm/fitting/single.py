"""Fitting one mixture, to an array or to a stream."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxgmm.core.model import GMM
from jaxgmm.fitting.driver import Feed, drive
from jaxgmm.fitting.feeds import Resident, Streamed
from jaxgmm.fitting.hosts import Cluster
from jaxgmm.fitting.jobs import Job
from jaxgmm.fitting.plans import Plan, make_plan
from jaxgmm.fitting.reporting import Progress, reporter
from jaxgmm.fitting.results import FitResult
from jaxgmm.fitting.sources import ArraySource, ChunkSource, MappedSource, Source
from jaxgmm.protocols import Trainer

# A memory-mapped array beyond this size is streamed; a smaller one is simply read.
LARGEST_LOADED_MAP = 2**27


def fit(
    x: Any,
    k: int,
    trainer: str | Trainer = "em",
    covariance: str | None = None,
    weights: Any = None,
    start: str | GMM = "k-means++",
    restarts: int = 1,
    max_steps: int | None = None,
    tolerance: float | None = None,
    floor: Any = None,
    key: Any = 0,
    progress: Progress = False,
    mesh: Mesh | None = None,
) -> FitResult:
    """Fit a mixture of ``k`` Gaussians to the rows of ``x``.

    Args:
        x: (N, D) as an array, a DataFrame, nested lists or a memory map. A 1-D array is one column.
            The model remembers a DataFrame's column names.
        k: the number of components.
        trainer: a name, or an instance from ``jaxgmm.trainer(name, **options)``.
        covariance: "diag", "spherical", "tied" or "full". By default "diag", or a given start's family.
        weights: (N,) how much each row counts. Whole numbers act as repeats.
        start: "k-means++", "lbg", a model, or a stack of models to use first.
        restarts: the number of fits from different starts, run as one batch; the best wins.
        max_steps: the most updates, each with one pass over the data. By default the trainer's.
        tolerance: stop once the trainer's objective gains less than this a step, averaged over its
            patience. 0 runs exactly ``max_steps`` plain steps.
        floor: the least variance, as a number or one for each column. By default that of the column's
            rounding, and at least a millionth of the start's pooled variance.
        key: an integer or a JAX key. The same key gives the same result.
        progress: True for a bar, or a function that receives the best result so far every so often.
        mesh: devices to share the rows among. With several processes, each passes only its own rows.

    Raises:
        ValueError: for bad input, naming the argument or the row.
        FitInterrupted: on Ctrl-C, with the best result so far.
    """
    plan = make_plan(
        k,
        trainer=trainer,
        covariance=covariance,
        start=start,
        restarts=restarts,
        max_steps=max_steps,
        tolerance=tolerance,
        floor=floor,
        key=key,
    )
    cluster = Cluster.of(mesh)
    streamed = cluster.gather(np.array([isinstance(x, np.memmap) and x.nbytes > LARGEST_LOADED_MAP])).any()
    with cluster.failing_together():
        mapped = streamed and isinstance(x, np.memmap)
        source = MappedSource.of(x, weights) if mapped else ArraySource.of(x, weights)
    return _fit(plan, source, Streamed if streamed else Resident, cluster, progress)


def fit_stream(
    chunks: Callable[[], Iterable[Any]],
    k: int,
    *,
    weighted: bool = False,
    progress: Progress = False,
    mesh: Mesh | None = None,
    **options: Any,
) -> FitResult:
    """Fit data that is too large for memory. The options are those of ``fit``.

    ``chunks()`` is called for every pass, and must return a fresh iterable of the same chunks. A chunk is a
    table of (rows, columns); with ``weighted``, a pair of such a table and its rows' weights.
    """
    if not callable(chunks):
        raise ValueError(
            "fit_stream takes a function that returns the chunks afresh, such as `lambda: chunks`"
        )
    if options.pop("weights", None) is not None:
        raise ValueError(
            "a stream's weights come with its chunks: yield (rows, weights), and pass weighted=True"
        )
    return _fit(make_plan(k, **options), ChunkSource(chunks, weighted), Streamed, Cluster.of(mesh), progress)


def _fit(plan: Plan, source: Source, feed: Feed, cluster: Cluster, progress: Progress) -> FitResult:
    with reporter(progress) as report:
        return drive([Job.of(plan, source, cluster)], feed, report)[0]
