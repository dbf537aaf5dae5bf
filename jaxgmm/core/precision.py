"""Full-precision products on every device, and float64 models that stay float64."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxgmm.core.model import GMM

P = ParamSpec("P")
R = TypeVar("R")

# By default a float32 product runs in TF32 on a GPU and in bfloat16 on a TPU.
matmul = partial(jnp.matmul, precision="highest")
einsum = partial(jnp.einsum, precision="highest")


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _holds_float64_model(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], GMM) and any(map(_holds_float64_model, value))
    model = (
        value if isinstance(value, GMM) else vars(value).get("model") if hasattr(value, "counts") else None
    )
    return isinstance(model, GMM) and model.dtype == np.float64


def keeps_float64(function: Callable[P, R]) -> Callable[P, R]:
    """With x64 off, JAX would narrow a float64 model silently: use x64 for the call, and return NumPy."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if jax.enable_x64.value or not any(map(_holds_float64_model, (*args, *kwargs.values()))):
            return function(*args, **kwargs)
        if is_traced((args, kwargs)):
            raise ValueError(
                "this model is float64, but JAX is tracing in 32 bits: "
                "run it inside `with jax.enable_x64(True)`, or narrow it with model.astype('float32')"
            )
        with jax.enable_x64(True):
            return jax.device_get(function(*args, **kwargs))

    return wrapper


def jitted(*static: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """``jax.jit`` with these static arguments, for a public function of a model."""
    return lambda function: keeps_float64(jax.jit(function, static_argnames=static))
