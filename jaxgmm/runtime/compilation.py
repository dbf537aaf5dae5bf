"""``jax.jit`` with a bounded cache of programs."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, Literal, ParamSpec, TypeVar

import jax
import jaxlib
import numpy as np

from jaxgmm.runtime.arrays import is_traced
from jaxgmm.runtime.platforms import on_cpu, refuse_if_forked

P = ParamSpec("P")
R = TypeVar("R")
Effort = Literal["least", "usual"] | None

MOST_PROGRAMS = 48  # each keeps some megabytes and a hundred memory mappings, of which Linux allows 65,530

_programs: OrderedDict[Any, Any] = OrderedDict()
_lock = threading.Lock()


def _cpu_options(quick: bool) -> dict[str, Any]:
    options: dict[str, Any] = {"xla_backend_optimization_level": 1} if quick else {}
    # These emitters take half as long again to compile the same loops. Later releases refuse the option.
    if jaxlib.__version__.startswith("0.10."):
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def compiled(*static: str, effort: Effort = None) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """A decorator like ``jax.jit``, with a bounded cache of programs.

    All decorated functions share the cache, and the least recently used program is freed when it is full. A
    decorated function always compiles, even for NumPy arrays. It raises ``RuntimeError`` where
    :func:`is_forked` is true.

    Args:
        *static: the names of the static arguments. They must be hashable, and passed by keyword.
        effort: the compiler's options on a CPU. "least" optimises less, for a program that would take far
            longer to compile than to run. "usual" optimises fully, with the quicker code generator where
            jaxlib has a choice. None keeps JAX's options, as does any call with traced arguments.

    Returns:
        The decorator.

    Example:
        >>> @jaxgmm.backend.compiled("power")
        ... def moment(x, power):
        ...     return (x**power).mean()
        >>> float(moment(np.array([1.0, 3.0]), power=2))
        5.0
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
        _programs.move_to_end(key)
        return _programs[key]
