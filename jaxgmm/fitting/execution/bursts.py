"""What either route hands the driver, each time that it pauses."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxgmm.fitting.convergence import Standing

# Compiled code cannot be interrupted, so it returns to Python about this often.
BURST_SECONDS = 0.5
MOST_PASSES = 256


class Burst(NamedTuple):
    """Of one restart of one problem, on the host. The likelihoods of its latest passes may be padded."""

    standing: Standing
    likelihoods: np.ndarray
    state: Callable[[], Any]  # fetches the trainer's, which few fits need


class Runner(Protocol):
    def advance(self) -> list[Burst]:
        """Make some passes. The first problem's restarts come first."""
