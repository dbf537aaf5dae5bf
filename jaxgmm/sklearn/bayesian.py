"""A drop-in replacement for ``sklearn.mixture.BayesianGaussianMixture``."""

import numbers
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.random import RandomState
from sklearn.utils import gen_batches

import jaxgmm
from jaxgmm.sklearn import layout
from jaxgmm.sklearn.base import Mixture, Weights

PRIOR_TYPES = ("dirichlet_process", "dirichlet_distribution")
# scikit-learn's parameter for each option of the trainer.
PRIORS = {
    "concentration": "weight_concentration_prior",
    "mean_rows": "mean_precision_prior",
    "rows": "degrees_of_freedom_prior",
}
# Added to the default scale matrix's diagonal: relative to a column's variance, or in place of none.
RELATIVE_MARGIN, CONSTANT_MARGIN = 1e-9, 2.0**-20
BLOCK_NUMBERS = 2**16  # in float64, small enough to stay in cache


class BayesianGaussianMixture(Mixture):
    """scikit-learn's variational mixture, with its parameters, attributes and methods, fitted by jaxgmm.

    Args:
        n_components: K, the most components. Those that the data does not need are emptied.
        covariance_type: "full", "tied", "diag" or "spherical".
        reg_covar: a number to add to every variance; the default priors then come from the whole table, as
            scikit-learn's do. "auto" adds nothing, and takes their scale from within the clusters.
        tol: the least gain a step. None leaves it to the trainer, which does not take a slow stretch for the
            end.
        max_iter: the most steps. None leaves it to the trainer.
        n_init: the number of restarts.
        init_params: "kmeans" or "k-means++", which are the same here; "lbg"; "random" or "random_from_data".
        random_state: an integer, a NumPy ``RandomState`` or None.
        warm_start: whether ``fit`` goes on from the fitted attributes.
        verbose: whether to show a progress bar.
        verbose_interval: accepted, and unused.
        weight_concentration_prior_type: "dirichlet_process" or "dirichlet_distribution".
        weight_concentration_prior: lower favours fewer components. By default 1 / K.
        mean_precision_prior: the strength of the prior on the means, in rows.
        mean_prior: (D,) where the means are expected.
        degrees_of_freedom_prior: those of the Wishart prior, more than D - 1.
        covariance_prior: its scale matrix: (D, D); or (D,) for "diag", and a number for "spherical".
        prune: whether to try merging components, which the plain updates empty only slowly. A merge is kept
            only if it raises the ELBO. With False, or ``tol=0``, the steps are scikit-learn's.

    Attributes:
        weights_: (K,) the mixing weights.
        means_: (K, D).
        covariances_: (K, D, D); or (D, D), (K, D) or (K,) for a tied, diagonal or spherical family.
        precisions_: their inverses.
        precisions_cholesky_: the Cholesky factors of those.
        converged_: whether the fit converged.
        n_iter_: its steps.
        lower_bound_: the evidence lower bound (ELBO), with the constants that scikit-learn drops.
        weight_concentration_: the parameters of the posterior on the weights.
        mean_precision_: (K,) of the posterior on each mean.
        degrees_of_freedom_: (K,) of the posterior on each precision.

    Example:
        >>> from jaxgmm.sklearn import BayesianGaussianMixture
        >>> X = np.random.default_rng(0).normal(size=(200, 2)) + np.repeat([[0, 0], [8, 8]], 100, axis=0)
        >>> len(set(BayesianGaussianMixture(n_components=5, random_state=0).fit_predict(X)))
        2

    References:
        Blei and Jordan, "Variational inference for Dirichlet process mixtures", 2006.
    """

    _choices: ClassVar = {
        "covariance_type": (*layout.CLASSIC_CODES,),
        "weight_concentration_prior_type": PRIOR_TYPES,
    }

    def __init__(
        self,
        *,
        n_components: int = 1,
        covariance_type: str = "full",
        tol: float | None = None,
        reg_covar: float | str = "auto",
        max_iter: int | None = None,
        n_init: int = 1,
        init_params: str = "kmeans",
        weight_concentration_prior_type: str = "dirichlet_process",
        weight_concentration_prior: float | None = None,
        mean_precision_prior: float | None = None,
        mean_prior: Any = None,
        degrees_of_freedom_prior: float | None = None,
        covariance_prior: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        prune: bool = True,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weight_concentration_prior_type = weight_concentration_prior_type
        self.weight_concentration_prior = weight_concentration_prior
        self.mean_precision_prior = mean_precision_prior
        self.mean_prior = mean_prior
        self.degrees_of_freedom_prior = degrees_of_freedom_prior
        self.covariance_prior = covariance_prior
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval
        self.prune = prune

    def _set_priors(self, mean: np.ndarray, covariance: np.ndarray, degrees: float) -> None:
        """From the parameters, with these as defaults. ``covariance`` is a matrix or its diagonal."""
        dims, family = len(mean), self.covariance_type
        defaults = (1 / self.n_components, 0), (1.0, 0), (degrees, dims - 1)
        for name, (default, bound) in zip(PRIORS.values(), defaults, strict=True):
            value = default if getattr(self, name) is None else getattr(self, name)
            if not (isinstance(value, numbers.Real) and bound < float(value) < np.inf):
                raise ValueError(f"{name} must be a number greater than {bound}; got {value!r}")
            setattr(self, f"{name}_", value)
        variances = covariance.diagonal() if covariance.ndim == 2 else covariance
        covariance = {"diag": variances, "spherical": variances.mean()}.get(family, covariance)
        for name, found in (("mean_prior", mean), ("covariance_prior", covariance)):
            given = found if getattr(self, name) is None else np.array(getattr(self, name), np.float64)
            if np.shape(given) != np.shape(found):
                raise ValueError(f"{name} must have shape {np.shape(found)}; got {np.shape(given)}")
            setattr(self, f"{name}_", given[()])
        layout.checked_roots(np.asarray(self.covariance_prior_), np.ndim(covariance) == 2, "covariance_prior")

    def _trainer(self) -> Any:
        strengths: dict[str, Any] = {
            option: float(getattr(self, f"{name}_")) for option, name in PRIORS.items()
        }
        if self.reg_covar == "auto" and self.mean_precision_prior is None:
            strengths["mean_rows"] = None
        return jaxgmm.trainer(
            "variational",
            process=self.weight_concentration_prior_type == PRIOR_TYPES[0],
            mean=self.mean_prior_,
            scatter=self.covariance_prior_,
            **strengths,
            prune=self.prune,
            widen=self.reg_covar == "auto" and self.covariance_prior is None,
        )

    def _fit(self, X: np.ndarray, weights: Weights, random: RandomState, resumed: bool) -> None:
        start = self._posterior_mixture(self._model(X.dtype))[0] if resumed else None
        first = None
        if self.reg_covar != "auto":
            self._set_priors(*_moments(X, weights), X.shape[1])
        elif resumed:
            covariance = np.atleast_1d(self.covariance_prior_)
            self._set_priors(self.mean_prior_, covariance, self.degrees_of_freedom_prior_)
        else:
            key = int(random.randint(2**31 - 1))
            first = jaxgmm.start(key, X, self.n_components, self._method, self.covariance_type, weights)
            first = layout.in_numpy(first)
            given = self.degrees_of_freedom_prior
            rows = given if isinstance(given, numbers.Real) and X.shape[1] - 1 < float(given) else None
            plain: Any = jaxgmm.trainer("variational", rows=rows, widen=self.covariance_prior is None)
            prior = plain.prior(first.astype(np.float64))
            self._set_priors(prior.mean, prior.scatter, plain.prior_rows(first))
        trainer, total = self._trainer(), len(X) if weights is None else float(weights.sum())
        options = self._options(trainer, X, weights, random, start)
        if first is not None and isinstance(options["start"], str):
            options["start"] = first
        # The trainer's `infer` counts as the last step.
        options["max_steps"] = None if self.max_iter is None else max(self.max_iter - 1, 0)
        options["tolerance"] = None if self.tol is None else self.tol / total
        result = jaxgmm.fit(X, self.n_components, **options)
        model = layout.in_numpy(result.model)
        stats = jaxgmm.e_step(model, X, weights).with_noise(np.full_like(model.variances, self._ridge))
        # A rounded column's floor has served to find the clusters. The prior is enough to keep them wide.
        floors = result.floors._replace(columns=0 * result.floors.columns)
        posterior = trainer.infer(stats.replace(floor=floors.directions))

        self._set_model(replace(result, model=posterior.model, floors=floors))
        concentrations, degrees = posterior.concentrations, posterior.degrees
        self.weight_concentration_ = tuple(concentrations.T) if trainer.process else concentrations[0]
        self.mean_precision_ = posterior.mean_precisions
        self.degrees_of_freedom_ = degrees[0] if self.covariance_type == "tied" else degrees

        earlier = getattr(self, "lower_bound_", np.inf) if resumed else np.inf
        likelihood = float(jaxgmm.evaluate_population(posterior.mixture, X, weights))
        self.lower_bound_ = total * (likelihood + float(posterior.elbo_offset))
        self.converged_ = result.converged or abs(self.lower_bound_ - earlier) < (self.tol or 0)
        self.n_iter_, self.lower_bounds_ = result.steps + (self.max_iter != 0), [self.lower_bound_]

    def _posterior_mixture(self, model: jaxgmm.GMM) -> tuple[jaxgmm.GMM, Any]:
        trainer = self._trainer()
        if trainer.process:
            counts = np.maximum(self.weight_concentration_[0] - 1, 0)
        else:
            counts = np.maximum(self.weight_concentration_ - self.weight_concentration_prior_, 0)
        mean_rows = self.mean_precision_ - counts
        return trainer.mixture((model, counts.astype(model.dtype), mean_rows.astype(model.dtype)))

    def _mixture(self, dtype: np.dtype) -> tuple[jaxgmm.GMM, float]:
        mixture, log_normaliser = self._posterior_mixture(super()._mixture(dtype)[0])
        return layout.in_numpy(mixture), float(log_normaliser)

    def _mixture_attributes(self) -> list[Any]:
        priors = self.weight_concentration_prior_, self.degrees_of_freedom_prior_
        return [*super()._mixture_attributes(), *priors, self.weight_concentration_, self.mean_precision_]


def _moments(X: np.ndarray, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
    """The mean, and the unbiased covariance; kept invertible if columns are constant or dependent."""
    origin = X[0 if weights is None else weights.argmax()].astype(np.float64)
    total, first, products = 0.0, 0.0, 0.0
    for block in gen_batches(len(X), max(1, BLOCK_NUMBERS // X.shape[1])):
        residuals = X[block] - origin
        own = np.ones(len(residuals)) if weights is None else weights[block].astype(np.float64)
        total += own.sum()
        first += own @ residuals
        products += jaxgmm.backend.matmul(residuals.T * own, residuals)
    covariance = (products - np.outer(first, first) / total) / (total - 1 if total >= 2 else total)
    variances = covariance.diagonal()
    margins = np.where(variances > 0, RELATIVE_MARGIN * variances, CONSTANT_MARGIN)
    return origin + first / total, (covariance + covariance.T) / 2 + np.diag(margins)
