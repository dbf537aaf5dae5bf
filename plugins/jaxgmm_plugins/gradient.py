"""Minibatch gradient ascent with any optax optimiser."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import jaxgmm
from jaxgmm import GMM
from jaxgmm_plugins._options import at_least


class Descent(NamedTuple):
    origin: GMM
    moves: dict[str, Array]  # from the origin, free of units
    offset: Array  # added to the moves to make the optimiser's parameters
    optimiser: Any
    updates: Array


@dataclass(frozen=True)
class Gradient(jaxgmm.Trainer):
    """Follow the gradient of the log-likelihood, a minibatch at a time. A step is one epoch.

    Parameters are measured from the start, in its own deviations, so one learning rate suits any units.
    The gradient comes from the E-step's statistics, and so costs no backward pass over the rows.

    Attributes:
        optimiser: an optax factory, such as ``optax.adam``, or its name. Not an instance: those never
            compare equal, and each would compile afresh.
        learning_rate: passed to the factory; a number or an optax schedule.
        options: further arguments for the factory, as a dict.
        batch_rows: rows in a minibatch, or None for all of them.
        half_life: updates after which the moves are scaled by a half; they go on shrinking as one over
            the square root, so that the minibatches' noise dies down.
    """

    optimiser: str | Callable[..., Any] = "adam"
    learning_rate: float | Callable[..., Any] = 0.05
    options: Any = ()
    batch_rows: int | None = 1024
    half_life: float = 100.0

    any_columns = True
    max_steps = 500
    tolerance = 1e-5
    patience = 20

    def __post_init__(self) -> None:
        if isinstance(self.options, Mapping):
            object.__setattr__(self, "options", tuple(sorted(self.options.items())))
        at_least(self, half_life=1.0, **({} if self.batch_rows is None else {"batch_rows": 1}))
        self._build()

    def _build(self) -> Any:
        import optax  # slow to import, and no other trainer needs it

        factory = getattr(optax, self.optimiser, None) if isinstance(self.optimiser, str) else self.optimiser
        if not callable(factory):
            raise ValueError(
                f"optimiser must be an optax factory, such as optax.adam, or its name; got {self.optimiser!r}"
            )
        try:
            return optax.with_extra_args_support(
                factory(learning_rate=self.learning_rate, **dict(self.options))
            )
        except TypeError as error:
            name = getattr(factory, "__name__", factory)
            raise ValueError(
                f"the optimiser {name} must take learning_rate and these options: {error}"
            ) from None

    def _update(self, state: Any, parameters: Any, loss: Callable[[Any], Array]) -> tuple[Any, Any]:
        value, slope = jax.value_and_grad(loss)(parameters)
        # optax mixes its step counts with floats.
        with jax.default_matmul_precision("highest"), jax.numpy_dtype_promotion("standard"):
            return self._build().update(slope, state, parameters, value=value, grad=slope, value_fn=loss)

    def _offset(self, dtype: Any) -> Array:
        """1 for an optimiser such as lars, whose steps follow the parameters' size and never leave zero."""
        probe = replace(self, learning_rate=0.05) if callable(self.learning_rate) else self

        def first_step(size: Array) -> Array:
            at = jnp.full((2, 2), size)
            return jnp.abs(
                probe._update(probe._build().init(at), at, lambda p: ((p - size - 1) ** 2).sum())[0]
            ).max()

        small, large = jax.lax.map(first_step, jnp.array([1e-3, 1], dtype))
        return (large > 100 * small).astype(dtype)

    def init(self, key: Array, starts: GMM) -> Descent:
        origin = jaxgmm.reseed(starts[0])
        k, dims = origin.means.shape
        shapes = {
            "weights": (k,),
            "means": (k, dims),
            "variances": {"column": (k, 1), "component": (1, dims), None: (k, dims)}[
                origin.family.equal_over
            ],
        }
        if origin.axes is not None and origin.family.fits_axes:
            shapes["axes"] = origin.axes.shape
        moves = {name: jnp.zeros(shape, origin.dtype) for name, shape in shapes.items()}
        offset = self._offset(origin.dtype)
        return Descent(origin, moves, offset, self._build().init(_plus(moves, offset)), jnp.int32(0))

    def models(self, state: Descent) -> GMM:
        return _moved(state.origin, state.moves)[None]

    def objective(self, state: Descent, stats: jaxgmm.Stats) -> Array:
        return stats.log_likelihood

    def finish(self, key: Array, state: Descent, stats: jaxgmm.Stats) -> GMM:
        return jaxgmm.m_step(stats)

    def step(self, key: Array, state: Descent, stats: jaxgmm.Stats, measured: None) -> Descent:
        own = jax.tree.map(lambda leaf: leaf[0], stats)
        floor = own.floor
        if own.model.axes is not None:
            own = own.above_floor()
        elif own.column_floor is not None:
            floor = jnp.maximum(own.floor[None], own.column_floor)

        def loss(parameters: dict[str, Array]) -> Array:
            model = _moved(state.origin, _plus(parameters, -state.offset))
            return -jaxgmm.expected_log_likelihood(own, jaxgmm.clamp(model, floor))

        updates, optimiser = self._update(state.optimiser, _plus(state.moves, state.offset), loss)
        damping = jax.lax.rsqrt(1 + 3 * state.updates.astype(state.offset.dtype) / self.half_life)
        moves = jax.tree.map(lambda move, update: move + damping * update, state.moves, updates)
        return state._replace(moves=moves, optimiser=optimiser, updates=state.updates + 1)


def _plus(moves: dict[str, Array], offset: Array) -> dict[str, Array]:
    return {name: move + offset for name, move in moves.items()}


def _moved(origin: GMM, moves: dict[str, Array]) -> GMM:
    deviations = jnp.sqrt(origin.variances)
    shift, axes = moves["means"] * deviations, origin.axes
    if axes is not None:
        shift = jnp.matmul(
            shift[:, None, :], jnp.linalg.inv(axes).reshape(-1, *axes.shape[-2:]), precision="highest"
        )[:, 0]
    if axes is not None and "axes" in moves and origin.family.orthogonal:
        # A turn shows in the likelihood as much as the two deviations differ.
        ratios = deviations[:, None, :] / deviations[:, :, None]
        reach = 1 / jnp.maximum(ratios, 1 / ratios)
        half = jnp.triu(moves["axes"] * (reach if origin.family.own_axes else reach.min(0)), 1) / 2
        identity = jnp.broadcast_to(jnp.eye(half.shape[-1], dtype=half.dtype), half.shape)
        turn = 2 * jnp.linalg.inv(identity - half + half.mT) - identity  # Cayley's, which is orthogonal
        axes = jnp.matmul(axes, turn, precision="highest")
    elif axes is not None and "axes" in moves:
        scale = deviations if origin.family.own_axes else deviations[0]
        shear = jnp.triu(moves["axes"], 1) * scale[..., None, :] / scale[..., :, None]
        axes = axes + jnp.matmul(axes, shear, precision="highest")
    return origin.replace(
        weights=jax.nn.softmax(jnp.log(origin.weights) + moves["weights"]),
        means=origin.means + shift,
        variances=origin.variances * jnp.exp(moves["variances"]),
        axes=axes,
    )


@jaxgmm.hookimpl
def register_trainers(register: jaxgmm.Register) -> None:
    register("gradient", Gradient)
