"""What the two density estimators share: checks, starts, attributes and scoring."""

import numbers
import warnings
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
from numpy.random import RandomState
from sklearn import config_context
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

import jaxgmm
from jaxgmm import GMM
from jaxgmm.sklearn import layout

Weights = np.ndarray | None

STARTS = ("kmeans", "k-means++", "lbg", "random", "random_from_data")
MATRICES = ("covariances_", "precisions_", "precisions_cholesky_")
NAMES = ("X", "sample_weight")


class _Scoring(NamedTuple):
    """An estimator's attributes as they last were, and its ``_mixture`` for them."""

    attributes: list[np.ndarray]
    model: GMM
    offset: float


# By each estimator's id. Building a mixture takes longer than scoring a row, and scikit-learn forbids a
# prediction to change the estimator itself.
_scorings: dict[int, _Scoring] = {}


def checked_count(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}; got {value!r}")
    return int(value)


def checked_probabilities(values: Any, name: str, count: int, tolerance: float) -> np.ndarray:
    array = np.asarray(values)
    is_vector = array.shape == (count,) and array.dtype.kind in "fiub"
    if not (is_vector and array.min() >= 0 and abs(array.sum() - 1) < tolerance):
        raise ValueError(f"{name} must be {count} probabilities that sum to 1; got {values!r}")
    return array.astype(np.float64)


def checked_weights(X: np.ndarray, sample_weight: Any, missing: bool | None) -> Weights:
    """The cells of X are checked too."""
    _, weights = jaxgmm.check_data(X, sample_weight, missing=missing, names=NAMES)
    if weights is not None and not weights.any():
        raise ValueError("sample_weight is zero for every row; at least one weight must be positive")
    return weights


def is_plain_em(trainer: Any) -> bool:
    """Whether this name or instance takes scikit-learn's own steps, given rows enough."""
    return any(trainer == name or type(trainer) is type(jaxgmm.trainer(name)) for name in ("auto", "em"))


def checked_rows(estimator: BaseEstimator, X: Any, missing: bool | None, *y: Any, **checks: Any) -> Any:
    """scikit-learn's ``validate_data``, after ours for tables, which names a bad cell or column."""
    if hasattr(type(X), "columns"):
        X, _ = jaxgmm.check_data(X, missing=missing, names=NAMES)
    dtypes = [np.float64, np.float32]
    with config_context(array_api_dispatch=False):  # or a JAX array would stay one
        return validate_data(estimator, X, *y, dtype=dtypes, ensure_all_finite=False, **checks)


class Mixture(DensityMixin, BaseEstimator):
    """A subclass brings the parameters, and ``_fit``."""

    _choices: ClassVar[dict[str, tuple[str, ...]]]  # of each parameter that is one of a few names

    converged_: bool
    n_iter_: int
    lower_bound_: float
    lower_bounds_: list[float]

    if not TYPE_CHECKING:  # which would otherwise accept any attribute

        def __getattr__(self, name: str) -> np.ndarray:
            """A low-rank fit's matrices are made when they are read. Changing one in place would be lost."""
            if name not in MATRICES or "loadings_" not in vars(self):
                return object.__getattribute__(self, name)
            model = self._from_loadings()
            if name == "covariances_":
                matrices = jaxgmm.covariances(model)
            else:
                matrices = layout.to_arrays(model)[MATRICES.index(name)]
            matrices.flags.writeable = False
            return matrices

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the mixture.

        Args:
            X: (N, D) rows.
            y: ignored.
            sample_weight: (N,) how much each row counts. Whole numbers act as repeats.

        Returns:
            The estimator.

        Example:
            >>> from jaxgmm.sklearn import GaussianMixture
            >>> X = np.array([[-1.0], [0.0], [1.0], [99.0], [100.0], [101.0]])
            >>> GaussianMixture(2, random_state=0).fit(X).weights_.round(2).tolist()
            [0.5, 0.5]
        """
        resumed = self.warm_start and hasattr(self, "converged_")
        X, weights = self._checked(X, sample_weight, ensure_min_samples=2, reset=not resumed)
        with jax.enable_x64(X.dtype == np.float64):
            self._fit(X, weights, check_random_state(self.random_state), resumed)
        if not self.converged_ and self.max_iter != 0:
            message = f"the fit had not converged after {self.n_iter_} steps; raise max_iter or tol"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def _fit(self, X: np.ndarray, weights: Weights, random: RandomState, resumed: bool) -> None:
        raise NotImplementedError

    def _checked(self, X: Any, sample_weight: Any, **checks: Any) -> tuple[np.ndarray, Weights]:
        self._check_parameters()
        X = checked_rows(self, X, self._missing, **checks)
        return X, checked_weights(X, sample_weight, self._missing)

    @property
    def _missing(self) -> bool | None:
        """None for an estimator that has no such option."""
        return None

    @property
    def _rank(self) -> int | None:
        return None

    @property
    def _code(self) -> str:
        return layout.CLASSIC_CODES.get(self.covariance_type) or self.covariance_type

    @property
    def _layout(self) -> str:
        """Which of scikit-learn's four types has attributes of the right shapes."""
        return layout.LAYOUTS[self._code]

    @property
    def _ridge(self) -> float:
        return 0.0 if self.reg_covar == "auto" else float(self.reg_covar)

    def _options(
        self, trainer: jaxgmm.Trainer, X: np.ndarray, weights: Weights, random: RandomState, start: GMM | None
    ) -> dict[str, Any]:
        options = {
            "trainer": jaxgmm.Ridge(trainer, self._ridge, is_plain_em(trainer)) if self._ridge else trainer,
            "floor": None if self.reg_covar == "auto" else 0,
            "weights": weights,
            "max_steps": self.max_iter,
            "tolerance": self.tol,
            "progress": bool(self.verbose),
            "missing": bool(self._missing),
            "rank": self._rank,
            "key": int(random.randint(2**31 - 1)),
        }
        if start is not None:
            fitted = self._result.model if hasattr(self, "_result") else start
            if not fitted.family.learnt_axes and (fitted.family.code or fitted.covariance) != self._code:
                change = f"from {fitted.covariance!r} to {self.covariance_type!r}"
                raise ValueError(f"a warm start cannot change covariance_type {change}")
            if self._rank not in (None, start.rank):
                raise ValueError(f"a warm start cannot change rank from {start.rank} to {self._rank}")
            return options | {"start": start}
        given = any(part is not None for part in self._given_parts())
        if given or self.init_params.startswith("random"):
            starts = [self._start(X, weights, random) for _ in range(self.n_init)]
            return options | {"start": jaxgmm.stack(starts), "restarts": self.n_init}
        return options | {"start": self._method, "restarts": self.n_init, "covariance": self._code}

    @property
    def _method(self) -> str:
        return "lbg" if self.init_params == "lbg" else "k-means++"

    def _check_parameters(self) -> None:
        for name, known in (self._choices | {"init_params": STARTS}).items():
            if getattr(self, name) not in known:
                raise ValueError(f"{name} must be one of {', '.join(known)}; got {getattr(self, name)!r}")
        for name, default in (("reg_covar", "auto"), ("tol", None)):
            value = getattr(self, name)
            if value != default and not (isinstance(value, numbers.Real) and 0 <= float(value) < np.inf):
                raise ValueError(f"{name} must be {default!r} or a number, zero or more; got {value!r}")
        checked_count(self.n_components, "n_components")
        checked_count(self.n_init, "n_init")
        checked_count(self.max_iter or 0, "max_iter", 0)

    def _start(self, X: np.ndarray, weights: Weights, random: RandomState) -> GMM:
        family, k, dims = self._layout, self.n_components, X.shape[1]
        mixing_weights, means, precisions = self._given_parts()
        if means is None and self.init_params.startswith("random"):
            chances = None if weights is None else weights / weights.sum()
            means = X[random.choice(len(X), k, replace=False, p=chances)]
            means = np.where(np.isnan(means), np.nanmean(X, axis=0), means) if self._missing else means
        if means is not None and np.shape(means) != (k, dims):
            raise ValueError(f"means_init must have shape {(k, dims)}; got {np.shape(means)}")
        if means is not None and not np.isfinite(means).all():
            raise ValueError("means_init must be finite")
        if mixing_weights is not None:
            mixing_weights = checked_probabilities(mixing_weights, "weights_init", k, tolerance=2e-3)
        is_low_rank, rank = self._code == "low-rank", None
        if precisions is None or means is None or is_low_rank:
            key, own = int(random.randint(2**31 - 1)), "low-rank" if is_low_rank else family
            found = jaxgmm.start(
                key, X, k, self._method, own, weights, missing=bool(self._missing), rank=self._rank
            )
            found, rank = layout.in_numpy(found), found.rank or None
        if mixing_weights is None:
            mixing_weights = found.weights if means is None else np.full(k, 1 / k)
        if is_low_rank and precisions is None:
            noise = found.variances if means is None else np.tile(found.weights @ found.variances, (k, 1))
            means = found.means if means is None else means
            return layout.from_loadings(mixing_weights, means, noise, found.loadings, X.dtype)
        if precisions is not None:
            factors = layout.factors_of(precisions, family, k, dims)
        elif means is None:
            factors = layout.precision_factors(found)
        else:  # the clusters that were found are not those of these means
            factors = layout.pooled_factors(found, family)
        means = found.means if means is None else means
        model = layout.from_arrays(family, mixing_weights, means, factors, X.dtype)
        return jaxgmm.project(model, covariance=self._code, rank=rank)

    def _given_parts(self) -> tuple[Any, Any, Any]:
        """The start's weights, means and precisions, where the caller chose them."""
        return None, None, None

    def _set_model(self, result: jaxgmm.FitResult) -> None:
        model = layout.in_numpy(result.model)
        self._result = replace(result, model=model)
        self.weights_, self.means_ = np.array(model.weights), np.array(model.means)
        for name in (*MATRICES, "loadings_", "noise_variances_"):
            self.__dict__.pop(name, None)
        if model.loadings is None:
            self.covariances_, self.precisions_, self.precisions_cholesky_ = layout.to_arrays(model)
        else:
            self.loadings_, self.noise_variances_ = np.array(model.loadings), np.array(model.variances)
        self.floored_, self.regularised_ = self._result.floored, np.array(result.regularised)

    @property
    def _has_only_loadings(self) -> bool:
        """Whether it is low-rank, and no matrix has been assigned in their place."""
        return "loadings_" in vars(self) and not vars(self).keys() & MATRICES

    def _from_loadings(self, dtype: Any = None) -> GMM:
        dtype = dtype or np.result_type(np.asarray(self.means_), np.float32)
        return layout.from_loadings(self.weights_, self.means_, self.noise_variances_, self.loadings_, dtype)

    def _factors(self, to_sample: bool = False) -> np.ndarray:
        """scikit-learn scores with ``precisions_cholesky_``, samples with ``covariances_``. Either serves."""
        if hasattr(self, "precisions_cholesky_") and not (to_sample and hasattr(self, "covariances_")):
            return self.precisions_cholesky_
        return layout.factors_of_covariances(self.covariances_, self._layout)

    def _model(self, dtype: Any = None, to_sample: bool = False, constrained: bool = False) -> GMM:
        """Built from the attributes each time, since people do assign to them.

        Assigned covariances may break a code's constraints. A model to go on fitting must be ``constrained``.
        """
        check_is_fitted(self)
        if self._has_only_loadings:
            return self._from_loadings(dtype)
        dtype = dtype or np.result_type(np.asarray(self.means_), np.float32)
        factors = self._factors(to_sample)
        if not to_sample and self._is_as_fitted(factors):  # which knows its constraints and redundant columns
            weights, means = np.array(self.weights_), np.array(self.means_)
            model = self._result.model.replace(weights=weights, means=means).astype(dtype)
        else:
            model = layout.from_arrays(self._layout, self.weights_, self.means_, factors, dtype)
        if not constrained or model.family.learnt_axes:
            return model
        rank = (
            self.loadings_.shape[-1] if self._code == "low-rank" and "loadings_" in vars(self) else self._rank
        )
        return jaxgmm.project(model, covariance=self._code, rank=rank)

    def _is_as_fitted(self, factors: np.ndarray) -> bool:
        """Whether the attributes still have the shapes and the covariances that the last fit gave them."""
        if not hasattr(self, "_result"):
            return False
        fitted = self._result.model
        if (np.shape(self.weights_), np.shape(self.means_)) != (fitted.weights.shape, fitted.means.shape):
            return False
        return np.array_equal(factors, layout.precision_factors(fitted).astype(fitted.dtype))

    @property
    def model_(self) -> GMM:
        """The fitted mixture as a ``jaxgmm.GMM``."""
        return self._model().replace(columns=getattr(self, "feature_names_in_", None))

    def _mixture(self, dtype: np.dtype) -> tuple[GMM, float]:
        """The mixture to score with, and what scikit-learn's log-densities have beyond its own."""
        model = self._model(dtype)
        total = model.weights.sum()  # assigned weights need not sum to 1
        return layout.in_numpy(model.replace(weights=model.weights / total)), float(np.log(total))

    def _mixture_attributes(self) -> list[Any]:
        """Everything that ``_mixture`` depends on."""
        widths = [self.noise_variances_, self.loadings_] if self._has_only_loadings else [self._factors()]
        return [self.covariance_type, self.weights_, self.means_, *widths]

    def _cached_mixture(self, dtype: np.dtype) -> tuple[GMM, float]:
        attributes, last = self._mixture_attributes(), _scorings.get(id(self))
        if last is None:
            weakref.finalize(self, _scorings.pop, id(self), None)
        if not (last and last.model.dtype == dtype and all(map(np.array_equal, last.attributes, attributes))):
            last = _scorings[id(self)] = _Scoring(list(map(np.array, attributes)), *self._mixture(dtype))
        return last.model, last.offset

    def _takes_as_it_is(self, X: Any) -> bool:
        """Whether scikit-learn's checks would return X unchanged. They take longer than scoring a row."""
        if type(X) is not np.ndarray or X.dtype not in (np.float32, np.float64) or not X.size:
            return False
        fitted = vars(self)
        has_width = X.ndim == 2 and X.shape[1] == fitted.get("n_features_in_")
        return has_width and "means_" in fitted and "feature_names_in_" not in fitted

    def _apply(self, function: Callable[..., Any], X: Any) -> tuple[np.ndarray, float]:
        """The function's values for the ``_mixture``, and that mixture's offset."""
        if not self._takes_as_it_is(X):
            check_is_fitted(self)
            X = checked_rows(self, X, self._missing, reset=False)
        dtype = np.result_type(X, np.asarray(self.means_))
        model, offset = self._cached_mixture(dtype)
        try:
            values = np.asarray(function(model, X, missing=bool(self._missing)))
        except ValueError as error:
            fault = error
        else:
            return values if values.flags.writeable else values.copy(), offset
        jaxgmm.check_data(X, missing=self._missing, names=NAMES)  # to name a bad cell as this caller does
        raise fault

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """Fit the mixture, and label the rows.

        Args:
            X: (N, D) rows.
            y: ignored.
            sample_weight: (N,) how much each row counts. Whole numbers act as repeats.

        Returns:
            (N,) each row's likeliest component.

        Example:
            >>> from jaxgmm.sklearn import GaussianMixture
            >>> X = np.array([[-1.0], [0.0], [1.0], [99.0], [100.0], [101.0]])
            >>> np.bincount(GaussianMixture(2, random_state=0).fit_predict(X)).tolist()
            [3, 3]
        """
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def predict(self, X: Any) -> np.ndarray:
        """Each row's likeliest component.

        Args:
            X: (N, D) rows.

        Returns:
            (N,) integer labels.

        Example:
            >>> from jaxgmm.sklearn import GaussianMixture
            >>> X = np.array([[-1.0], [0.0], [1.0], [99.0], [100.0], [101.0]])
            >>> GaussianMixture(2, random_state=0).fit(X).predict([[0.0], [100.0]]).shape
            (2,)
        """
        return self._apply(jaxgmm.predict, X)[0].astype(np.intp)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The responsibilities: each component's posterior probability for each row.

        Args:
            X: (N, D) rows.

        Returns:
            (N, K) probabilities.

        Example:
            >>> from jaxgmm.sklearn import GaussianMixture
            >>> X = np.array([[-1.0], [0.0], [1.0], [99.0], [100.0], [101.0]])
            >>> GaussianMixture(2, random_state=0).fit(X).predict_proba([[0.0]]).max().round(3).item()
            1.0
        """
        return self._apply(jaxgmm.responsibilities, X)[0]

    def score_samples(self, X: Any) -> np.ndarray:
        """Each row's log-density.

        Args:
            X: (N, D) rows.

        Returns:
            (N,) log-densities.

        Example:
            >>> from jaxgmm.sklearn import GaussianMixture
            >>> X = np.array([[-1.0], [0.0], [1.0], [99.0], [100.0], [101.0]])
            >>> GaussianMixture(2, random_state=0).fit(X).score_samples([[0.0]]).round(2).tolist()
            [-1.41]
        """
        densities, offset = self._apply(jaxgmm.log_prob, X)
        return densities + offset

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log-likelihood.

        Args:
            X: (N, D) rows.
            y: ignored.
            sample_weight: (N,) how much each row counts. Whole numbers act as repeats.

        Returns:
            A number; higher is likelier.

        Example:
            >>> from jaxgmm.sklearn import GaussianMixture
            >>> X = np.array([[-1.0], [0.0], [1.0], [99.0], [100.0], [101.0]])
            >>> round(GaussianMixture(2, random_state=0).fit(X).score(X), 2)
            -1.91
        """
        mean, offset = self._apply(partial(jaxgmm.evaluate_population, weights=sample_weight), X)
        return float(mean) + offset

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Draw rows from the mixture, by ``random_state``.

        Args:
            n_samples: how many.

        Returns:
            The (n_samples, D) rows, grouped by component, and each one's component.

        Example:
            >>> from jaxgmm.sklearn import GaussianMixture
            >>> X = np.array([[-1.0], [0.0], [1.0], [99.0], [100.0], [101.0]])
            >>> GaussianMixture(2, random_state=0).fit(X).sample(4)[0].shape
            (4, 1)
        """
        key = int(check_random_state(self.random_state).randint(2**31 - 1))
        model, count = self._model(to_sample=True), checked_count(n_samples, "n_samples")
        rows, labels = map(np.asarray, jaxgmm.sample(key, model, count, labels=True))
        order = np.argsort(labels.astype(np.min_scalar_type(labels.max())), kind="stable")  # a radix sort
        return rows.take(order, 0), labels[order].astype(np.intp)
