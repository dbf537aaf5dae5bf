"""The same work in other libraries, where they are installed."""

import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import jax
import numpy as np

import jaxgmm

HAS_SKLEARN, HAS_GMMX, HAS_TORCHGMM = (
    find_spec(name) is not None for name in ("sklearn", "gmmx", "torchgmm")
)
GMMX_MOST_NUMBERS, GMMX_MOST_ON_ACCELERATOR = 5e8, 1e10  # it holds rows x components x columns at once


def sklearn_mixture(n_components: int, covariance_type: str = "diag", **options: Any) -> Any:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    warnings.simplefilter("ignore", ConvergenceWarning)
    return GaussianMixture(n_components, covariance_type=covariance_type, **{"random_state": 0} | options)


def estimator_options(start: jaxgmm.GMM, dtype: Any) -> dict[str, Any]:
    """What makes either estimator run plain EM steps from ``start``."""
    weights, precisions = np.asarray(start.weights, np.float64), 1 / np.asarray(start.variances)
    if start.covariance == "full":
        precisions = np.linalg.inv(np.asarray(jaxgmm.covariances(start), np.float64))
        precisions = (precisions + precisions.mT) / 2
    return {
        "n_components": len(weights),
        "covariance_type": start.covariance,
        "weights_init": (weights / weights.sum()).astype(dtype),
        "means_init": np.asarray(start.means, dtype),
        "precisions_init": precisions.astype(dtype),
        "init_params": "random_from_data",
        "reg_covar": 1e-2,  # at its default, scikit-learn's float32 fits of real speech stop with an error
        "tol": 0,
    }


def gmmx_steps(x: np.ndarray, start: jaxgmm.GMM) -> Callable[[int], Any]:
    from gmmx import EMFitter, GaussianMixtureModelJax

    covariances = start.variances if start.covariance == "diag" else jaxgmm.covariances(start)
    model = GaussianMixtureModelJax.from_squeezed(
        means=start.means, covariances=covariances, weights=start.weights, covariance_type=start.covariance
    )
    rows = jax.device_put(x)

    def run(steps: int) -> Any:
        result = EMFitter(max_iter=steps, tol=0.0, reg_covar=1e-2).fit(rows, model)
        if int(result.n_iter) != steps:
            raise RuntimeError(f"gmmx stopped after {result.n_iter} of {steps} steps")
        return result

    return run


def torchgmm_steps(x: np.ndarray, start: jaxgmm.GMM) -> Callable[[int], Any]:
    """On a CUDA device."""
    import torch
    from torchgmm.bayes import GaussianMixture

    rows, means = torch.tensor(x, device="cuda"), torch.tensor(np.asarray(start.means))

    def run(steps: int) -> Any:
        mixture = GaussianMixture(
            start.num_components,
            covariance_type=start.covariance,
            init_means=means,
            convergence_tolerance=0,
            covariance_regularization=1e-2,
            batch_size=-(-len(x) // 2),  # with one batch, it makes two passes a step
            trainer_params={"max_epochs": steps, "accelerator": "gpu", "enable_progress_bar": False},
        ).fit(rows)
        if mixture.num_iter_ != steps:
            raise RuntimeError(f"torchgmm stopped after {mixture.num_iter_} of {steps} steps")
        return mixture.nll_

    return run
