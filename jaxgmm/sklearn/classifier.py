"""Classifying with a mixture for each class."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

import jaxgmm
from jaxgmm.core.floors import RELATIVE_FLOOR
from jaxgmm.core.spacing import observed_moments, rounding_variances, spacing_of
from jaxgmm.data import validation
from jaxgmm.data.redundancy import Redundancy
from jaxgmm.data.sources import ArraySource
from jaxgmm.data.summary import summarise
from jaxgmm.data.tables import read_table
from jaxgmm.protocols import promises
from jaxgmm.runtime.devices import Devices
from jaxgmm.runtime.dispatch import to_host
from jaxgmm.sklearn.base import checked_rows, checked_weights

# Of the variance between the classes: what the default prior pulls towards, if no class varies in a column.
LEAST_SCALE = 1e-6
NORMAL_MAD = 0.6745  # the median absolute deviation of a unit Gaussian


class GaussianMixtureClassifier(ClassifierMixin, BaseEstimator):
    """Bayes's rule on a Gaussian mixture for each class, also known as mixture discriminant analysis.

    Args:
        n_components: in each class. Given several, such as ``range(1, 6)``, BIC chooses for each class.
        covariance_type: any jaxgmm family. Given a list, or "all", BIC chooses for each class.
        priors: the classes' probabilities, in sorted order. By default their shares of the weight.
        trainer: by default ``map``, pulling towards the variances within the classes, so that a class with
            fewer rows than columns is still scored well. "em" gives maximum likelihood.
        n_init, max_iter, tol: each fit's restarts, most steps and tolerance.
        missing: whether NaN cells are unobserved, in fitting and in predicting.

    Attributes:
        classes_: the labels, sorted.
        class_prior_: their probabilities.
        models_: a ``jaxgmm.GMM`` for each.
        converged_, n_iter_: for each, whether its fit converged, and after how many steps.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> from jaxgmm.sklearn import GaussianMixtureClassifier
        >>> X, y = load_iris(return_X_y=True)
        >>> GaussianMixtureClassifier().fit(X, y).score(X, y) > 0.95
        True

    References:
        Hastie and Tibshirani, "Discriminant analysis by Gaussian mixtures", 1996.
    """

    def __init__(
        self,
        n_components: int | Iterable[int] = 1,
        *,
        covariance_type: str | Iterable[str] = "full",
        priors: Any = None,
        trainer: str | jaxgmm.Trainer | None = None,
        n_init: int = 1,
        max_iter: int | None = None,
        tol: float | None = None,
        missing: bool = False,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.priors = priors
        self.trainer = trainer
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.missing = missing
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit a mixture to each class. A class whose rows have no weight is left out.

        Args:
            X: (N, D) rows.
            y: (N,) their classes.
            sample_weight: (N,) how much each row counts. Whole numbers act as repeats.

        Returns:
            The estimator.

        Example:
            >>> from jaxgmm.sklearn import GaussianMixtureClassifier
            >>> X = np.array([[-1.0], [0.0], [1.0], [99.0], [100.0], [101.0]])
            >>> GaussianMixtureClassifier().fit(X, list("aaabbb")).classes_.tolist()
            ['a', 'b']
        """
        X, y = checked_rows(self, X, self.missing, y)
        self._check_cells(X)
        check_classification_targets(y)
        weights = checked_weights(sample_weight, len(X))
        weights = np.ones(len(X)) if weights is None else weights.astype(np.float64)
        weights /= min(1, weights[weights > 0].mean())  # priors and BIC count them as rows
        self.classes_ = np.unique(y[weights > 0])
        constants = self._constant_columns(X, weights)
        varying = X.take(constants.kept, axis=1) if len(constants.columns) else X
        members = [(y == label) & (weights > 0) for label in self.classes_]
        groups = [(varying[own], weights[own]) for own in members]
        self.class_prior_ = self._priors(np.array([own.sum() for _, own in groups]))
        scale = _variances_within(groups)
        rounding = cache(lambda: _rounding_variances(varying[weights > 0], weights[weights > 0]))
        options = {
            "trainer": jaxgmm.trainer(self.trainer) if self.trainer else jaxgmm.trainer("map", scale=scale),
            "restarts": self.n_init,
            "max_steps": self.max_iter,
            "tolerance": self.tol,
            "missing": self.missing,
            "key": int(check_random_state(self.random_state).randint(2**31 - 1)),
        }
        fits = [
            self._fit_class(label, group, options | {"floor": self._floor(*group, scale, rounding)})
            for label, group in zip(self.classes_.tolist(), groups, strict=True)
        ]
        names = getattr(self, "feature_names_in_", None)
        self.models_ = [constants.restored(to_host(fit.model)).replace(columns=names) for fit in fits]
        self.converged_ = np.array([fit.converged for fit in fits])
        self.n_iter_ = np.array([fit.steps for fit in fits])
        return self

    def _constant_columns(self, X: np.ndarray, weights: np.ndarray) -> Redundancy:
        """Those to leave out of every class's fit. Classes of other sizes would give them other variances."""
        summary = summarise(
            ArraySource.of(X, weights, "X", missing=self.missing), Devices(), None, self.missing
        )
        needs_all = self.trainer is not None and not promises(jaxgmm.trainer(self.trainer), "any_columns")
        if needs_all or summary.constant.all():
            summary = replace(summary, constant=np.zeros_like(summary.constant))
        return Redundancy.of_constants(summary)

    def _floor(
        self, x: np.ndarray, weights: np.ndarray, scale: np.ndarray, rounding: Callable[[], np.ndarray]
    ) -> np.ndarray | None:
        """None, unless a column is constant in this class: the default floor would ignore its units.

        Such a column keeps the variance of the whole table's ``rounding``. Otherwise a rare flag that this
        class happened not to show would outweigh all other evidence.
        """
        variances = observed_moments(x.astype(np.float64), weights)[2]
        if variances.all():
            return None
        has_one_component = not isinstance(self.n_components, Iterable) and self.n_components == 1
        own = 0 if has_one_component else _rounding_variances(x, weights)
        return np.maximum(RELATIVE_FLOOR * scale, np.where(variances > 0, own, rounding()))

    def _fit_class(self, label: Any, group: tuple[np.ndarray, np.ndarray], options: dict[str, Any]) -> Any:
        sizes: Any
        family: Any
        (x, weights), sizes, family = group, self.n_components, self.covariance_type
        if weights.sum() < 2 and _is_search(sizes, family):  # BIC needs more, and the simplest would win
            sizes, family = 1, "spherical"
        try:
            with jax.enable_x64(x.dtype == np.float64):
                if not _is_search(sizes, family):
                    return jaxgmm.fit(x, sizes, weights=weights, covariance=family, **options)
                return jaxgmm.select(
                    x,
                    sizes if isinstance(sizes, Iterable) else [sizes],
                    weights=weights,
                    covariance=family,
                    **options,
                )
        except ValueError as error:
            raise ValueError(f"class {label!r} cannot be fitted: {error}") from None

    def _priors(self, totals: np.ndarray) -> np.ndarray:
        if self.priors is None:
            return totals / totals.sum()
        priors = validation.as_numbers(self.priors, "priors").astype(np.float64)
        if priors.shape != totals.shape or not (priors >= 0).all() or not abs(priors.sum() - 1) < 1e-5:
            raise ValueError(f"priors must be {len(totals)} probabilities that sum to 1; got {self.priors!r}")
        return priors

    def _check_cells(self, X: np.ndarray) -> None:
        table = read_table(X, "X", missing=self.missing)
        names = getattr(self, "feature_names_in_", None)
        table._replace(columns=None if names is None else tuple(names)).check_finite()

    def predict_joint_log_proba(self, X: Any) -> np.ndarray:
        """The log of each class's prior times its density.

        Args:
            X: (N, D) rows.

        Returns:
            (N, classes) log joint densities.

        Example:
            >>> from jaxgmm.sklearn import GaussianMixtureClassifier
            >>> X = np.array([[-1.0], [0.0], [1.0], [99.0], [100.0], [101.0]])
            >>> GaussianMixtureClassifier().fit(X, list("aaabbb")).predict_joint_log_proba(X).shape
            (6, 2)
        """
        check_is_fitted(self)
        X = checked_rows(self, X, self.missing, reset=False)
        self._check_cells(X)
        densities = [jaxgmm.log_prob(model, X, missing=self.missing) for model in self.models_]
        with np.errstate(divide="ignore"):
            return np.array(densities, np.float64).T + np.log(self.class_prior_)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The log of each class's posterior probability.

        Args:
            X: (N, D) rows.

        Returns:
            (N, classes) log-probabilities.

        Example:
            >>> from jaxgmm.sklearn import GaussianMixtureClassifier
            >>> X = np.array([[-1.0], [0.0], [1.0], [99.0], [100.0], [101.0]])
            >>> GaussianMixtureClassifier().fit(X, list("aaabbb")).predict_log_proba([[0.0]]).argmax().item()
            0
        """
        joint = self.predict_joint_log_proba(X)
        return joint - np.logaddexp.reduce(joint, axis=1, keepdims=True)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's posterior probability.

        Args:
            X: (N, D) rows.

        Returns:
            (N, classes) probabilities.

        Example:
            >>> from jaxgmm.sklearn import GaussianMixtureClassifier
            >>> X = np.array([[-1.0], [0.0], [1.0], [99.0], [100.0], [101.0]])
            >>> GaussianMixtureClassifier().fit(X, list("aaabbb")).predict_proba([[0.0]]).round(3).tolist()
            [[1.0, 0.0]]
        """
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """Each row's likeliest class.

        Args:
            X: (N, D) rows.

        Returns:
            (N,) labels from ``classes_``.

        Example:
            >>> from jaxgmm.sklearn import GaussianMixtureClassifier
            >>> X = np.array([[-1.0], [0.0], [1.0], [99.0], [100.0], [101.0]])
            >>> GaussianMixtureClassifier().fit(X, list("aaabbb")).predict([[98.0]]).tolist()
            ['b']
        """
        likeliest = self.predict_joint_log_proba(X).argmax(1)
        return self.classes_[likeliest]


def _is_search(sizes: Any, family: Any) -> bool:
    return isinstance(sizes, Iterable) or not isinstance(family, str) or family == "all"


def _rounding_variances(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    _, means, variances = observed_moments(x.astype(np.float64), weights)
    return rounding_variances(spacing_of(np.where(np.isnan(x), means, x)).resolutions, variances)


def _median(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))


def _robust_variance(deviations: np.ndarray, weights: np.ndarray) -> float:
    """From the median absolute deviation. Exact zeros count apart, or a sparse column would have none."""
    differs = deviations != 0
    if not differs.any():
        return 0.0
    typical = _median(np.abs(deviations[differs]), weights[differs]) / NORMAL_MAD
    return typical**2 * weights[differs].sum() / weights.sum()


def _variances_within(groups: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """(D,) about the classes' medians, pooled, so that no outlier in one class widens the others."""
    scales = []
    for column in range(groups[0][0].shape[1]):
        observed = [(x[:, column], weights, ~np.isnan(x[:, column])) for x, weights in groups]
        cells = [(x[seen].astype(np.float64), weights[seen]) for x, weights, seen in observed if seen.any()]
        medians = [_median(*own) for own in cells]
        deviations = np.concatenate([x - median for (x, _), median in zip(cells, medians, strict=True)])
        within = _robust_variance(deviations, np.concatenate([weights for _, weights in cells]))
        scales.append(within or LEAST_SCALE * np.var(medians) or 1.0)
    return np.array(scales)
