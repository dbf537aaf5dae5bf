"""The default trainer: EM, and then shrinkage where the rows are too few."""

from dataclasses import dataclass
from typing import Any

from jax import Array

import jaxgmm
from jaxgmm_plugins.em import EM


@dataclass(frozen=True)
class Auto(EM):
    r"""EM, followed by shrinkage of the covariance matrices that have too few rows.

    A covariance matrix :math:`S` estimated from fewer than five rows a column becomes

    .. math:: (1 - \rho) S + \rho \operatorname{diag}(S),

    with the intensity :math:`\rho` chosen by cross-validation (see ``jaxgmm.shrink``).
    ``result.regularised`` says which components were shrunk.

    Shrinkage comes once, after EM. At every step it would cost a small component more likelihood than a
    large one, and so drain it of its rows.

    Attributes:
        accelerate: whether the loop extrapolates along EM's path, as for ``em``.

    Example:
        Twelve rows are too few for a full covariance matrix of six columns.

        >>> x = np.random.default_rng(0).normal(size=(12, 6))
        >>> result = jaxgmm.fit(x, 1, trainer="auto", covariance="full")
        >>> bool(np.any(result.regularised))
        True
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
