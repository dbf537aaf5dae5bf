"""Compiler settings for the programs that a fit calls from the host."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import jax
import jaxlib


def _cpu_options(quick: bool) -> dict[str, Any]:
    options: dict[str, Any] = {"xla_backend_optimization_level": 1} if quick else {}
    # These emitters take half as long again to compile the same loops. Later releases refuse the option.
    if jaxlib.__version__.startswith("0.10."):
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def top_level(*static: str, quick: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """``jax.jit`` for a function that is never called inside another trace, as compiler options require.

    ``quick`` is for a program that would otherwise take far longer to compile than to run.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @cache
        def jitted() -> Callable[..., Any]:  # on first use, since asking for the backend starts it
            options = _cpu_options(quick) if jax.default_backend() == "cpu" else None
            return jax.jit(function, static_argnames=static, compiler_options=options)

        return wraps(function)(lambda *arguments: jitted()(*arguments))

    return decorate
