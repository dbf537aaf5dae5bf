"""For plugins that set ``eager = True``: operations that run on JAX and NumPy arrays alike."""

from jaxgmm.core.e_step import paired_e_step
from jaxgmm.runtime.arrays import (
    choose,
    cond,
    fori_loop,
    map,
    matmul,
    namespace,
    segment_sum,
    set_at,
    top_k,
    vmap,
    while_loop,
)
from jaxgmm.runtime.compilation import compiled
from jaxgmm.runtime.linalg import cholesky, eigh, inverse, solve_lower
from jaxgmm.runtime.platforms import is_forked
from jaxgmm.runtime.random import normal, split, uniform

__all__ = [
    "cholesky",
    "choose",
    "compiled",
    "cond",
    "eigh",
    "fori_loop",
    "inverse",
    "is_forked",
    "map",
    "matmul",
    "namespace",
    "normal",
    "paired_e_step",
    "segment_sum",
    "set_at",
    "solve_lower",
    "split",
    "top_k",
    "uniform",
    "vmap",
    "while_loop",
]
