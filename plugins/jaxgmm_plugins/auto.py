"""The default trainer: EM, and then shrinkage where the rows are too few."""

from dataclasses import dataclass
from typing import Any

from jax import Array

import jaxgmm
from jaxgmm_plugins.em import EM


@dataclass(frozen=True)
class Auto(EM):
    """EM, after which a covariance matrix with fewer than five rows a column is shrunk towards its diagonal.

    Shrinking at every step would cost a small component more than a large one, and so drain it of its rows.
    ``result.regularised`` says which components were shrunk.
    """

    eager = True
    any_columns = True

    def undetermined(self, model: jaxgmm.GMM, rows: Any) -> Array | None:
        return jaxgmm.undetermined(model, rows)

    def finish(self, key: Array, state: Any, stats: jaxgmm.Stats) -> jaxgmm.GMM:
        return self.update(key, jaxgmm.shrink(stats))


@jaxgmm.hookimpl
def register_trainers(register: jaxgmm.Register) -> None:
    register("auto", Auto)
