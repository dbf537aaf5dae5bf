"""Setting jaxgmm beside other libraries, on synthetic rows or real ones. The clock is ``jaxgmm.bench``'s."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import peers

from jaxgmm.bench.machine import product_speed
from jaxgmm.bench.shapes import Shape, operations, synthetic_rows
from jaxgmm.bench.timing import seconds

OURS, SKLEARN, GMMX, TORCHGMM = "jaxgmm", "scikit-learn", "gmmx", "torchgmm"
SETTLING_SECONDS = 0.1  # BLAS's threads spin after a call, which would take a core from the next library
ACCELERATOR_STEPS = 50  # enough to outweigh the noise of preparing a fit on the host
CEPSTRA = 12  # the first columns of speech frames


def interleaved(measurements: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, float]:
    """Each one's median, taken in turns so that a busy spell on the machine falls on all alike."""

    def after_a_pause(measure: Callable[[], float]) -> float:
        time.sleep(SETTLING_SECONDS)
        return measure()

    rounds = [
        {name: after_a_pause(measure) for name, measure in measurements.items()} for _ in range(repeats)
    ]
    return {name: statistics.median(taken[name] for taken in rounds) for name in measurements}


def step_timer(fit: Callable[[int], Any], steps: int) -> Callable[[], float]:
    """Seconds a step, from two warm fits of different lengths, so that starting and checking cancel."""
    fit(1), fit(1 + steps)
    return lambda: (seconds(lambda: fit(1 + steps)) - seconds(lambda: fit(1))) / steps


def timer(call: Callable[[], Any]) -> Callable[[], float]:
    return lambda: seconds(call)


@dataclass(frozen=True)
class Frames:
    """Rows to fit: real ones from a file, or else overlapping clusters with correlated columns."""

    path: Path | None = None

    def __str__(self) -> str:
        return self.path.name if self.path else "synthetic"

    def take(self, rows: int, columns: int, offset: int = 0) -> np.ndarray:
        if self.path:
            frames = np.load(self.path, mmap_mode="r")
            if frames.shape[1] < columns:  # wider rows are spliced from the cepstra of neighbouring frames
                spliced = np.lib.stride_tricks.sliding_window_view(frames[:, :CEPSTRA].reshape(-1), columns)
                frames = spliced[::CEPSTRA]
            if len(frames) < rows:
                raise SystemExit(f"{self.path} is {frames.shape}, but this case needs {(rows, columns)}")
            begin = offset % (len(frames) - rows + 1)
            return np.array(frames[begin : begin + rows, :columns], np.float32)
        return synthetic_rows(rows, columns, offset)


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
    device: Any

    @property
    def platform(self) -> str:
        return self.device.platform

    @property
    def on_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def has_float64(self) -> bool:
        return self.platform != "tpu"

    def share(self, shape: Shape, step_seconds: float, dtype: str = "float32") -> dict[str, float]:
        speed = operations(shape) / step_seconds
        return {"share of matrix-product speed": speed / product_speed(self.device, dtype)}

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
        if not self.on_cpu:
            counts = dict.fromkeys(fits, ACCELERATOR_STEPS)
        timers = {name: step_timer(fit, counts[name]) for name, fit in fits.items()}
        return Row(case, interleaved(timers, self.repeats), max(0.0, first))


def label(rows: int, columns: int, k: int) -> str:
    return f"{rows:,} x {columns}, {k} components"
