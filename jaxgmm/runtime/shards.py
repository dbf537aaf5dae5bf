"""Passes over rows that a caller has spread over a mesh: each device works on those that it holds."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array, lax
from jax.sharding import AxisType, PartitionSpec

T = TypeVar("T")


def _row_axes(x: Array) -> tuple[Any, tuple[str, ...]]:
    """The mesh, and its axes that share the rows. A type does not show the use of Auto axes, so all count."""
    if not isinstance(x, jax.core.Tracer):
        return None, ()
    sharding = jax.typeof(x).sharding
    mesh, first = sharding.mesh, next(iter(sharding.spec), None)
    stated = () if first is None else (first,) if isinstance(first, str) else tuple(first)
    axes = stated + tuple(
        name for name, kind in zip(mesh.axis_names, mesh.axis_types, strict=True) if kind == AxisType.Auto
    )
    devices = math.prod(mesh.shape[name] for name in axes)
    return mesh, axes if len(x) % devices == 0 and (stated or devices > 1) else ()


def _on_shards(function: Callable[..., T], out: PartitionSpec, model: Any, *rows: Array) -> T:
    mesh, axes = _row_axes(rows[0])
    specs = (PartitionSpec(), *[PartitionSpec(axes)] * len(rows))
    arguments: Any = (model, *rows)
    if stated := tuple(name for name in axes if name in mesh.explicit_axes):
        placed = [PartitionSpec(), *[PartitionSpec(stated)] * len(rows)]
        arguments = [
            jax.sharding.reshard(a, jax.NamedSharding(mesh, p))
            for a, p in zip(arguments, placed, strict=True)
        ]
    whole = set(mesh.axis_names) - set(mesh.manual_axes)
    return jax.shard_map(
        function, mesh=mesh, in_specs=specs, out_specs=out, axis_names=whole, check_vma=False
    )(*arguments)


def add_shards(sums: Callable[[Any, Array, Array], T], model: Any, x: Array, weights: Array) -> T:
    """``sums(model, x, weights)``, for sums over rows."""
    if not (axes := _row_axes(x)[1]):
        return sums(model, x, weights)
    return _on_shards(lambda *own: lax.psum(sums(*own), axes), PartitionSpec(), model, x, weights)


def map_shards(function: Callable[[Any, Array], Array], model: Any, x: Array) -> Array:
    """``function(model, x)``, for one whose result has the rows after any axes of a stack."""
    if not (axes := _row_axes(x)[1]):
        return function(model, x)
    return _on_shards(function, PartitionSpec(*[None] * (model.weights.ndim - 1), axes), model, x)
