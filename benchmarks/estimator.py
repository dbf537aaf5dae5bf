"""An EM step and a prediction through both libraries' estimators, in both dtypes and on each kind of rows."""

import io
import re
import statistics
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import numpy as np
import peers
from comparisons import OURS, SKLEARN, Bench, Frames, Row, label

import jaxgmm
from jaxgmm.bench.shapes import Shape, operations
from jaxgmm.bench.timing import seconds

DTYPES = ("float32", "float64")
TIMED_SECONDS = 0.2  # of steps in each measurement, at least
SLOW_SECONDS = 1.0  # a fit that takes longer is not repeated


SHAPES = [
    Shape(8192, 12, 32),
    Shape(131072, 39, 64),
    Shape(131072, 60, 512),
    Shape(131072, 60, 1024),
    Shape(20000, 256, 32),
    Shape(50000, 16, 16, "full"),
    Shape(50000, 39, 32, "full"),
    Shape(10000, 128, 8, "full"),
    Shape(10000, 512, 4, "full"),
]


def _cases(bench: Bench, shape: Shape) -> Iterator[tuple[str, np.ndarray, dict[str, Any]]]:
    """Each one's name, its rows, and the arguments that both estimators get."""
    for frames in dict.fromkeys([Frames(), bench.frames]):
        x = frames.take(shape.rows, shape.columns)
        start = jaxgmm.start(0, x, shape.components, covariance=shape.covariance)
        for dtype in DTYPES if bench.has_float64 else DTYPES[:1]:
            name = f"{label(*shape[:3])}, {dtype}, {'speech' if frames.path else 'synthetic'}"
            yield name, x.astype(dtype), peers.estimator_options(start, dtype)


def _ours(x: np.ndarray, options: dict[str, Any], steps: int) -> Any:
    from jaxgmm.sklearn import GaussianMixture

    fitted = GaussianMixture(**options, max_iter=steps).fit(x)
    assert fitted.n_iter_ == steps
    return fitted


def _our_step(fit: Callable[[int], Any], repeats: int) -> tuple[float, float]:
    """From two fits of different lengths, so that the set-up cancels; and the time to compile."""
    first, short = seconds(partial(fit, 1)), seconds(partial(fit, 1))
    steps = 3
    while (long := seconds(partial(fit, 1 + steps))) - short < TIMED_SECONDS:
        steps = min(8 * steps, 1 + int(1.5 * steps * TIMED_SECONDS / max(long - short, 1e-4)))
    extras = [long - short]
    if long < SLOW_SECONDS:
        extras += [seconds(partial(fit, 1 + steps)) - seconds(partial(fit, 1)) for _ in range(repeats - 1)]
    return statistics.median(extras) / steps, max(0.0, first - short)


def _their_step(x: np.ndarray, options: dict[str, Any], steps: int) -> float:
    """From the times that it prints for its own steps, which spares a second fit of the slow cases."""
    with redirect_stdout(io.StringIO()) as printed:
        peers.sklearn_mixture(**options, max_iter=steps, verbose=2, verbose_interval=1).fit(x)
    return statistics.median(
        map(float, re.findall(r"Iteration \d+\s+time lapse ([\d.]+)s", printed.getvalue()))
    )


def steps(bench: Bench) -> Iterator[Row]:
    for shape in SHAPES if peers.HAS_SKLEARN else ():
        for name, x, options in _cases(bench, shape):
            theirs = _their_step(x, options, 2 + int(2e9 / operations(shape)))
            ours, first = _our_step(partial(_ours, x, options), bench.repeats)
            facts = bench.share(shape, ours, x.dtype.name)
            yield Row(f"{shape.covariance} step, {name}", {OURS: ours, SKLEARN: theirs}, first, facts)


def predictions(bench: Bench) -> Iterator[Row]:
    for name, x, options in _cases(bench, SHAPES[1]) if peers.HAS_SKLEARN else ():
        ours, theirs = _ours(x, options, 1), peers.sklearn_mixture(**options, max_iter=1).fit(x)
        for method in ("predict", "predict_proba"):
            calls = (partial(getattr(fitted, method), x) for fitted in (ours, theirs))
            yield bench.compare(f"{method}, {name}", next(calls), sklearn=next(calls))
