"""A drop-in replacement for ``sklearn.mixture.GaussianMixture``."""

import math
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax
import numpy as np
from numpy.random import RandomState
from sklearn.utils import Tags, check_random_state
from sklearn.utils.metaestimators import available_if

import jaxgmm
from jaxgmm.sklearn import layout
from jaxgmm.sklearn.base import Mixture, Weights, checked_weights, is_plain_em

RESUMED_TOLERANCE = 1e-5


def _learns_online(estimator: "GaussianMixture") -> bool:
    if not is_plain_em(estimator.trainer):
        raise AttributeError(
            f"partial_fit is stepwise EM, so it needs trainer='auto' or 'em'; got {estimator.trainer!r}"
        )
    return True


class GaussianMixture(Mixture):
    """scikit-learn's Gaussian mixture, with its parameters, attributes and methods, fitted by jaxgmm.

    The methods compute in float64 unless both the fitted data and their input are float32.

    Args:
        n_components: K.
        covariance_type: "full", "tied", "diag", "spherical", or any of the fourteen codes, such as "VEV"; or
            "low-rank", for wide data.
        reg_covar: a number to add to every variance. "auto" adds nothing, and holds variances above a floor
            that follows the data's resolution.
        tol: the least gain a step. None leaves it to the trainer, which does not take a slow stretch for the
            end.
        max_iter: the most steps. None leaves it to the trainer.
        n_init: the number of restarts.
        init_params: "kmeans" or "k-means++", which are the same here; "lbg"; "random" or "random_from_data".
        random_state: an integer, a NumPy ``RandomState`` or None.
        warm_start: whether ``fit`` goes on from the fitted attributes.
        verbose: whether to show a progress bar.
        verbose_interval: accepted, and unused.
        weights_init: (K,) the initial weights.
        means_init: (K, D) the initial means.
        precisions_init: the initial precisions, shaped like ``precisions_``.
        trainer: any jaxgmm trainer, by name or as an instance. "auto" is EM, and unless ``reg_covar`` is a
            number it shrinks a covariance matrix that has too few rows.
        missing: whether NaN cells are unobserved, in fitting and in predicting.
        rank: the number of factors in a "low-rank" component. None lets the data set it.

    Attributes:
        weights_: (K,) the mixing weights.
        means_: (K, D).
        covariances_: (K, D, D); or (D, D), (K, D) or (K,) for a tied, diagonal or spherical family.
        precisions_: their inverses.
        precisions_cholesky_: the Cholesky factors of those.
        loadings_: (K, D, R) of a low-rank fit. Its three (K, D, D) attributes are made each time they are
            read.
        noise_variances_: (K, D) the variances of its noise, or uniquenesses.
        converged_: whether the fit converged.
        n_iter_: its steps.
        lower_bound_: the mean log-likelihood before the last step.
        floored_: (K,) which components the floor keeps from being narrower.
        regularised_: (K,) which were shrunk.

    Example:
        >>> from jaxgmm.sklearn import GaussianMixture
        >>> X = np.array([[-1.0], [0.0], [1.0], [99.0], [100.0], [101.0]])
        >>> np.sort(GaussianMixture(2, random_state=0).fit(X).means_[:, 0]).round().astype(int).tolist()
        [0, 100]
    """

    _choices: ClassVar = {"covariance_type": (*layout.CLASSIC_CODES, *layout.LAYOUTS)}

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
        trainer: str | jaxgmm.Trainer = "auto",
        missing: bool = False,
        rank: int | None = None,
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
        self.missing = missing
        self.rank = rank

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = bool(self.missing)
        return tags

    @property
    def _missing(self) -> bool:
        return self.missing

    @property
    def _rank(self) -> int | None:
        """Other families ignore it, so that one grid search can cover them all."""
        return self.rank if self.covariance_type == "low-rank" else None

    @property
    def _trainer(self) -> jaxgmm.Trainer:
        has_own_regulariser = self.trainer == "auto" and self.reg_covar != "auto"
        return jaxgmm.trainer("em" if has_own_regulariser else self.trainer)

    def _given_parts(self) -> tuple[Any, Any, Any]:
        return self.weights_init, self.means_init, self.precisions_init

    def _fit(self, X: np.ndarray, weights: Weights, random: RandomState, resumed: bool) -> None:
        earlier = self.lower_bound_ if resumed else np.inf
        start = self._model(X.dtype, constrained=True) if resumed else None
        self._set_attributes(self._whole_fit(X, weights, random, start))
        if self.regularised_.any():  # each call's steps would gain what the last call's shrinkage gave up
            tolerance = RESUMED_TOLERANCE if self.tol is None else self.tol
            self.converged_ |= abs(self.lower_bound_ - earlier) < tolerance

    def _whole_fit(
        self, X: np.ndarray, weights: Weights, random: RandomState, start: jaxgmm.GMM | None = None
    ) -> jaxgmm.FitResult:
        return jaxgmm.fit(X, self.n_components, **self._options(self._trainer, X, weights, random, start))

    def _set_attributes(self, result: jaxgmm.FitResult) -> None:
        self._set_model(result)
        self.converged_, self.n_iter_ = result.converged, result.steps
        # scikit-learn's bounds are the likelihoods before each step.
        self.lower_bounds_ = [result.start_log_likelihood, *result.history.tolist()][: result.steps]
        self.lower_bound_ = self.lower_bounds_[-1] if result.steps else -np.inf
        if self.regularised_.any():
            self.lower_bound_ = result.log_likelihood

    @available_if(_learns_online)
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn from one more batch by stepwise EM, after ``fit`` or instead of it.

        Batches may come in any order. The first needs at least ``n_components`` rows. A random sample of
        4,096 rows is kept, to find clusters that arrive late; components may change places when one does.

        Args:
            X: (N, D) rows.
            y: ignored.
            sample_weight: (N,) how much each row counts. Whole numbers act as repeats.

        Returns:
            The estimator.

        Example:
            >>> from jaxgmm.sklearn import GaussianMixture
            >>> X = np.array([[-1.0], [0.0], [1.0], [99.0], [100.0], [101.0]])
            >>> GaussianMixture(2, random_state=0).partial_fit(X).partial_fit(X).weights_.round(2).tolist()
            [0.5, 0.5]

        References:
            Cappé and Moulines, "On-line expectation-maximization algorithm for latent data models", 2009.
        """
        resumed = hasattr(self, "_result")
        X, weights = self._checked(X, sample_weight, reset=not resumed)
        if resumed and self.n_components != len(self.weights_):
            raise ValueError(f"partial_fit cannot change n_components from {len(self.weights_)}; call fit")
        random = check_random_state(self.random_state)

        def refit(x: np.ndarray, weights: Weights, missing: bool) -> jaxgmm.FitResult:
            return self._whole_fit(x, weights, random)

        with jax.enable_x64(X.dtype == np.float64):
            previous = replace(self._result, model=self._model(constrained=True)) if resumed else None
            result: Any = jaxgmm.partial_fit(
                previous, X, weights, refit=refit, ridge=self._ridge, missing=self.missing
            )
        if resumed:
            self._set_model(result)
            self.lower_bound_, self.n_iter_ = result.batch_log_likelihood, self.n_iter_ + 1
        else:
            self._set_attributes(result)
        return self

    def bic(self, X: Any, sample_weight: Any = None) -> float:
        """The Bayesian information criterion.

        Args:
            X: (N, D) rows.
            sample_weight: (N,) how much each row counts. Whole numbers act as repeats.

        Returns:
            A number; lower is better.

        Example:
            >>> from jaxgmm.sklearn import GaussianMixture
            >>> X = np.array([[-1.0], [0.0], [1.0], [99.0], [100.0], [101.0]])
            >>> round(GaussianMixture(2, random_state=0).fit(X).bic(X), 1)
            31.9
        """
        deviance, rows = self._deviance(X, sample_weight)
        return deviance + self._n_parameters() * math.log(rows)

    def aic(self, X: Any, sample_weight: Any = None) -> float:
        """Akaike's information criterion.

        Args:
            X: (N, D) rows.
            sample_weight: (N,) how much each row counts. Whole numbers act as repeats.

        Returns:
            A number; lower is better.

        Example:
            >>> from jaxgmm.sklearn import GaussianMixture
            >>> X = np.array([[-1.0], [0.0], [1.0], [99.0], [100.0], [101.0]])
            >>> round(GaussianMixture(2, random_state=0).fit(X).aic(X), 1)
            32.9
        """
        return self._deviance(X, sample_weight)[0] + 2 * self._n_parameters()

    def _deviance(self, X: Any, weights: Any) -> tuple[float, float]:
        """Minus twice the total log-likelihood, and the number of rows that it is a sum over."""
        densities = self.score_samples(X)
        weights = checked_weights(densities, np.ones(len(densities)) if weights is None else weights, None)
        assert weights is not None
        if (rows := float(weights.sum(dtype=np.float64))) < 1.001:
            raise ValueError(
                f"a criterion counts weights as rows, and these sum to {rows:g}; scale them to the rows"
            )
        return -2 * float(weights.astype(np.float64) @ densities), rows

    def _n_parameters(self) -> int:
        """Private in scikit-learn, but much used. Columns that the fit found redundant are not counted."""
        fitted = self._result.model if hasattr(self, "_result") else None
        if fitted is not None and fitted.means.shape == np.shape(self.means_):
            return int(fitted.num_parameters)
        return int(self._model(constrained=True).num_parameters)
