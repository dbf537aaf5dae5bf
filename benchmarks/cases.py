"""What the speed benchmark times. Each group yields rows of results."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import peers
from harness import Frames, interleaved, seconds, step_timer, timer

import jaxgmm

SHAPES = [(8192, 12, 32), (131072, 39, 64), (131072, 60, 512)]
ACCELERATOR_SHAPE = (1_000_000, 128, 1024)
OURS, SKLEARN, GMMX = "jaxgmm", "scikit-learn", "gmmx"


@dataclass
class Row:
    case: str
    seconds: dict[str, float]  # by library, or by whatever else jaxgmm is compared with
    first_call: float | None = None  # the extra time that compiling took
    facts: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Bench:
    frames: Frames
    repeats: int
    on_cpu: bool

    def compare(self, case: str, ours: Callable[[], Any], **others: Callable[[], Any]) -> Row:
        first = seconds(ours)
        calls = {OURS: ours} | {name.replace("sklearn", SKLEARN): call for name, call in others.items()}
        if not peers.HAS_SKLEARN:
            calls.pop(SKLEARN, None)
        times = interleaved({name: timer(call) for name, call in calls.items()}, self.repeats)
        return Row(case, times, max(0.0, first - times[OURS]))

    def steps(self, case: str, fits: dict[str, Callable[[int], Any]], work: float) -> Row:
        """``work`` is rows x parameters: each side runs for roughly half a second."""
        first = seconds(lambda: fits[OURS](1)) - seconds(lambda: fits[OURS](1))
        counts = {name: max(2, int((2e8 if name in (SKLEARN, GMMX) else 3e9) / work)) for name in fits}
        timers = {name: step_timer(fit, counts[name]) for name, fit in fits.items()}
        return Row(case, interleaved(timers, self.repeats), max(0.0, first))


def _label(rows: int, columns: int, k: int) -> str:
    return f"{rows:,} x {columns}, {k} components"


def _stepper(x: np.ndarray, start: jaxgmm.GMM, **options: Any) -> Callable[[int], Any]:
    return lambda n: jaxgmm.fit(
        x, start.num_components, start=start, max_steps=n, tolerance=0, compiled=True, **options
    )


def steps(bench: Bench) -> Iterator[Row]:
    """One EM step from one start, in float32."""
    square = np.random.default_rng(0).random((2048, 2048), np.float32)
    for rows, columns, k in SHAPES if bench.on_cpu else [*SHAPES, ACCELERATOR_SHAPE]:
        x = (bench.frames if rows < 1e6 else Frames()).take(rows, columns)
        start = jaxgmm.start(0, x, k)
        fits = {OURS: _stepper(x, start)}
        if peers.HAS_SKLEARN and rows < 1e6:
            fits[SKLEARN] = peers.sklearn_steps(x, start)
        if peers.HAS_GMMX and (x.size * k < peers.GMMX_MOST_NUMBERS or not bench.on_cpu):
            fits[GMMX] = peers.gmmx_steps(x, start)
        row = bench.steps(f"diagonal step, {_label(rows, columns, k)}", fits, x.size * k)
        product = partial(np.matmul, square, square)
        if not bench.on_cpu:
            product = partial(jax.numpy.matmul, *jax.device_put((square, square)), precision="highest")
        peak = 2 * len(square) ** 3 / min(seconds(product) for _ in range(4))
        row.facts["share of matrix-product speed"] = (
            4 * rows * k * (2 * columns + 1) / row.seconds[OURS] / peak
        )
        yield row


def families(bench: Bench) -> Iterator[Row]:
    rows, columns, k = SHAPES[1]
    x = bench.frames.take(rows, columns)
    start = jaxgmm.start(0, x, k, covariance="full")
    fits = {OURS: _stepper(x, start)} | (
        {SKLEARN: peers.sklearn_steps(x, start)} if peers.HAS_SKLEARN else {}
    )
    yield bench.steps(f"full step, {_label(rows, columns, k)}", fits, x.size * k * columns)
    for rows, columns, k in SHAPES[:2]:
        x = bench.frames.take(rows, columns)
        start = jaxgmm.start(0, x, k)
        fits = {OURS: _stepper(x, start, trainer="common-axes"), "em": _stepper(x, start)}
        yield bench.steps(f"common-axes step, {_label(rows, columns, k)}", fits, x.size * k)


def trainers(bench: Bench) -> Iterator[Row]:
    """A step of each installed trainer, beside plain EM steps for as many models one by one."""
    rows, columns, k = SHAPES[0]
    x = bench.frames.take(rows, columns)
    start = jaxgmm.start(0, x, k)
    for name in sorted(set(jaxgmm.plugins().trainers) - {"em", "common-axes"}):
        size = jaxgmm.trainer(name).num_starts
        fits = {OURS: _stepper(x, start, trainer=name), "em": _stepper(x, start)}
        row = bench.steps(f"{name} step, {size} x {_label(rows, columns, k)}", fits, x.size * k * size)
        row.seconds["em"] *= size
        yield row


def core(bench: Bench) -> Iterator[Row]:
    """Each core function, on rows already on the device."""
    rows, columns, k = SHAPES[1]
    host = bench.frames.take(rows, columns)
    x, model = jax.device_put(host), jaxgmm.start(0, host, k)
    stats, population = jaxgmm.e_step(model, x, moments="scatter"), jaxgmm.stack([model] * 8)
    peer = peers.sklearn_steps(host, model)(1) if peers.HAS_SKLEARN else None
    label = _label(rows, columns, k)
    yield bench.compare(f"e_step, {label}", lambda: jaxgmm.e_step(model, x))
    yield bench.compare("m_step", lambda: jaxgmm.m_step(stats))
    yield bench.compare("principal_axes", lambda: jaxgmm.principal_axes(stats))
    for name, ours, theirs in [
        ("log_prob", lambda: jaxgmm.log_prob(model, x), lambda: peer.score_samples(host)),
        ("responsibilities", lambda: jaxgmm.responsibilities(model, x), lambda: peer.predict_proba(host)),
        ("predict", lambda: jaxgmm.predict(model, x), lambda: peer.predict(host)),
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
        f"default fit, {_label(*x.shape, k)}", lambda: jaxgmm.fit(x, k), sklearn=lambda: theirs.fit(x)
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
    """Default fits from small to large, for the size at which each library leads."""
    for rows, columns, k in [(200, 4, 3), (2000, 12, 8), (20_000, 12, 32), (50_000, 39, 32)]:
        x = bench.frames.take(rows, columns)
        yield bench.compare(
            f"default fit, {_label(rows, columns, k)}",
            partial(jaxgmm.fit, x, k),
            sklearn=lambda x=x, k=k: peers.sklearn_mixture(k, reg_covar=1e-2).fit(x),
        )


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

    few = Bench(bench.frames, min(3, bench.repeats), bench.on_cpu)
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
        yield bench.steps(f"streamed step, {_label(*small.shape, k)}", fits, 6e8)
        calls = {
            OURS: timer(partial(streamed, large, 1)),
            "a tenth of the rows": timer(partial(streamed, small, 1)),
        }
        row = Row(f"streamed fit of one step, {_label(*large.shape, k)}", interleaved(calls, 3))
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
    yield Row(f"fit, {_label(1_000_000, 39, 512)}", {}, facts={"peak MB beyond the data": peak})


GROUPS = {
    group.__name__: group
    for group in (steps, families, trainers, core, answers, sizes, many, streams, memory)
}
