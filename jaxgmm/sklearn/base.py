"""What the two density estimators share: checks, starts, attributes and scoring."""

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
from jaxgmm.core.families import FAMILIES, family_named
from jaxgmm.core.floors import Floors, floored_directions
from jaxgmm.core.geometry import column_variances
from jaxgmm.core.model import GMM, assemble, in_family
from jaxgmm.data import validation
from jaxgmm.data.frames import Frame
from jaxgmm.data.tables import read_table
from jaxgmm.fitting.options import check_serves
from jaxgmm.fitting.wrappers import Ridge
from jaxgmm.runtime.dispatch import to_host
from jaxgmm.sklearn import layout

CLASSIC_TYPES = ("full", "tied", "diag", "spherical")
STARTS = ("kmeans", "k-means++", "lbg", "random", "random_from_data")


def checked_weights(sample_weight: Any, rows: int) -> np.ndarray | None:
    weights = validation.as_weights(sample_weight, rows, "sample_weight")
    if weights is not None and not weights.any():
        raise ValueError("sample_weight is zero for every row; at least one weight must be positive")
    return weights


def is_plain_em(trainer: Any) -> bool:
    """Whether this name or instance takes scikit-learn's own steps, given rows enough."""
    return any(trainer == name or type(trainer) is type(jaxgmm.trainer(name)) for name in ("auto", "em"))


def checked_rows(estimator: BaseEstimator, X: Any, missing: bool | None, *y: Any, **checks: Any) -> Any:
    """scikit-learn's ``validate_data``, after ours for tables, which names a bad cell or column."""
    if (frame := Frame.of(X)) is not None:
        read_table(frame, "X", missing=missing).check_finite()
        X = frame.to_native()
    return validate_data(estimator, X, *y, dtype=[np.float64, np.float32], ensure_all_finite=False, **checks)


class Mixture(DensityMixin, BaseEstimator):
    """A subclass brings the parameters, and ``_fit``."""

    _covariance_types: tuple[str, ...] = CLASSIC_TYPES

    converged_: bool
    n_iter_: int
    lower_bound_: float
    lower_bounds_: list[float]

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

    def _fit(
        self, X: np.ndarray, weights: np.ndarray | None, random: np.random.RandomState, resumed: bool
    ) -> None:
        raise NotImplementedError

    def _checked(self, X: Any, sample_weight: Any, **checks: Any) -> tuple[np.ndarray, np.ndarray | None]:
        self._check_parameters()
        X = checked_rows(self, X, self._missing, **checks)
        read_table(X, "X", missing=self._missing).check_finite()
        return X, checked_weights(sample_weight, len(X))

    @property
    def _missing(self) -> bool | None:
        """None for an estimator that has no such option."""
        return None

    @property
    def _layout(self) -> str:
        """Which of scikit-learn's four types has attributes of the right shapes."""
        return layout.layout_of(family_named(self.covariance_type))

    @property
    def _ridge(self) -> float:
        return 0.0 if self.reg_covar == "auto" else float(self.reg_covar)

    def _options(
        self,
        trainer: jaxgmm.Trainer,
        X: np.ndarray,
        weights: np.ndarray | None,
        random: np.random.RandomState,
        resumed: GMM | None,
    ) -> dict[str, Any]:
        family = family_named(self.covariance_type).name
        options = {
            "trainer": Ridge(trainer, self._ridge, settles=is_plain_em(trainer)) if self._ridge else trainer,
            "floor": None if self.reg_covar == "auto" else 0,
            "weights": weights,
            "max_steps": self.max_iter,
            "tolerance": self.tol,
            "progress": bool(self.verbose),
            "missing": bool(self._missing),
            "key": int(random.randint(2**31 - 1)),
        }
        check_serves(trainer, resumed.covariance if resumed else family)
        if resumed:
            learnt = FAMILIES[vars(self).get("_learnt_family", family)]
            if learnt.name != family and not learnt.learnt_axes:
                raise ValueError(
                    f"a warm start cannot change covariance_type from {learnt.name!r} to {family!r}"
                )
            return options | {"start": resumed}
        given = any(part is not None for part in self._given_parts())
        if given or self.init_params.startswith("random"):
            starts = [self._start(X, weights, random) for _ in range(self.n_init)]
            return options | {"start": jaxgmm.stack(starts), "restarts": self.n_init}
        return options | {"start": self._method, "restarts": self.n_init, "covariance": family}

    @property
    def _method(self) -> str:
        return "lbg" if self.init_params == "lbg" else "k-means++"

    def _check_parameters(self) -> None:
        for name, known in (("covariance_type", self._covariance_types), ("init_params", STARTS)):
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
        family, k, dims = self._layout, self.n_components, X.shape[1]
        mixing_weights, means, precisions = self._given_parts()
        if means is None and self.init_params.startswith("random"):
            chances = None if weights is None else weights / weights.sum()
            means = X[random.choice(len(X), k, replace=False, p=chances)]
            means = np.where(np.isnan(means), np.nanmean(X, axis=0), means) if self._missing else means
        if means is not None and np.shape(means) != (k, dims):
            raise ValueError(f"means_init must have shape {(k, dims)}; got {np.shape(means)}")
        if mixing_weights is not None and np.shape(mixing_weights) != (k,):
            raise ValueError(f"weights_init must have shape {(k,)}; got {np.shape(mixing_weights)}")
        if precisions is None or means is None:
            key = int(random.randint(2**31 - 1))
            found = to_host(
                jaxgmm.start(key, X, k, self._method, family, weights, missing=bool(self._missing))
            )
        if precisions is not None:
            factors = layout.factors_of(precisions, family, k, dims)
        elif means is None:
            factors = layout.to_arrays(found)[2]
        else:  # the clusters that were found are not those of these means, so they are pooled
            variances = np.broadcast_to(_pooled(found), (k, dims))
            factors = layout.to_arrays(in_family(assemble(found.weights, found.means, variances), family))[2]
        if mixing_weights is None:
            mixing_weights = found.weights if means is None else np.full(k, 1 / k)
        model = layout.from_arrays(
            family, mixing_weights, found.means if means is None else means, factors, X.dtype
        )
        validation.check_model(model, "the start (weights_init, means_init, precisions_init)")
        return layout.nearest_in_family(model, self.covariance_type)

    def _given_parts(self) -> tuple[Any, Any, Any]:
        """The start's weights, means and precisions, where the caller chose them."""
        return None, None, None

    def _set_attributes(self, result: jaxgmm.FitResult, model: GMM) -> None:
        self._set_model(model, result.floors, result.regularised)
        self.converged_, self.n_iter_ = result.converged, result.steps

    def _set_model(self, model: GMM, floors: Floors, regularised: Any) -> None:
        model = to_host(model)
        self.weights_, self.means_ = np.array(model.weights), np.array(model.means)
        self.covariances_, self.precisions_, self.precisions_cholesky_ = layout.to_arrays(model)
        self.floored_ = np.asarray(floored_directions(model, floors)) > 0
        self.regularised_ = np.array(regularised)
        self._learnt_family, self._fitted = model.covariance, model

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
        dtype = dtype or np.result_type(np.asarray(self.means_), np.float32)
        factors = self._factors(to_sample)
        if to_sample:
            return layout.from_arrays(self._layout, self.weights_, self.means_, factors, dtype)
        if self._is_as_fitted(factors):  # which knows its constraints, and its redundant columns
            weights, means = np.array(self.weights_), np.array(self.means_)
            return self._fitted.replace(weights=weights, means=means).astype(dtype)
        model = layout.from_arrays(self._layout, self.weights_, self.means_, factors, dtype)
        return layout.nearest_in_family(model, self.covariance_type) if constrained else model

    def _is_as_fitted(self, factors: np.ndarray) -> bool:
        """Whether the attributes still have the covariances and the family that the last fit gave them."""
        fitted = vars(self).get("_fitted")
        if fitted is None or fitted.family != family_named(self.covariance_type):
            return False
        same_shape = (
            np.shape(self.means_) == fitted.means.shape and np.shape(self.weights_) == fitted.weights.shape
        )
        return same_shape and np.array_equal(factors, layout.precision_factors(fitted).astype(fitted.dtype))

    @property
    def model_(self) -> GMM:
        """The fitted mixture as a ``jaxgmm.GMM``."""
        return self._model().replace(columns=getattr(self, "feature_names_in_", None))

    def _for_scoring(self, dtype: np.dtype) -> GMM:
        return layout.for_scoring(self._layout, self.weights_, self.means_, self._factors(), dtype)

    def _log_total(self) -> float:
        """What scikit-learn's scores have beyond that mixture's, where its weights do not sum to 1."""
        return 0.0

    def _takes_as_it_is(self, X: Any) -> bool:
        """Whether scikit-learn's checks would return X unchanged. They take longer than scoring a row."""
        if type(X) is not np.ndarray or X.dtype not in (np.float32, np.float64) or not X.size:
            return False
        fitted = vars(self)
        has_width = X.ndim == 2 and X.shape[1] == fitted.get("n_features_in_")
        return has_width and "means_" in fitted and "feature_names_in_" not in fitted

    def _apply(self, function: Callable[..., Any], X: Any) -> np.ndarray:
        if not self._takes_as_it_is(X):
            check_is_fitted(self)
            X = checked_rows(self, X, self._missing, reset=False)
        dtype = np.result_type(X, np.asarray(self.means_))
        model = self._for_scoring(dtype)
        try:
            values = np.asarray(function(model, X, missing=bool(self._missing)))
        except ValueError as error:
            fault = error
        else:
            return values if values.flags.writeable else values.copy()
        read_table(X, "X", missing=self._missing).check_finite()  # to name a bad cell as this caller does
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
        return self._apply(jaxgmm.predict, X).astype(np.intp)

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
        return self._apply(jaxgmm.responsibilities, X)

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
        return self._apply(jaxgmm.log_prob, X) + self._log_total()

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
        return (
            float(self._apply(partial(jaxgmm.evaluate_population, weights=sample_weight), X))
            + self._log_total()
        )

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
        drawn = jaxgmm.sample(
            key, self._model(to_sample=True), validation.as_count(n_samples, "n_samples"), labels=True
        )
        rows, labels = map(np.asarray, drawn)
        order = np.argsort(labels.astype(np.min_scalar_type(labels.max())), kind="stable")  # a radix sort
        return rows.take(order, 0), labels[order].astype(np.intp)


def _pooled(model: GMM) -> np.ndarray:
    return np.asarray(model.weights @ column_variances(model))
