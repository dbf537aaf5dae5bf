"""What is timed at one shape: the core functions, trainers' steps, and a whole fit."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxgmm
from jaxgmm import GMM, Trainer
from jaxgmm.bench.machine import product_speed
from jaxgmm.bench.reports import Result
from jaxgmm.bench.shapes import Shape, operations, synthetic_rows
from jaxgmm.bench.timing import Timing, measure

POPULATION = 8
SCATTER_ROWS = 2048
# A trainer makes as many passes in a call as this many operations allow, within the limits below.
TRAINER_OPERATIONS = 2e10
FEWEST_PASSES, MOST_PASSES = 8, 50
FLOOR = 1e-6  # a given floor spares `run` the passes that choose and then lift the default one


class Workload:
    """One shape's rows and models, on JAX's default device, which must be ``device``."""

    def __init__(self, shape: Shape, device: Any) -> None:
        self.shape = shape
        self.device = device
        self.host_rows = synthetic_rows(shape.rows, shape.columns)
        self.x = jax.device_put(self.host_rows, device)
        start = jaxgmm.start(0, self.host_rows, shape.components, covariance=shape.covariance)
        self.model = jax.device_put(start, device)
        self.jitted_e_step = _jitted(jaxgmm.e_step, self.model, self.x)

    def cases(self, trainers: Mapping[str, Trainer]) -> dict[str, Callable[[str], Result]]:
        """By name, the function that times each case, given that name."""
        cases: dict[str, Callable[[str], Result]] = {
            "e_step": self._e_step,
            "m_step": self._m_step,
            "principal_axes": self._principal_axes,
            "evaluate_population": self._population,
        }
        for name, trainer in trainers.items():
            # A trainer that cannot start from diagonal models takes their shapes, in a family of its own.
            if self.shape.covariance in ("diag", *trainer.families):
                cases[f"{name} step"] = partial(self._step, trainer)
        cases["fit"] = self._fit
        return cases

    def _e_step(self, case: str) -> Result:
        return self._result(case, measure(self.jitted_e_step), e_steps=1)

    def _m_step(self, case: str) -> Result:
        return self._result(case, measure(_jitted(jaxgmm.m_step, self.jitted_e_step())), e_steps=0)

    def _principal_axes(self, case: str) -> Result:
        # Its time does not depend on the number of rows, and so few need no compiling.
        moments = "full" if self.shape.covariance == "full" else "scatter"
        stats = jaxgmm.e_step(self.model, self.host_rows[:SCATTER_ROWS], moments=moments)
        call = _jitted(jaxgmm.principal_axes, jax.device_put(stats, self.device))
        return self._result(case, measure(call), e_steps=0)

    def _population(self, case: str) -> Result:
        timing = measure(_jitted(jaxgmm.evaluate_population, self._stack(POPULATION), self.x))
        return self._result(case, timing, e_steps=POPULATION / 2)  # only the first of the two products

    def _step(self, trainer: Trainer, case: str) -> Result:
        shape = self.shape
        if shape.covariance not in trainer.families:
            shape = shape._replace(covariance=trainer.families[0])
        affordable = TRAINER_OPERATIONS / (operations(shape) * trainer.num_starts)
        passes = int(np.clip(affordable, FEWEST_PASSES, MOST_PASSES))

        def train(starts: GMM, x: jax.Array) -> jaxgmm.FitResult:
            return jaxgmm.run(0, trainer, starts, x, max_steps=passes - 1, tolerance=0, floor=FLOOR)

        timing = measure(_jitted(train, self._stack(trainer.num_starts, shape.covariance), self.x))
        if timing.value.termination == jaxgmm.Termination.NOT_FINITE.value:
            warnings.warn(f"{case} at {shape} gave a model that is not finite", RuntimeWarning, stacklevel=2)
        # The first pass, of the initial models, is not counted as a step. A trainer that fails stops early.
        made = 1 + int(timing.value.steps)
        timing = timing._replace(samples=[sample / made for sample in timing.samples])
        return self._result(case, timing, e_steps=trainer.num_starts, shape=shape)

    def _fit(self, case: str) -> Result:
        shape = self.shape
        timing = measure(partial(jaxgmm.fit, self.host_rows, shape.components, covariance=shape.covariance))
        steps = int(timing.value.steps)
        return self._result(case, timing, e_steps=1 + steps, steps=steps)

    def _stack(self, size: int, covariance: str | None = None) -> GMM:
        """Models that differ, as a population's do, without the cost of initialising each."""
        model = self.model
        if covariance not in (None, model.covariance):
            model = jaxgmm.project(model, covariance=covariance)
        means = np.asarray(model.means)
        shifts = np.random.default_rng(0).normal(0, 0.1, (size, *means.shape)).astype(means.dtype)
        stack = jaxgmm.stack([model.replace(means=means + shift) for shift in shifts])
        return jax.device_put(stack, self.device)

    def _result(
        self,
        case: str,
        timing: Timing,
        e_steps: float,
        steps: int | None = None,
        shape: Shape | None = None,
    ) -> Result:
        """``e_steps`` is the arithmetic of one sample, in E-steps of one model."""
        shape = shape or self.shape
        lower, median, upper = map(float, np.percentile(timing.samples, [25, 50, 75]))
        reads_rows = e_steps > 0
        is_counted = reads_rows and shape.covariance in ("diag", "full")
        speed = e_steps * operations(shape) / median
        return Result(
            case=case,
            shape=shape,
            compile_seconds=timing.compile_seconds,
            median_seconds=median,
            spread_seconds=upper - lower,
            samples=len(timing.samples),
            rows_per_second=shape.rows / median if reads_rows else None,
            product_share=speed / product_speed(self.device) if is_counted else None,
            steps=steps,
        )


def _jitted(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
    """A call of the function that has yet to be compiled, on arguments that are ready."""
    # JAX keeps programs by function, so only a new one is sure to be compiled.
    jitted = jax.jit(lambda *arguments: function(*arguments))
    return partial(jitted, *jax.block_until_ready(arguments))
