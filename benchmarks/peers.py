"""The same work in other libraries, where they are installed."""

import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import jax
import numpy as np

import jaxgmm

HAS_SKLEARN, HAS_GMMX = (find_spec(name) is not None for name in ("sklearn", "gmmx"))
GMMX_MOST_NUMBERS = 5e8  # it holds rows x components x columns at once


def sklearn_mixture(k: int, covariance: str = "diag", **options: Any) -> Any:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    warnings.simplefilter("ignore", ConvergenceWarning)
    return GaussianMixture(k, covariance_type=covariance, **{"random_state": 0} | options)


def sklearn_steps(x: np.ndarray, start: jaxgmm.GMM) -> Callable[[int], Any]:
    """A function that runs so many EM steps from ``start``, in ``x``'s dtype."""
    full = start.covariance == "full"
    weights = np.asarray(start.weights, np.float64)
    precisions = 1 / np.asarray(start.variances)
    if full:
        precisions = np.linalg.inv(np.asarray(jaxgmm.covariances(start), np.float64))
        precisions = ((precisions + precisions.mT) / 2).astype(x.dtype)
    options = {
        "weights_init": weights / weights.sum(),
        "means_init": np.asarray(start.means),
        "precisions_init": precisions,
        "init_params": "random_from_data",
        "reg_covar": 1e-2,  # at its default, float32 fits of real speech stop with an error
        "tol": 0,
    }
    options["weights_init"] = options["weights_init"].astype(x.dtype)
    return lambda steps: sklearn_mixture(len(weights), start.covariance, max_iter=steps, **options).fit(x)


def gmmx_steps(x: np.ndarray, start: jaxgmm.GMM) -> Callable[[int], Any]:
    from gmmx import EMFitter, GaussianMixtureModelJax

    model = GaussianMixtureModelJax.from_squeezed(
        means=start.means, covariances=start.variances, weights=start.weights, covariance_type="diag"
    )
    rows = jax.device_put(x)

    def run(steps: int) -> Any:
        result = EMFitter(max_iter=steps, tol=0.0, reg_covar=1e-2).fit(rows, model)
        if int(result.n_iter) != steps:
            raise RuntimeError(f"gmmx stopped after {result.n_iter} of {steps} steps")
        return result

    return run
