"""The loop's entry points, compiled for a batch of fits on one device or a mesh.

Every fit has two leading axes, (members, restarts). Members have rows of their own; restarts share them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from jaxgmm.core.model import GMM
from jaxgmm.fitting.convergence import Settings
from jaxgmm.fitting.execution.runner import MOST_PASSES
from jaxgmm.fitting.loop import Loop, LoopState
from jaxgmm.protocols import Trainer
from jaxgmm.runtime.arrays import choose
from jaxgmm.runtime.blocks import compensated_add
from jaxgmm.runtime.compilation import compiled
from jaxgmm.runtime.devices import AXIS, ROWS, Devices


@dataclass(frozen=True)
class Layout:
    """How the fits lie side by side, and where."""

    trainer: Trainer
    members: int
    restarts: int
    devices: Devices
    missing: bool
    truncated: bool = False

    @property
    def loop(self) -> Loop:
        mesh = self.devices.mesh
        axis, devices = (None, 1) if mesh is None else (AXIS, mesh.size)
        return Loop(self.trainer, self.members * self.restarts, axis, devices, self.missing, self.truncated)

    def map_fits(
        self, function: Callable[[Any, Any, Any], Any], own: Any, rows: Any = (), shared: Any = ()
    ) -> Any:
        """``function(own, rows, shared)`` for each fit, on each device."""

        def on_device(own: Any, rows: Any, shared: Any) -> Any:
            def for_member(own: Any, rows: Any) -> Any:
                return _map(lambda own: function(own, rows, shared), self.restarts)(own)

            return _map(for_member, self.members)(own, rows)

        if self.devices.mesh is None:
            return on_device(own, rows, shared)
        whole = PartitionSpec()
        # Unchecked, a gradient in `measure` is that of the device's own rows, and the loop's psum adds them.
        return jax.shard_map(
            on_device, mesh=self.devices.mesh, in_specs=(whole, ROWS, whole), out_specs=whole, check_vma=False
        )(own, rows, shared)


def _map(function: Callable[..., Any], size: int) -> Callable[..., Any]:
    """``vmap``, except for a batch of one, whose loops and branches stay real ones."""
    if size > 1:
        return jax.vmap(function)
    return lambda *args: jax.tree.map(lambda leaf: leaf[None], function(*jax.tree.map(lambda a: a[0], args)))


@compiled("layout", effort="usual")
def begin(keys: Array, starts: GMM, settings: Settings, *, layout: Layout) -> LoopState:
    settings = jax.tree.map(lambda leaf: leaf[:, None].repeat(layout.restarts, 1), settings)
    return layout.map_fits(lambda own, *_: layout.loop.init(*own), (keys, starts, settings))


@compiled("layout", effort="usual")
def advance(
    fits: LoopState, x: Array, weights: Array, passes: Any, *, layout: Layout
) -> tuple[LoopState, Array]:
    """Several passes over rows in memory, and their likelihoods. A lone member's rows need no axis for it."""
    x, weights = (x, weights) if x.ndim == 3 else (x[None], weights[None])

    def for_fit(fit: LoopState, rows: tuple[Array, Array], passes: Array) -> tuple[LoopState, Array]:
        return layout.loop.run(fit, *rows, passes, MOST_PASSES)

    return layout.map_fits(for_fit, fits, (x, weights), passes)


@compiled("layout", effort="usual")
def open_pass(fits: LoopState, *, layout: Layout) -> tuple[GMM, Any]:
    """For a stream: the models that the pass measures, and their sums so far."""

    def for_fit(fit: LoopState, *_: Any) -> tuple[GMM, Any]:
        models = layout.loop.models(fit.trainer_state, fit.settings)
        x = models.means[0]
        shapes = jax.eval_shape(lambda: Loop(layout.trainer).accumulate(fit, models, x, x[:, 0]))
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        return models, (zeros, zeros)

    return layout.map_fits(for_fit, fits)


@compiled("layout", effort="usual")
def add_block(fits: LoopState, tally: Any, x: Array, weights: Array, *, layout: Layout) -> Any:
    def for_fit(own: Any, rows: Any, _: Any) -> Any:
        fit, (models, running) = own
        return models, compensated_add(running, layout.loop.accumulate(fit, models, *rows))

    return layout.map_fits(for_fit, (fits, tally), (x, weights))


@compiled("layout", effort="usual")
def close_pass(fits: LoopState, tally: Any, sample: Any, *, layout: Layout) -> tuple[LoopState, Array]:
    """``sample`` has the rows and weights for a trainer's minibatches, and is otherwise empty."""

    def for_fit(own: Any, rows: Any, _: Any) -> tuple[LoopState, Array]:
        fit, (models, running) = own
        state = layout.loop.epoch(fit, *rows) if rows else fit.trainer_state
        concluded, likelihood = layout.loop.update(fit, models, state, running[0])
        return choose(fit.status.running, concluded, fit), likelihood[None]

    return layout.map_fits(for_fit, (fits, tally), sample)
