"""Calling a pure function: eagerly where that is quicker than compiling it, and else from a bounded cache."""

import itertools
import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, Literal, ParamSpec, TypeVar

import jax
import jaxlib
import numpy as np
from jax._src.xla_bridge import backends_are_initialized

from jaxgmm.core.backend import ON_HOST, is_traced

P = ParamSpec("P")
R = TypeVar("R")
Effort = Literal["least", "usual"] | None

MOST_PROGRAMS = 48  # each keeps some megabytes and a hundred memory mappings, of which Linux allows 65,530
# JAX also keeps its own functions' traces for every shape, and frees those only together with all else.
EVICTIONS_BETWEEN_CLEARINGS = 200
MOST_EAGER_NUMBERS = 2**22
NARROWED = (
    "this model is float64, but JAX is working in 32 bits: "
    "run it inside `with jax.enable_x64(True)`, or narrow it with model.astype('float32')"
)

_programs: OrderedDict[Any, Any] = OrderedDict()
_lock, _evictions = threading.Lock(), itertools.count(1)
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = _forked or backends_are_initialized()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def is_forked() -> bool:
    """Whether this process was forked after JAX had started, and so lacks the threads that JAX waits for."""
    return _forked


def refuse_if_forked() -> None:
    if _forked:
        raise RuntimeError(
            "this job needs JAX, which would hang in a process that was forked after it had started; "
            'start the workers with multiprocessing.get_context("spawn")'
        )


def platform() -> str:
    """That of JAX's default device."""
    device = jax.default_device.value
    return jax.default_backend() if device is None else str(getattr(device, "platform", device))


def on_cpu() -> bool:
    return platform() == "cpu"


def _as_numpy(leaf: Any) -> Any:
    return np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf


def to_host(tree: Any) -> Any:
    return jax.tree.map(_as_numpy, tree)


def to_device(tree: Any) -> Any:
    """Arrays for the caller. They stay in NumPy where JAX would narrow them, or hang."""
    narrowed = not jax.enable_x64.value and any(leaf.dtype == np.float64 for leaf in jax.tree.leaves(tree))
    return jax.tree.map(_read_only, tree) if _forked or narrowed else jax.device_put(tree)


def _read_only(array: Any) -> np.ndarray:
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def _cpu_options(quick: bool) -> dict[str, Any]:
    options: dict[str, Any] = {"xla_backend_optimization_level": 1} if quick else {}
    # These emitters take half as long again to compile the same loops. Later releases refuse the option.
    if jaxlib.__version__.startswith("0.10."):
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def compiled(*static: str, effort: Effort = None) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """``jax.jit``, except that the programs used least lately are freed. Pass static arguments by keyword.

    An ``effort`` sets a CPU's compiler options, which a call inside another trace cannot have. "least" is for
    a program that would otherwise take far longer to compile than to run.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        inner = jax.jit(function, static_argnames=static)

        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            refuse_if_forked()
            fixed = tuple((name, kwargs.pop(name)) for name in static if name in kwargs)
            leaves, structure = jax.tree.flatten((args, kwargs))
            if is_traced(leaves):
                return inner(*args, **kwargs, **dict(fixed))
            shapes = tuple((np.shape(leaf), getattr(leaf, "dtype", None)) for leaf in leaves)
            return _program(function, fixed, structure, shapes, effort if on_cpu() else None)(*args, **kwargs)

        return call

    return decorate


def _program(function: Any, fixed: Any, structure: Any, shapes: Any, effort: Effort) -> Any:
    key = function, fixed, structure, shapes, effort
    with _lock:
        if key not in _programs:
            options = effort and _cpu_options(effort == "least")
            _programs[key] = jax.jit(partial(function, **dict(fixed)), compiler_options=options)
            if len(_programs) > MOST_PROGRAMS:
                _programs.popitem(last=False)[1].clear_cache()
                if next(_evictions) % EVICTIONS_BETWEEN_CLEARINGS == 0:
                    jax.clear_caches()
        _programs.move_to_end(key)
        return _programs[key]


def _holds_float64_model(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and hasattr(value[0], "covariance") and any(map(_holds_float64_model, value))
    model = vars(value).get("model") if hasattr(type(value), "widened") else value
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
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            eager = all(isinstance(leaf, (*ON_HOST, str)) for leaf in jax.tree.leaves((args, kwargs)))
            return eagerly(*args, **kwargs) if eager else on_jax_arrays(*args, **kwargs)

        return call

    return decorate


def runs_on_host(tree: Any) -> bool:
    """Whether its JAX arrays are concrete, small and on a CPU, so that work on them is quickest in NumPy."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    if is_traced(arrays):
        return False
    near = all(array.is_fully_addressable and array.sharding.num_devices == 1 for array in arrays)
    return _forked or (near and sum(array.size for array in arrays) <= MOST_EAGER_NUMBERS and on_cpu())
