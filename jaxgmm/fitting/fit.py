"""Fitting one mixture, to an array or to a stream."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxgmm.core import init
from jaxgmm.core.model import GMM
from jaxgmm.data.sources import ArraySource, ChunkSource, MappedSource, Source
from jaxgmm.fitting.execution.driver import drive
from jaxgmm.fitting.execution.routes import routed, warn_once_if_slow
from jaxgmm.fitting.options import Options, checked_options
from jaxgmm.fitting.precision import in_enough_precision
from jaxgmm.fitting.preparation import prepare
from jaxgmm.fitting.progress import Progress, reporter
from jaxgmm.fitting.results import FitResult
from jaxgmm.fitting.run import traced_start
from jaxgmm.protocols import Trainer
from jaxgmm.runtime.arrays import is_traced
from jaxgmm.runtime.devices import Devices
from jaxgmm.runtime.dispatch import to_device

# A memory-mapped array beyond this size is streamed; a smaller one is simply read.
LARGEST_LOADED_MAP = 2**27


def fit(
    x: Any,
    k: int,
    trainer: str | Trainer = "auto",
    covariance: str | None = None,
    weights: Any = None,
    start: Any = "k-means++",
    restarts: int = 1,
    max_steps: int | None = None,
    tolerance: float | None = None,
    floor: Any = None,
    key: Any = 0,
    progress: Progress = False,
    mesh: Mesh | None = None,
    compiled: bool | None = None,
    missing: bool = False,
) -> FitResult:
    """Fit a mixture of ``k`` Gaussians to the rows of ``x``.

    Args:
        x: (N, D) as an array, a DataFrame, nested lists or a memory map. A 1-D array is one column.
            The model remembers a DataFrame's column names.
        k: the number of components.
        trainer: a name, or an instance from ``jaxgmm.trainer(name, **options)``. "auto" is EM, except that a
            covariance matrix with fewer than five rows a column is shrunk towards its diagonal.
        covariance: "diag", "spherical", "tied", "full", or any of the fourteen codes for volume, shape and
            orientation, such as "VEV". By default "diag", or a given start's family.
        weights: (N,) how much each row counts. Whole numbers act as repeats.
        start: "k-means++", "lbg", a model, a stack of models to use first, or a label for each row. The
            components then begin in the labels' sorted order.
        restarts: the number of fits from different starts, run as one batch; the best wins.
        max_steps: the most updates, each with one pass over the data. By default the trainer's.
        tolerance: stop once the trainer's objective gains less than this a step, averaged over its
            patience. 0 runs exactly ``max_steps`` plain steps.
        floor: the least variance in any direction, as a number or one for each column; with it, "auto" is
            plain EM. By default it is negligible, except that a rounded column keeps its rounding's variance.
        key: an integer or a JAX key. The same key gives the same result.
        progress: True for a bar, or a function that receives the best result so far every so often.
        mesh: devices to share the rows among. With several processes, each passes only its own rows.
        compiled: True for compiled JAX, False for the same code on NumPy arrays. By default the size decides.
        missing: whether NaN cells are unobserved. The fit is then exact EM on the cells that were observed.

    Raises:
        ValueError: for bad input, naming the argument or the row.
        FitInterrupted: on Ctrl-C, with the best result so far.
    """
    options = checked_options(
        k,
        trainer=trainer,
        covariance=covariance,
        start=start,
        restarts=restarts,
        max_steps=max_steps,
        tolerance=tolerance,
        floor=floor,
        key=key,
        compiled=compiled,
        missing=missing,
    )
    devices = Devices.of(mesh)
    streamed = devices.gather(np.array([isinstance(x, np.memmap) and x.nbytes > LARGEST_LOADED_MAP])).any()
    with devices.failing_together():
        mapped = streamed and isinstance(x, np.memmap)
        source = (
            MappedSource.of(x, weights, missing) if mapped else ArraySource.of(x, weights, missing=missing)
        )
    source.streamed = bool(streamed)
    return _fit(options, source, devices, progress)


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
    checked = checked_options(k, **options)
    return _fit(checked, ChunkSource(chunks, weighted, checked.missing), Devices.of(mesh), progress)


def _fit(options: Options, source: Source, devices: Devices, progress: Progress) -> FitResult:
    with reporter(progress) as report:
        problems = routed([prepare(options, source, devices)], devices.mesh is not None)
        warn_once_if_slow(problems, devices)
        return drive(problems, report)[0]


def start(
    key: Any,
    x: Any,
    k: int,
    method: str = "k-means++",
    covariance: str = "diag",
    weights: Any = None,
    *,
    missing: bool = False,
) -> GMM:
    """A starting model, by "k-means++" or "lbg": the one that ``fit`` would begin with.

    Concrete rows are first thinned to a weighted sample of a few thousand. Traced rows are all used.
    """
    init.check_method(method)
    if is_traced((key, x, weights)):
        return traced_start(key, x, weights, k, method, covariance, missing)
    options = checked_options(k, trainer="em", covariance=covariance, start=method, key=key, missing=missing)
    (problem,) = routed([prepare(options, ArraySource.of(x, weights, missing=missing), Devices())])
    with jax.core.eval_context():  # even inside a caller's trace, these rows are concrete
        problem = in_enough_precision(problem, problem.starts[0])
        return to_device(problem.restored(problem.starts[0]))
