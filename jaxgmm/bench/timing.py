"""Timing calls whose results arrive later, with compilation kept apart."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
from jax.experimental.compilation_cache import compilation_cache

COMPILE_EVENTS = "/jax/core/compile/"  # tracing, lowering and XLA's compilation
SLOW_SECONDS = 1.0  # beside a call this long, warming up is negligible
# A call is repeated for the first of these times, and for the second if it has too few samples.
USUAL_SECONDS, MOST_SECONDS = 0.3, 4.0
FEWEST_SAMPLES, MOST_SAMPLES = 5, 100


class Timing(NamedTuple):
    samples: list[float]  # the seconds of each call; at least two
    compile_seconds: float
    value: Any  # what the first call returned


def seconds(call: Callable[[], Any]) -> float:
    """How long one call takes, until its result is ready."""
    began = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - began


def measure(call: Callable[[], Any]) -> Timing:
    """Makes one call that may compile, and then as many more as there is time for."""
    with _compilations() as spans:
        began = time.perf_counter()
        value = jax.block_until_ready(call())
        first = time.perf_counter() - began
    compile_seconds = _covered(spans)
    running = first - compile_seconds
    samples = [running] if running > SLOW_SECONDS else []
    while not _are_enough(samples):
        samples.append(seconds(call))
    return Timing(samples, compile_seconds, value)


def _are_enough(samples: list[float]) -> bool:
    if len(samples) < FEWEST_SAMPLES:
        return len(samples) >= 2 and sum(samples) > MOST_SECONDS
    return len(samples) >= MOST_SAMPLES or sum(samples) > USUAL_SECONDS


@contextmanager
def _compilations() -> Iterator[list[tuple[float, float]]]:
    """Collects the start and end of each stage of compiling."""
    spans = []

    def listen(event: str, start_time: float, end_time: float, **details: Any) -> None:
        if event.startswith(COMPILE_EVENTS):
            spans.append((start_time, end_time))

    jax.monitoring.register_event_time_span_listener(listen)
    try:
        yield spans
    finally:
        jax.monitoring.unregister_event_time_span_listener(listen)


def _covered(spans: list[tuple[float, float]]) -> float:
    """The length of their union, since an inner function is traced within its caller's span."""
    total = reached = 0.0
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


@contextmanager
def without_persistent_cache() -> Iterator[None]:
    """A program read from the disk would seem to compile in no time."""

    def enable(enabled: bool) -> None:
        jax.config.update("jax_enable_compilation_cache", enabled)
        compilation_cache.reset_cache()  # JAX otherwise reads the setting only once; no file is touched

    was_enabled = jax.config.values["jax_enable_compilation_cache"]
    enable(False)
    try:
        yield
    finally:
        enable(was_enabled)
