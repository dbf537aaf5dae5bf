"""What either route hands the driver, each time that it pauses."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxgmm.fitting.convergence import ConvergenceState

# Compiled code cannot be interrupted, so it returns to Python after a chunk of iterations about this long.
CHUNK_SECONDS = 0.5
MOST_PASSES = 256


class Run(NamedTuple):
    """One restart of one problem, on the host.

    Attributes:
        log_likelihoods: one a pass. A runner gives those of its latest chunk, perhaps padded.
        trainer_state: fetches the trainer's state, which few fits need.
    """

    status: ConvergenceState
    log_likelihoods: np.ndarray
    trainer_state: Callable[[], Any]

    def after(self, earlier: np.ndarray) -> "Run":
        """With the log-likelihoods of all its passes, from the initial model's on."""
        history = np.concatenate([earlier, self.log_likelihoods])
        return self._replace(log_likelihoods=history[: self.status.steps + 1])


class Runner(Protocol):
    def advance(self) -> list[Run]:
        """Make a chunk of iterations. The first problem's restarts come first."""
