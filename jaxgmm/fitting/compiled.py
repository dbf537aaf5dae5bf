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

from jaxgmm.core.blocks import choose, compensated_add
from jaxgmm.core.model import GMM
from jaxgmm.fitting.compiler import top_level
from jaxgmm.fitting.hosts import AXIS, ROWS, Cluster
from jaxgmm.fitting.loop import Fit, Loop
from jaxgmm.fitting.stopping import Settings
from jaxgmm.protocols import Trainer

MOST_PASSES = 256  # in one call


@dataclass(frozen=True)
class Batch:
    trainer: Trainer
    members: int
    restarts: int
    cluster: Cluster

    @property
    def loop(self) -> Loop:
        mesh = self.cluster.mesh
        copies = self.members * self.restarts
        return Loop(self.trainer, copies) if mesh is None else Loop(self.trainer, copies, AXIS, mesh.size)

    def spread(
        self, function: Callable[[Any, Any, Any], Any], own: Any, rows: Any = (), shared: Any = ()
    ) -> Any:
        """``function(own, rows, shared)`` for each fit, on each device."""

        def on_device(own: Any, rows: Any, shared: Any) -> Any:
            def for_member(own: Any, rows: Any) -> Any:
                return _map(lambda own: function(own, rows, shared), self.restarts)(own)

            return _map(for_member, self.members)(own, rows)

        if self.cluster.mesh is None:
            return on_device(own, rows, shared)
        whole = PartitionSpec()
        # Unchecked, a gradient in `measure` is that of the device's own rows, and the loop's psum adds them.
        return jax.shard_map(
            on_device, mesh=self.cluster.mesh, in_specs=(whole, ROWS, whole), out_specs=whole, check_vma=False
        )(own, rows, shared)


def _map(function: Callable[..., Any], size: int) -> Callable[..., Any]:
    """``vmap``, except for a batch of one, whose loops and branches stay real ones."""
    if size > 1:
        return jax.vmap(function)
    return lambda *args: jax.tree.map(lambda leaf: leaf[None], function(*jax.tree.map(lambda a: a[0], args)))


@top_level("batch")
def begin(batch: Batch, keys: Array, starts: GMM, settings: Settings) -> Fit:
    return batch.spread(lambda own, *_: batch.loop.begin(*own), (keys, starts, settings))


@top_level("batch")
def advance(batch: Batch, fits: Fit, x: Array, weights: Array, passes: Array) -> tuple[Fit, Array]:
    """Several passes over rows in memory, and their likelihoods."""

    def for_fit(fit: Fit, rows: tuple[Array, Array], passes: Array) -> tuple[Fit, Array]:
        return batch.loop.advance(fit, *rows, passes, MOST_PASSES)

    return batch.spread(for_fit, fits, (x, weights), passes)


@top_level("batch")
def open_pass(batch: Batch, fits: Fit) -> tuple[GMM, Any, Any]:
    """For a stream: the models that the pass measures, their sums so far, and the state."""

    def for_fit(fit: Fit, *_: Any) -> tuple[GMM, Any, Any]:
        models = batch.loop.models(fit.state, fit.settings)
        x = models.means[0]
        shapes = jax.eval_shape(lambda: Loop(batch.trainer).visit(fit, models, fit.state, 0, x, x[:, 0])[0])
        zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        return models, (zeros, zeros), fit.state

    return batch.spread(for_fit, fits)


@top_level("batch")
def add_block(batch: Batch, fits: Fit, tally: Any, index: Array, x: Array, weights: Array) -> Any:
    def for_fit(own: Any, rows: Any, index: Array) -> Any:
        fit, (models, running, state) = own
        sums, state = batch.loop.visit(fit, models, state, index, *rows)
        return models, compensated_add(running, sums), state

    return batch.spread(for_fit, (fits, tally), (x, weights), index)


@top_level("batch")
def close_pass(batch: Batch, fits: Fit, tally: Any) -> tuple[Fit, Array]:
    def for_fit(own: Any, *_: Any) -> tuple[Fit, Array]:
        fit, (models, running, state) = own
        concluded, likelihood = batch.loop.conclude(fit, models, state, running[0])
        return choose(fit.record.running, concluded, fit), likelihood[None]

    return batch.spread(for_fit, (fits, tally))
