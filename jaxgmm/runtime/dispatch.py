"""The boundary between a caller's arrays and the pure functions: which route runs, and in which dtype."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from jaxgmm.runtime import platforms
from jaxgmm.runtime.arrays import ON_HOST, is_traced
from jaxgmm.runtime.compilation import compiled
from jaxgmm.runtime.platforms import is_forked, refuse_if_forked
from jaxgmm.runtime.routes import runs_on_host

P = ParamSpec("P")
R = TypeVar("R")

NARROWED = (
    "this model is float64, but JAX is working in 32 bits: "
    "run it inside `with jax.enable_x64(True)`, or narrow it with model.astype('float32')"
)


def _as_numpy(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf
    if is_forked() and any(device.platform != "cpu" for device in leaf.devices()):
        refuse_if_forked()  # the accelerator's driver does not survive a fork either
    return np.asarray(leaf)


def to_host(tree: Any) -> Any:
    return jax.tree.map(_as_numpy, tree)


def to_device(tree: Any) -> Any:
    """Arrays for the caller: NumPy's where JAX would narrow them or hang. Float64 stays off a TPU."""
    is_wide = any(leaf.dtype == np.float64 for leaf in jax.tree.leaves(tree))
    if is_forked() or (is_wide and not jax.enable_x64.value):
        return jax.tree.map(_read_only, tree)
    lacks_float64 = is_wide and platforms.platform() == "tpu"
    return jax.device_put(tree, jax.local_devices(backend="cpu")[0] if lacks_float64 else None)


def _read_only(array: Any) -> np.ndarray:
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def _holds_float64_model(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and hasattr(value[0], "covariance") and any(map(_holds_float64_model, value))
    model = vars(value).get("model") if hasattr(type(value), "with_prior") else value
    return hasattr(type(model), "family") and model.dtype == np.float64


def keeps_float64(function: Callable[P, R]) -> Callable[P, R]:
    """With x64 off, JAX would narrow a float64 model silently: use x64 for the call, and return NumPy."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if jax.enable_x64.value or not any(map(_holds_float64_model, (*args, *kwargs.values()))):
            return function(*args, **kwargs)
        if is_traced((args, kwargs)):
            raise ValueError(NARROWED)
        with jax.enable_x64(True):
            return to_host(function(*args, **kwargs))

    return wrapper


def jitted(*static: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """For a public function of models: NumPy in gives NumPy out, and small JAX arrays compile nothing."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        eagerly, program = np.errstate(all="ignore")(function), compiled(*static)(function)

        @keeps_float64
        def on_jax_arrays(*args: Any, **kwargs: Any) -> R:
            if not runs_on_host((args, kwargs)):
                return program(*args, **kwargs)
            args, kwargs = to_host((args, kwargs))
            return to_device(eagerly(*args, **kwargs))

        @wraps(function)
        def dispatched(*args: P.args, **kwargs: P.kwargs) -> R:
            eager = all(isinstance(leaf, (*ON_HOST, str)) for leaf in jax.tree.leaves((args, kwargs)))
            return eagerly(*args, **kwargs) if eager else on_jax_arrays(*args, **kwargs)

        return dispatched

    return decorate


def call(function: Callable[..., R], compiles: bool, *arrays: Any, **static: Any) -> R:
    """A pure function, compiled or eagerly. Its keyword arguments must be hashable."""
    if compiles:
        return _call_compiled(*arrays, function=function, static=tuple(static.items()))
    with np.errstate(all="ignore"):
        return function(*arrays, **static)


@compiled("function", "static")
def _call_compiled(*arrays: Any, function: Callable[..., Any], static: tuple[Any, ...]) -> Any:
    return function(*arrays, **dict(static))
