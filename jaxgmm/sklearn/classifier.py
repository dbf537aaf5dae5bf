"""Classifying with a mixture for each class."""

from collections.abc import Iterable
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

import jaxgmm
from jaxgmm.sklearn import layout
from jaxgmm.sklearn.base import NAMES, checked_probabilities, checked_rows, checked_weights

# Of the variance between the classes: what the default prior pulls towards, if no class varies in a column.
# With all of that variance, small classes would make little use of a column that separates them.
LEAST_SCALE = 1e-6
RELATIVE_FLOOR = 1e-9  # of the variance within the classes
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
        rank: the number of factors in a "low-rank" component. Given several, BIC chooses for each class.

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
        rank: int | Iterable[int] | None = None,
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
        self.rank = rank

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
        weights = checked_weights(X, sample_weight, self.missing)
        check_classification_targets(y)
        weights = np.ones(len(X)) if weights is None else weights.astype(np.float64)
        weights /= min(1, weights[weights > 0].mean())  # priors and BIC count them as rows
        self.classes_ = np.unique(y[weights > 0])
        whole = self._one_gaussian(X, weights)
        # Classes of different sizes would give a constant column different variances, so it is left out.
        constant = whole.redundant & self._takes_any_columns()
        varying = X[:, ~constant] if constant.any() else X
        members = [(y == label) & (weights > 0) for label in self.classes_]
        groups = [(varying[own], weights[own]) for own in members]
        self.class_prior_ = self._priors(np.array([own.sum() for _, own in groups]))
        scale = _variances_within(groups)
        rounding = whole.floor[~constant]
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
        models = [_with_constants(layout.in_numpy(fit.model), whole.model, constant) for fit in fits]
        self.models_ = [model.replace(columns=names) for model in models]
        self.converged_ = np.array([fit.converged for fit in fits])
        self.n_iter_ = np.array([fit.steps for fit in fits])
        return self

    def _one_gaussian(self, x: np.ndarray, weights: np.ndarray) -> jaxgmm.FitResult:
        """It shows which columns are constant, and as its floor the variance of each one's rounding."""
        with jax.enable_x64(x.dtype == np.float64):
            return jaxgmm.fit(x, 1, "em", weights=weights, max_steps=0, missing=self.missing)

    def _takes_any_columns(self) -> bool:
        """A subclass may refer to columns, so only the trainer's own class can promise this."""
        if self.trainer is None:
            return True
        trainer = jaxgmm.trainer(self.trainer)
        return "any_columns" in vars(type(trainer)) and trainer.any_columns

    def _floor(
        self, x: np.ndarray, weights: np.ndarray, scale: np.ndarray, rounding: np.ndarray
    ) -> np.ndarray | None:
        """None, unless a column is constant in this class: the default floor would ignore its units.

        Such a column keeps the variance of the whole table's ``rounding``. Otherwise a rare flag that this
        class happened not to show would outweigh all other evidence.
        """
        varies = np.fmax.reduce(x) > np.fmin.reduce(x)
        if varies.all():
            return None
        has_one_component = not isinstance(self.n_components, Iterable) and self.n_components == 1
        # A class with a column that it never observed is reported by its own fit.
        is_unobserved = np.isnan(x).all(0).any()
        own = 0 if has_one_component or is_unobserved else self._one_gaussian(x, weights).floor
        return np.maximum(RELATIVE_FLOOR * scale, np.where(varies, own, rounding))

    def _fit_class(self, label: Any, group: tuple[np.ndarray, np.ndarray], options: dict[str, Any]) -> Any:
        sizes: Any
        family: Any
        (x, weights), sizes, family = group, self.n_components, self.covariance_type
        if weights.sum() < 2 and _is_search(sizes, family):  # BIC needs more, and the simplest would win
            sizes, family = 1, "spherical"
        options = options | {"weights": weights, "covariance": family}
        if "low-rank" in np.atleast_1d(family):
            options["rank"] = self.rank
        try:
            with jax.enable_x64(x.dtype == np.float64):
                if not _is_search(sizes, family) and not isinstance(options.get("rank"), Iterable):
                    return jaxgmm.fit(x, sizes, **options)
                return jaxgmm.select(x, sizes if isinstance(sizes, Iterable) else [sizes], **options)
        except ValueError as error:
            raise ValueError(f"class {label!r} cannot be fitted: {error}") from None

    def _priors(self, totals: np.ndarray) -> np.ndarray:
        if self.priors is None:
            return totals / totals.sum()
        return checked_probabilities(self.priors, "priors", len(totals), tolerance=1e-5)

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
        jaxgmm.check_data(X, missing=self.missing, names=NAMES)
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


def _with_constants(model: jaxgmm.GMM, whole: jaxgmm.GMM, constant: np.ndarray) -> jaxgmm.GMM:
    """The model of all the columns, in which every component has the constant ones as ``whole`` has them."""
    if not constant.any():
        return model
    kept, k = np.flatnonzero(~constant), model.num_components
    means = np.asarray(whole.means, model.dtype).repeat(k, 0)
    variances = np.asarray(whole.variances, model.dtype).repeat(k, 0)
    means[:, kept], variances[:, kept] = model.means, model.variances
    axes, unconstrained = None, "diag"
    if model.axes is not None:
        axes = np.tile(np.eye(len(constant), dtype=model.dtype), (*model.axes.shape[:-2], 1, 1))
        axes[..., kept[:, None], kept] = model.axes
        unconstrained = "full" if axes.ndim == 3 else "semi-tied"
    loadings = None
    if model.loadings is not None:
        loadings = np.zeros((*means.shape, model.rank), model.dtype)
        loadings[:, kept] = model.loadings
    model = model.replace(means=means, variances=variances, axes=axes, loadings=loadings)
    # A dead column's noise may be too wide for the family's constraints.
    return model.replace(covariance=unconstrained) if model.family.broken_rule(model) else model


def _median(values: np.ndarray, weights: np.ndarray) -> float:
    """The lower weighted median. ``np.quantile`` takes ten times as long on a small class."""
    order = values.argsort()
    cumulative = weights[order].cumsum()
    return float(values[order[cumulative.searchsorted(cumulative[-1] / 2)]])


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
