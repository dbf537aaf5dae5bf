"""Minibatch gradient ascent with any optax optimiser."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import jaxgmm
from jaxgmm import GMM
from jaxgmm_plugins._axes import as_stack
from jaxgmm_plugins._options import at_least


class GradientState(NamedTuple):
    """The current model, as a displacement from the initial one, and the optimiser's state."""

    initial_model: GMM
    displacements: dict[str, Array]  # unconstrained and free of units; see `_displaced`
    origin: Array  # the value of the optimiser's parameters at zero displacement
    optimiser_state: Any
    num_updates: Array


@dataclass(frozen=True)
class Gradient(jaxgmm.Trainer):
    r"""Minibatch gradient ascent on the log-likelihood, with any optax optimiser.

    A step is one epoch. By Fisher's identity, the gradient is that of EM's expected complete-data
    log-likelihood :math:`Q`:

    .. math:: \nabla \log p(X \mid \theta) = \nabla_{\theta'} Q(\theta' \mid \theta) |_{\theta' = \theta}.

    It therefore comes from the E-step's sufficient statistics, and costs no backward pass over the rows.
    Parameters are displacements from the initial model, in units of its standard deviations, so one learning
    rate suits data in any units.

    Attributes:
        optimiser: an optax factory, such as ``optax.adam``, or its name. Not an instance: those never
            compare equal, and each would compile afresh.
        learning_rate: passed to the factory; a number or an optax schedule.
        options: further arguments for the factory, as a dict.
        batch_rows: the minibatch size, or None for all the rows.
        half_life: the number of updates :math:`h` after which the step size has halved. Update :math:`t` is
            scaled by :math:`(1 + 3 t / h)^{-1/2}`, so that the minibatches' noise dies down.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> x = np.concatenate([rng.normal(0, 1, (100, 2)), rng.normal(10, 1, (300, 2))])
        >>> trainer = jaxgmm.trainer("gradient", optimiser="adam", learning_rate=0.02)
        >>> model = jaxgmm.fit(x, 2, trainer, max_steps=20).model
        >>> np.allclose(np.sort(model.means[:, 0]), [0, 10], atol=0.5)
        True

    References:
        Salakhutdinov, Roweis and Ghahramani, "Optimization with EM and expectation-conjugate-gradient", 2003.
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
        at_least(self, half_life=1.0)
        if self.batch_rows is not None:
            at_least(self, batch_rows=1)
        self._build_optimiser()  # so that bad options fail now, and not in a fit

    def _build_optimiser(self) -> Any:
        import optax  # slow to import, and no other trainer needs it

        factory = getattr(optax, self.optimiser, None) if isinstance(self.optimiser, str) else self.optimiser
        if not callable(factory):
            raise ValueError(
                f"optimiser must be an optax factory, such as optax.adam, or its name; got {self.optimiser!r}"
            )
        try:
            optimiser = factory(learning_rate=self.learning_rate, **dict(self.options))
            return optax.with_extra_args_support(optimiser)
        except TypeError as error:
            name = getattr(factory, "__name__", factory)
            raise ValueError(
                f"the optimiser {name} must take learning_rate and these options: {error}"
            ) from None

    def _optimiser_step(self, state: Any, parameters: Any, loss: Callable[[Any], Array]) -> tuple[Any, Any]:
        """The optimiser's updates to the parameters, and its next state."""
        value, gradient = jax.value_and_grad(loss)(parameters)
        # optax mixes its step counts with floats.
        with jax.default_matmul_precision("highest"), jax.numpy_dtype_promotion("standard"):
            optimiser = self._build_optimiser()
            return optimiser.update(gradient, state, parameters, value=value, grad=gradient, value_fn=loss)

    def _origin(self, dtype: Any) -> Array:
        """Where the optimiser's parameters begin: 0, or 1 if its steps are in proportion to their size.

        Such an optimiser, LARS for one, would never leave zero. A step on a toy quadratic tells which it is.
        """
        probe = replace(self, learning_rate=0.05) if callable(self.learning_rate) else self

        def first_step_size(magnitude: Array) -> Array:
            def loss(parameters: Array) -> Array:
                return ((parameters - magnitude - 1) ** 2).sum()

            parameters = jnp.full((2, 2), magnitude)
            optimiser_state = probe._build_optimiser().init(parameters)
            updates, _ = probe._optimiser_step(optimiser_state, parameters, loss)
            return jnp.abs(updates).max()

        from_small, from_large = jax.lax.map(first_step_size, jnp.array([1e-3, 1], dtype))
        return (from_large > 100 * from_small).astype(dtype)

    def init(self, key: Array, starts: GMM) -> GradientState:
        model = jaxgmm.reseed(starts[0])
        displacements = _zero_displacements(model)
        origin = self._origin(model.dtype)
        parameters = _add_scalar(displacements, origin)
        return GradientState(
            initial_model=model,
            displacements=displacements,
            origin=origin,
            optimiser_state=self._build_optimiser().init(parameters),
            num_updates=jnp.int32(0),
        )

    def models(self, state: GradientState) -> GMM:
        return _displaced(state.initial_model, state.displacements)[None]

    def objective(self, state: GradientState, stats: jaxgmm.Stats) -> Array:
        return stats.log_likelihood

    def finish(self, key: Array, state: GradientState, stats: jaxgmm.Stats) -> GMM:
        return jaxgmm.m_step(stats)

    def step(self, key: Array, state: GradientState, stats: jaxgmm.Stats, measured: None) -> GradientState:
        unstacked = jax.tree.map(lambda leaf: leaf[0], stats)
        floor = unstacked.floor
        if not unstacked.model.is_diagonal:
            unstacked = unstacked.above_floor()
        elif unstacked.column_floor is not None:
            floor = jnp.maximum(unstacked.floor[None], unstacked.column_floor)

        def loss(parameters: dict[str, Array]) -> Array:
            displacements = _add_scalar(parameters, -state.origin)
            model = _displaced(state.initial_model, displacements)
            return -jaxgmm.expected_log_likelihood(unstacked, jaxgmm.clamp(model, floor))

        parameters = _add_scalar(state.displacements, state.origin)
        updates, optimiser_state = self._optimiser_step(state.optimiser_state, parameters, loss)
        decay = jax.lax.rsqrt(1 + 3 * state.num_updates.astype(state.origin.dtype) / self.half_life)
        displacements = jax.tree.map(lambda old, update: old + decay * update, state.displacements, updates)
        return state._replace(
            displacements=displacements, optimiser_state=optimiser_state, num_updates=state.num_updates + 1
        )


def _add_scalar(arrays: dict[str, Array], scalar: Array) -> dict[str, Array]:
    return {name: array + scalar for name, array in arrays.items()}


def _zero_displacements(model: GMM) -> dict[str, Array]:
    """Zeros for the parameters that the family fits. Variances that it ties have one entry between them."""
    k, dims = model.means.shape
    variance_shapes = {"column": (k, 1), "component": (1, dims), None: (k, dims)}
    shapes = {"weights": (k,), "means": (k, dims), "variances": variance_shapes[model.family.equal_over]}
    if model.axes is not None and model.family.fits_axes:
        shapes["axes"] = model.axes.shape
    if model.loadings is not None:
        shapes["loadings"] = model.loadings.shape
    return {name: jnp.zeros(shape, model.dtype) for name, shape in shapes.items()}


def _displaced(model: GMM, displacements: dict[str, Array]) -> GMM:
    """The model with its log-weights, standardised means, log-variances, and axes or loadings displaced."""
    stds = jnp.sqrt(model.variances)
    mean_offsets = displacements["means"] * stds
    axes = model.axes
    if axes is not None:
        to_data_coordinates = as_stack(jnp.linalg.inv(axes))
        mean_offsets = jnp.matmul(mean_offsets[:, None, :], to_data_coordinates, precision="highest")[:, 0]
        if "axes" in displacements:
            transform = _rotated_axes if model.family.orthogonal else _sheared_axes
            axes = transform(axes, displacements["axes"], stds, model.family.own_axes)
    loadings = model.loadings
    if loadings is not None:
        loadings = loadings + displacements["loadings"] * stds[..., None]
    return model.replace(
        loadings=loadings,
        weights=jax.nn.softmax(jnp.log(model.weights) + displacements["weights"]),
        means=model.means + mean_offsets,
        variances=model.variances * jnp.exp(displacements["variances"]),
        axes=axes,
    )


def _rotated_axes(axes: Array, displacement: Array, stds: Array, own_axes: bool) -> Array:
    """The axes times the Cayley transform of a skew-symmetric matrix, which keeps them orthogonal."""
    # The more two axes' standard deviations differ, the more a rotation in their plane moves the likelihood.
    std_ratios = stds[:, None, :] / stds[:, :, None]
    angle_scales = 1 / jnp.maximum(std_ratios, 1 / std_ratios)
    if not own_axes:
        angle_scales = angle_scales.min(0)
    half_angles = jnp.triu(displacement * angle_scales, 1) / 2
    identity = jnp.broadcast_to(jnp.eye(half_angles.shape[-1], dtype=half_angles.dtype), half_angles.shape)
    rotation = 2 * jnp.linalg.inv(identity - half_angles + half_angles.mT) - identity
    return jnp.matmul(axes, rotation, precision="highest")


def _sheared_axes(axes: Array, displacement: Array, stds: Array, own_axes: bool) -> Array:
    """The axes times a unit upper-triangular matrix, which keeps their determinant."""
    scales = stds if own_axes else stds[0]
    shear = jnp.triu(displacement, 1) * scales[..., None, :] / scales[..., :, None]
    return axes + jnp.matmul(axes, shear, precision="highest")


@jaxgmm.hookimpl
def register_trainers(register: jaxgmm.Register) -> None:
    register("gradient", Gradient)
