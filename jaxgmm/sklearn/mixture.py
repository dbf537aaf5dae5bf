"""A drop-in replacement for ``sklearn.mixture.GaussianMixture``."""

import numbers
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

import jaxgmm
from jaxgmm.core.compilation import to_host
from jaxgmm.core.families import FAMILIES
from jaxgmm.core.geometry import column_variances
from jaxgmm.core.model import GMM, assemble, in_family
from jaxgmm.fitting import inference, validation
from jaxgmm.fitting.data.rows import Rows
from jaxgmm.fitting.data.tables import read_table
from jaxgmm.fitting.options import check_serves
from jaxgmm.fitting.wrappers import Ridge
from jaxgmm.sklearn import layout

COVARIANCE_TYPES = ("full", "tied", "diag", "spherical")
STARTS = ("kmeans", "k-means++", "lbg", "random", "random_from_data")


class GaussianMixture(DensityMixin, BaseEstimator):
    """scikit-learn's Gaussian mixture, with its parameters, attributes and methods, fitted by jaxgmm.

    Parameters that differ:
        tol, max_iter: None leaves stopping to the trainer, which does not take a slow stretch for the end.
        reg_covar: "auto" adds nothing, and holds variances above a floor that follows the data's resolution.
        trainer: any jaxgmm trainer, by name or as an instance.

    ``floored_`` says which components that floor, and not their rows, keeps from being narrower.

    The methods compute in float64 unless both the fitted data and their input are float32.
    """

    converged_: bool
    n_iter_: int
    lower_bound_: float
    lower_bounds_: list[float]

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float | None = None,
        reg_covar: float | str = "auto",
        max_iter: int | None = None,
        n_init: int = 1,
        init_params: str = "kmeans",
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        trainer: str | jaxgmm.Trainer = "em",
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval
        self.trainer = trainer

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the mixture. Whole-number weights act as repeats of their rows."""
        self._check_parameters()
        resumed = self.warm_start and hasattr(self, "converged_")
        X = self._rows(X, ensure_min_samples=2, reset=not resumed)
        read_table(X, "X").check_finite()
        weights = validation.as_weights(sample_weight, len(X), "sample_weight")
        if weights is not None and not weights.any():
            raise ValueError("sample_weight is zero for every row; at least one weight must be positive")
        random = check_random_state(self.random_state)
        with jax.enable_x64(X.dtype == np.float64):
            self._set_attributes(
                jaxgmm.fit(X, self.n_components, **self._options(X, weights, random, resumed))
            )
        if not self.converged_ and self.max_iter != 0:
            message = f"the fit had not converged after {self.n_iter_} steps; raise max_iter or tol"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def _rows(self, X: Any, **checks: Any) -> np.ndarray:
        """scikit-learn's checks, but for finiteness: its message does not name the cell."""
        if hasattr(X, "columns"):
            read_table(X, "X").check_finite()
        return validate_data(self, X, dtype=[np.float64, np.float32], ensure_all_finite=False, **checks)

    def _options(
        self, X: np.ndarray, weights: np.ndarray | None, random: np.random.RandomState, resumed: bool
    ) -> dict[str, Any]:
        trainer, family = jaxgmm.trainer(self.trainer), self.covariance_type
        options = {
            "trainer": trainer if self.reg_covar in ("auto", 0) else Ridge(trainer, float(self.reg_covar)),
            "floor": None if self.reg_covar == "auto" else 0,
            "weights": weights,
            "max_steps": self.max_iter,
            "tolerance": self.tol,
            "progress": bool(self.verbose),
            "key": int(random.randint(2**31 - 1)),
        }
        check_serves(trainer, self._model(X.dtype).covariance if resumed else family)
        if resumed:
            learnt = FAMILIES[getattr(self, "_learnt_family", family)]
            if learnt.name != family and not learnt.learnt_axes:
                raise ValueError(
                    f"a warm start cannot change covariance_type from {learnt.name!r} to {family!r}"
                )
            return options | {"start": self._model(X.dtype)}
        given = any(part is not None for part in (self.weights_init, self.means_init, self.precisions_init))
        if given or self.init_params.startswith("random"):
            starts = [self._start(X, weights, random) for _ in range(self.n_init)]
            return options | {"start": jaxgmm.stack(starts), "restarts": self.n_init}
        return options | {"start": self._method, "restarts": self.n_init, "covariance": family}

    @property
    def _method(self) -> str:
        return "lbg" if self.init_params == "lbg" else "k-means++"

    def _check_parameters(self) -> None:
        for name, known in (("covariance_type", COVARIANCE_TYPES), ("init_params", STARTS)):
            if getattr(self, name) not in known:
                raise ValueError(f"{name} must be one of {', '.join(known)}; got {getattr(self, name)!r}")
        for name, default in (("reg_covar", "auto"), ("tol", None)):
            value = getattr(self, name)
            if value != default and not (isinstance(value, numbers.Real) and 0 <= float(value) < np.inf):
                raise ValueError(f"{name} must be {default!r} or a number, zero or more; got {value!r}")
        validation.as_count(self.n_components, "n_components")
        validation.as_count(self.n_init, "n_init")
        validation.as_count(self.max_iter or 0, "max_iter", 0)

    def _start(self, X: np.ndarray, weights: np.ndarray | None, random: np.random.RandomState) -> GMM:
        family, k, dims = self.covariance_type, self.n_components, X.shape[1]
        means, shares = self.means_init, self.weights_init
        if means is None and self.init_params.startswith("random"):
            chances = None if weights is None else weights / weights.sum()
            means = X[random.choice(len(X), k, replace=False, p=chances)]
        if means is not None and np.shape(means) != (k, dims):
            raise ValueError(f"means_init must have shape {(k, dims)}; got {np.shape(means)}")
        if shares is not None and np.shape(shares) != (k,):
            raise ValueError(f"weights_init must have shape {(k,)}; got {np.shape(shares)}")
        if self.precisions_init is None or means is None:
            found = to_host(jaxgmm.start(int(random.randint(2**31 - 1)), X, k, self._method, family, weights))
        if self.precisions_init is not None:
            factors = layout.factors_of(self.precisions_init, family, k, dims)
        elif means is None:
            factors = layout.to_arrays(found)[2]
        else:  # the cells that were found are not those of these means, so only their pooled spread is used
            variances = np.broadcast_to(_pooled(found), (k, dims))
            factors = layout.to_arrays(in_family(assemble(found.weights, found.means, variances), family))[2]
        if shares is None:
            shares = found.weights if means is None else np.full(k, 1 / k)
        model = layout.from_arrays(family, shares, found.means if means is None else means, factors, X.dtype)
        validation.check_model(model, "the start (weights_init, means_init, precisions_init)")
        return model

    def _set_attributes(self, result: jaxgmm.FitResult) -> None:
        model = result.model
        self.weights_, self.means_ = np.array(model.weights), np.array(model.means)
        self.covariances_, self.precisions_, self.precisions_cholesky_ = layout.to_arrays(model)
        self._learnt_family, self.floored_ = model.covariance, result.floored
        self.converged_, self.n_iter_ = result.converged, result.steps
        # scikit-learn's bounds are the likelihoods before each step.
        self.lower_bounds_ = [result.start_log_likelihood, *result.history.tolist()][: result.steps]
        self.lower_bound_ = self.lower_bounds_[-1] if result.steps else -np.inf

    def _factors(self, to_sample: bool = False) -> np.ndarray:
        """scikit-learn scores with ``precisions_cholesky_``, samples with ``covariances_``. Either serves."""
        if hasattr(self, "precisions_cholesky_") and not (to_sample and hasattr(self, "covariances_")):
            return self.precisions_cholesky_
        return layout.factors_of_covariances(self.covariances_, self.covariance_type)

    def _model(self, dtype: Any = None, to_sample: bool = False) -> GMM:
        """Built from the attributes each time, since people do assign to them."""
        check_is_fitted(self)
        dtype = dtype or np.result_type(np.asarray(self.means_), np.float32)
        return layout.from_arrays(
            self.covariance_type, self.weights_, self.means_, self._factors(to_sample), dtype
        )

    @property
    def model_(self) -> GMM:
        """The fitted mixture as a ``jaxgmm.GMM``."""
        return self._model().replace(columns=getattr(self, "feature_names_in_", None))

    def _apply(self, function: Callable[[GMM, np.ndarray], Any], X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = self._rows(X, reset=False)
        dtype = np.result_type(X, np.asarray(self.means_))
        model = layout.for_scoring(self.covariance_type, self.weights_, self.means_, self._factors(), dtype)
        try:
            values = np.asarray(function(model, X))
        except ValueError as error:
            fault = error
        else:
            return values if values.flags.writeable else values.copy()
        read_table(X, "X").check_finite()  # to name a bad cell as this caller does
        raise fault

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def predict(self, X: Any) -> np.ndarray:
        return self._apply(jaxgmm.predict, X).astype(np.intp)

    def predict_proba(self, X: Any) -> np.ndarray:
        return self._apply(jaxgmm.responsibilities, X)

    def score_samples(self, X: Any) -> np.ndarray:
        return self._apply(jaxgmm.log_prob, X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log-likelihood."""
        return float(self._apply(partial(jaxgmm.evaluate_population, weights=sample_weight), X))

    def bic(self, X: Any, sample_weight: Any = None) -> float:
        return self._penalised("bic", X, sample_weight)

    def aic(self, X: Any, sample_weight: Any = None) -> float:
        return self._penalised("aic", X, sample_weight)

    def _penalised(self, criterion: str, X: Any, weights: Any) -> float:
        likelihood, model = self.score(X, sample_weight=weights), self._model()
        model = model.replace(covariance=getattr(self, "_learnt_family", model.covariance))
        return inference.penalised(
            criterion, model, likelihood, Rows(X, validation.as_weights(weights, len(X))).total_weight
        )

    def _n_parameters(self) -> int:
        """Private in scikit-learn, but much used."""
        family = FAMILIES[getattr(self, "_learnt_family", self.covariance_type)]
        return int(family.free_parameters(*np.shape(self.means_)))

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Rows drawn from the mixture, grouped by component, and each one's component."""
        key = int(check_random_state(self.random_state).randint(2**31 - 1))
        drawn = jaxgmm.sample(
            key, self._model(to_sample=True), validation.as_count(n_samples, "n_samples"), labels=True
        )
        rows, labels = map(np.asarray, drawn)
        order = np.argsort(labels.astype(np.min_scalar_type(labels.max())), kind="stable")  # a radix sort
        return rows.take(order, 0), labels[order].astype(np.intp)


def _pooled(model: GMM) -> np.ndarray:
    return np.asarray(model.weights @ column_variances(model))
