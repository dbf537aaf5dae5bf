"""What is timed beyond `jaxgmm bench`. Each group yields rows of results."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import peers
from comparisons import GMMX, OURS, SKLEARN, TORCHGMM, Bench, Frames, Row, interleaved, label, timer
from estimator import predictions, steps

import jaxgmm
from jaxgmm.bench.shapes import LARGE, MEDIUM, Shape

SHAPES = [(8192, 12, 32), (131072, 39, 64), (131072, 60, 512)]
ACCELERATOR_SHAPES = [
    Shape(131072, 39, 64),
    Shape(4_000_000, 16, 64),
    Shape(1_000_000, 128, 1024),
    Shape(1_000_000, 32, 64, "full"),
]


def _stepper(x: np.ndarray, start: jaxgmm.GMM, **options: Any) -> Callable[[int], Any]:
    return lambda n: jaxgmm.fit(
        x, start.num_components, start=start, max_steps=n, tolerance=0, compiled=True, **options
    )


def compiled(bench: Bench) -> Iterator[Row]:
    """One compiled EM step in float32, beside gmmx."""
    for rows, columns, k in SHAPES:
        x = bench.frames.take(rows, columns)
        start = jaxgmm.start(0, x, k)
        fits = {OURS: _stepper(x, start)}
        if peers.HAS_GMMX and x.size * k < peers.GMMX_MOST_NUMBERS:
            fits[GMMX] = peers.gmmx_steps(x, start)
        row = bench.steps(f"compiled diagonal step, {label(rows, columns, k)}", fits, x.size * k)
        row.facts = bench.share(Shape(rows, columns, k), row.seconds[OURS])
        yield row


def accelerator(bench: Bench) -> Iterator[Row]:
    """Large EM steps in float32, beside gmmx and torchgmm, and the default fits that `jaxgmm bench` lacks."""
    for shape in () if bench.on_cpu else ACCELERATOR_SHAPES:
        x = Frames().take(shape.rows, shape.columns)
        start = jaxgmm.start(0, x, shape.components, covariance=shape.covariance)
        fits = {OURS: _stepper(x, start)}
        if peers.HAS_GMMX and x.size * shape.components < peers.GMMX_MOST_ON_ACCELERATOR:
            fits[GMMX] = peers.gmmx_steps(x, start)
        if peers.HAS_TORCHGMM and bench.platform == "gpu":
            fits[TORCHGMM] = peers.torchgmm_steps(x, start)
        name = f"{shape.covariance}, {label(*shape[:3])}"
        row = bench.steps(f"step, {name}", fits, x.size * shape.components)
        row.facts = bench.share(shape, row.seconds[OURS])
        yield row
        if shape not in (MEDIUM, LARGE):
            fit = partial(jaxgmm.fit, x, shape.components, covariance=shape.covariance)
            yield bench.compare(f"default fit, {name}", fit)


def core(bench: Bench) -> Iterator[Row]:
    """Scoring, sampling and initialising, unjitted and beside scikit-learn, on rows already on the device."""
    rows, columns, k = SHAPES[1]
    host = bench.frames.take(rows, columns)
    x, model = jax.device_put(host), jaxgmm.start(0, host, k)
    population = jaxgmm.stack([model] * 8)
    peer = None
    if peers.HAS_SKLEARN:
        peer = peers.sklearn_mixture(**peers.estimator_options(model, host.dtype), max_iter=1).fit(host)
    for name, ours, theirs in [
        ("log_prob", lambda: jaxgmm.log_prob(model, x), lambda: peer.score_samples(host)),
        ("sample", lambda: jaxgmm.sample(0, model, rows), lambda: peer.sample(rows)),
        (
            "evaluate_population of 8",
            lambda: jaxgmm.evaluate_population(population, x),
            lambda: [peer.score(host) for _ in range(8)],
        ),
    ]:
        yield bench.compare(name, ours, sklearn=theirs)
    yield bench.compare("start", lambda: jaxgmm.start(0, host, k))


def _process(code: str) -> Callable[[], str]:
    return lambda: (
        subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    )


def answers(bench: Bench) -> Iterator[Row]:
    """Whole fits, start included, against scikit-learn's default fit."""
    if not peers.HAS_SKLEARN:
        return
    x, k = bench.frames.take(200_000, 39), 64
    theirs = peers.sklearn_mixture(k)
    try:
        target = theirs.fit(x).score(x)
    except ValueError:  # its float32 variances turn negative on repeated rows
        theirs = peers.sklearn_mixture(k, reg_covar=1e-2)
        target = theirs.fit(x).score(x)
    ours = jaxgmm.fit(x, k)
    reached = np.flatnonzero(ours.history >= target)
    cap = int(reached[0]) + 1 if len(reached) else ours.steps
    row = bench.compare(
        f"default fit, {label(*x.shape, k)}", lambda: jaxgmm.fit(x, k), sklearn=lambda: theirs.fit(x)
    )
    row.facts = {"steps": ours.steps, "log-likelihood above scikit-learn's": ours.log_likelihood - target}
    yield row
    if not len(reached):
        return
    capped = bench.compare("fit capped at scikit-learn's likelihood", lambda: jaxgmm.fit(x, k, max_steps=cap))
    yield Row(capped.case, capped.seconds | {SKLEARN: row.seconds[SKLEARN]}, facts={"steps": cap})
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := str(Path(folder, "x.npy")), x)
        load = f"import numpy; x = numpy.load({path!r}); "
        ours_cold = _process(load + f"import jaxgmm; jaxgmm.fit(x, {k}, max_steps={cap})")
        theirs_cold = _process(load + f"from sklearn.mixture import GaussianMixture; {theirs!r}.fit(x)")
        timers = {OURS: timer(ours_cold), SKLEARN: timer(theirs_cold)}
        yield Row("the same, as a fresh process", interleaved(timers, min(3, bench.repeats)))


def sizes(bench: Bench) -> Iterator[Row]:
    """Default fits of middle-sized data."""
    for rows, columns, k in [(20_000, 12, 32), (50_000, 39, 32)]:
        x = bench.frames.take(rows, columns)
        yield bench.compare(
            f"default fit, {label(rows, columns, k)}",
            partial(jaxgmm.fit, x, k),
            sklearn=lambda x=x, k=k: peers.sklearn_mixture(k, reg_covar=1e-2).fit(x),
        )


def small(bench: Bench) -> Iterator[Row]:
    """Both estimators with their defaults, warm: a fit, as the mean over ten seeds, and scoring one row."""
    from sklearn.mixture import GaussianMixture as Theirs

    from jaxgmm.sklearn import GaussianMixture as Ours

    def fits(kind: type, x: np.ndarray, k: int, covariance: str) -> list[Any]:
        return [kind(k, covariance_type=covariance, random_state=seed).fit(x) for seed in range(10)]

    def scores(fitted: Any, row: np.ndarray) -> list[Any]:
        return [fitted.score_samples(row) for _ in range(100)]

    def for_one(row: Row, count: int) -> Row:
        return Row(row.case, {library: taken / count for library, taken in row.seconds.items()})

    random = np.random.default_rng(1)
    for rows, columns, k in [(150, 4, 3), (2000, 12, 8), (10_000, 12, 8)]:
        centres = 1.5 * random.normal(size=(k, columns))
        x = centres[random.integers(k, size=rows)] + random.normal(size=(rows, columns))
        for covariance in ("diag", "full"):
            ours, theirs = (partial(fits, kind, x, k, covariance) for kind in (Ours, Theirs))
            yield for_one(
                bench.compare(f"{covariance} fit, {label(rows, columns, k)}", ours, sklearn=theirs), 10
            )
    ours, theirs = (partial(scores, kind(k).fit(x), x[:1]) for kind in (Ours, Theirs))
    yield for_one(bench.compare("scoring one row", ours, sklearn=theirs), 100)


def many(bench: Bench) -> Iterator[Row]:
    random, k, count = np.random.default_rng(0), 32, 50
    speakers = [bench.frames.take(n, 12, 2000 * i) for i, n in enumerate(random.integers(1500, 6000, 100))]
    clips = [bench.frames.take(n, 12, 300 * i) for i, n in enumerate(random.integers(150, 350, 600))]
    fitted: dict[str, list[Any]] = {}

    def ours() -> None:
        fitted[OURS] = [result.model for result in jaxgmm.fit_many(speakers, k, max_steps=count, tolerance=0)]

    def theirs() -> None:
        fitted[SKLEARN] = [
            peers.sklearn_mixture(k, max_iter=count, tol=0, reg_covar=1e-2).fit(x) for x in speakers
        ]

    few = Bench(bench.frames, min(3, bench.repeats), bench.device)
    yield few.compare(
        f"fit_many, 100 speakers, {k} components, start and {count} steps", ours, sklearn=theirs
    )
    frames, ends = np.concatenate(clips), np.cumsum([0] + [len(clip) for clip in clips[:-1]])
    yield few.compare(
        "score_many, 600 clips x 100 models",
        lambda: jaxgmm.score_many(fitted[OURS], clips),
        # scikit-learn at its best: one call a model, on all the clips at once.
        sklearn=lambda: [np.add.reduceat(model.score_samples(frames), ends) for model in fitted[SKLEARN]],
    )


def _peak_megabytes(code: str) -> float:
    """The peak resident memory of a fresh process; Linux only."""
    report = "; print([line for line in open('/proc/self/status') if 'VmHWM' in line][0].split()[1])"
    return int(_process("import numpy as np, jaxgmm; " + code + report)()) / 1024


def streams(bench: Bench) -> Iterator[Row]:
    columns, k, chunk = 16, 64, 100_000
    block = Frames().take(1_000_000, columns)
    start = jaxgmm.start(0, block, k)
    with tempfile.TemporaryDirectory() as folder:
        paths = {millions: str(Path(folder, f"{millions}.npy")) for millions in (5, 50)}
        for millions, path in paths.items():
            file = np.lib.format.open_memmap(path, "w+", np.float32, (millions * len(block), columns))
            file.reshape(millions, -1, columns)[:] = block
            file.flush()  # or the disk would still be writing while the clock runs
            del file
        small, large = (np.load(path, mmap_mode="r") for path in paths.values())

        def streamed(x: np.ndarray, steps: int) -> Any:
            chunks = lambda: (x[begin : begin + chunk] for begin in range(0, len(x), chunk))  # noqa: E731
            return jaxgmm.fit_stream(chunks, k, start=start, max_steps=steps, tolerance=0, compiled=True)

        fits = {OURS: partial(streamed, small), "in memory": _stepper(np.array(small), start)}
        yield bench.steps(f"streamed step, {label(*small.shape, k)}", fits, 6e8)
        calls = {
            OURS: timer(partial(streamed, large, 1)),
            "a tenth of the rows": timer(partial(streamed, small, 1)),
        }
        row = Row(f"streamed fit of one step, {label(*large.shape, k)}", interleaved(calls, 3))
        if sys.platform == "linux":
            code = f"jaxgmm.fit(np.load({paths[50]!r}, mmap_mode='r'), {k}, max_steps=1)"
            row.facts["peak MB"] = _peak_megabytes(code)
        yield row


def memory(bench: Bench) -> Iterator[Row]:
    if sys.platform != "linux" or not bench.on_cpu:
        return
    rows = "np.random.default_rng(0).standard_normal((1_000_000, 39), np.float32)"
    code = f"x = {rows}; jaxgmm.fit(x, 512, max_steps=1)"
    peak = _peak_megabytes(code) - 1_000_000 * 39 * 4 / 2**20
    yield Row(f"fit, {label(1_000_000, 39, 512)}", {}, facts={"peak MB beyond the data": peak})


GROUPS = {
    group.__name__: group
    for group in (
        steps,
        predictions,
        compiled,
        accelerator,
        core,
        answers,
        sizes,
        small,
        many,
        streams,
        memory,
    )
}
