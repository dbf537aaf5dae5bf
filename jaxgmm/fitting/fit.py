"""Fitting one mixture, to an array or to a stream."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxgmm.core import init
from jaxgmm.core.model import GMM
from jaxgmm.data.device import DeviceSource
from jaxgmm.data.sources import ArraySource, ChunkSource, MappedSource, Source
from jaxgmm.fitting.driver import drive, initialise_precisely
from jaxgmm.fitting.options import Options, checked_options
from jaxgmm.fitting.preparation import prepare, read, routed
from jaxgmm.fitting.progress import Progress, reporter
from jaxgmm.fitting.results import FitResult
from jaxgmm.fitting.run import traced_start
from jaxgmm.protocols import Trainer
from jaxgmm.runtime.arrays import is_traced
from jaxgmm.runtime.devices import Devices
from jaxgmm.runtime.dispatch import to_device
from jaxgmm.runtime.routes import devices_holding, warn_once_if_slow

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
    rank: int | None = None,
) -> FitResult:
    """Fit a mixture of ``k`` Gaussians to the rows of ``x``.

    Args:
        x: (N, D) as an array, a DataFrame, nested lists or a memory map. A 1-D array is one column.
            The model remembers a DataFrame's column names.
        k: the number of components.
        trainer: a name, or an instance from ``jaxgmm.trainer(name, **options)``. "auto" is EM, except that a
            covariance matrix with fewer than five rows a column is shrunk towards its diagonal.
        covariance: "diag", "spherical", "tied", "full", "low-rank", or any of the fourteen codes for volume,
            shape and orientation, such as "VEV". By default "diag", or a given start's family.
        weights: (N,) how much each row counts. Whole numbers act as repeats.
        start: the initialisation: "k-means++", "lbg", a model, a stack of models, or a label for each row, in
            whose sorted order the components begin. Any more models that are needed come from k-means++.
        restarts: the number of fits from different initial models, run as one batch. The best by the
            trainer's objective wins, less any penalty for degenerate components.
        max_steps: the most updates, each with one pass over the data. By default the trainer's.
        tolerance: stop once the trainer's objective gains less than this a step, averaged over its
            patience. 0 runs exactly ``max_steps`` plain steps.
        floor: the least variance in any direction, as a number or one for each column; with it, "auto" is
            plain EM and no column is left out. By default it is negligible, except that a rounded column
            keeps the variance of its rounding.
        key: an integer or a JAX key. The same key gives the same result.
        progress: True for a bar, or a function that receives the best result so far every so often.
        mesh: devices to share the rows among. With several processes, each passes only its own rows.
        compiled: True for compiled JAX, False for the same code on NumPy arrays. By default the size decides.
        missing: whether NaN cells are unobserved. The fit is then exact EM on the cells that were observed.
        rank: the number of factors in each "low-rank" component, whose covariance is
            ``loadings @ loadings.T + diag(variances)``. By default it is the square root of the number
            of rows per component, and at most 64 or a third of the columns.

    Returns:
        A ``FitResult``, whose ``model`` is the mixture.

    Raises:
        ValueError: for bad input, naming the argument or the row.
        FitInterrupted: on Ctrl-C, with the best result so far.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(200, 2)) + np.repeat([[0, 0], [8, 8]], 100, axis=0)
        >>> result = jaxgmm.fit(x, 2, covariance="full")
        >>> result.converged, result.model.weights.round(2).tolist()
        (True, [0.5, 0.5])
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
        rank=rank,
    )
    devices = Devices.of(mesh)
    if compiled is not False and (holding := devices_holding(x, devices, options.k)):
        with jax.set_mesh(None):
            return _fit(options, DeviceSource.of(x, weights, missing, holding), holding, progress)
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
    """Fit a mixture to data that is too large for memory.

    Args:
        chunks: called for every pass, to give a fresh iterable of the same chunks. Each is a (rows, D) table.
        k: the number of components.
        weighted: whether each chunk is instead a pair of such a table and its rows' weights.
        progress: as for ``fit``.
        mesh: as for ``fit``.
        **options: the other options of ``fit``, except ``weights``.

    Returns:
        A ``FitResult``. It does not depend on where the chunks are cut.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(200, 2)) + np.repeat([[0, 0], [8, 8]], 100, axis=0)
        >>> jaxgmm.fit_stream(lambda: np.split(x, 4), 2).model.weights.round(2).tolist()
        [0.5, 0.5]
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
        (problem,) = routed([prepare(options, read(options, source, devices))])
        warn_once_if_slow([problem.workload], problem.route.loop, devices)
        callback = None if report is None else lambda so_far: report(so_far())
        return drive([problem], callback)[0]


def start(
    key: Any,
    x: Any,
    k: int,
    method: str = "k-means++",
    covariance: str = "diag",
    weights: Any = None,
    *,
    missing: bool = False,
    rank: int | None = None,
) -> GMM:
    """The initial model that ``fit`` would begin with.

    Concrete rows are first thinned to a weighted sample of a few thousand. Under ``jit``, all are used.

    Args:
        key: an integer or a JAX key.
        x: (N, D) rows, as an array or a DataFrame.
        k: the number of components.
        method: "k-means++", or "lbg" for binary splitting.
        covariance: the model's family.
        weights: (N,) how much each row counts.
        missing: whether NaN cells are unobserved.
        rank: for "low-rank", as for ``fit``.

    Returns:
        A model, each of whose components is a cluster of the rows.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(200, 2)) + np.repeat([[0, 0], [8, 8]], 100, axis=0)
        >>> jaxgmm.start(0, x, 2).weights.round(2).tolist()
        [0.5, 0.5]

    References:
        Arthur and Vassilvitskii, "k-means++: the advantages of careful seeding", 2007.
        Linde, Buzo and Gray, "An algorithm for vector quantizer design", 1980.
    """
    init.check_method(method)
    if is_traced((key, x, weights)):
        return traced_start(key, x, weights, k, method, covariance, rank, missing)
    options = checked_options(
        k, trainer="em", covariance=covariance, start=method, key=key, missing=missing, rank=rank
    )
    data = read(options, ArraySource.of(x, weights, missing=missing), Devices())
    (problem,) = routed([prepare(options, data)])
    with jax.core.eval_context():  # even inside a caller's trace, these rows are concrete
        fit = initialise_precisely(problem)
        return to_device(fit.problem.restored(fit.starts[0, 0]))
