"""A drop-in replacement for ``sklearn.mixture.GaussianMixture``."""

from typing import Any, Self

import jax
import numpy as np
from sklearn.utils import Tags, check_random_state
from sklearn.utils.metaestimators import available_if

import jaxgmm
from jaxgmm import inference
from jaxgmm.core.families import CODES, FAMILIES, family_named
from jaxgmm.core.families.base import redundant_axes
from jaxgmm.core.model import GMM
from jaxgmm.data import validation
from jaxgmm.data.tables import read_table
from jaxgmm.fitting.online import Batch, Learner, Method
from jaxgmm.fitting.options import resolved_trainer
from jaxgmm.sklearn.base import CLASSIC_TYPES, Mixture, is_plain_em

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
        covariance_type: "full", "tied", "diag", "spherical", or any of the fourteen codes, such as "VEV".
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

    Attributes:
        weights_: (K,) the mixing weights.
        means_: (K, D).
        covariances_: (K, D, D); or (D, D), (K, D) or (K,) for a tied, diagonal or spherical family.
        precisions_: their inverses.
        precisions_cholesky_: the Cholesky factors of those.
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

    _covariance_types = (*CLASSIC_TYPES, *CODES)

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

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = bool(self.missing)
        return tags

    @property
    def _missing(self) -> bool:
        return validation.as_flag(self.missing, "missing")

    @property
    def _trainer(self) -> jaxgmm.Trainer:
        return resolved_trainer(self.trainer, None if self.reg_covar == "auto" else self.reg_covar)

    def _given_parts(self) -> tuple[Any, Any, Any]:
        return self.weights_init, self.means_init, self.precisions_init

    def _fit(
        self, X: np.ndarray, weights: np.ndarray | None, random: np.random.RandomState, resumed: bool
    ) -> None:
        earlier = self.lower_bound_ if resumed else np.inf
        result = self._whole_fit(
            X, weights, random, self._model(X.dtype, constrained=True) if resumed else None
        )
        self._learner = Learner.after(result)
        if self.regularised_.any():  # each call's steps would gain what the last call's shrinkage gave up
            self.converged_ |= abs(self.lower_bound_ - earlier) < (
                RESUMED_TOLERANCE if self.tol is None else self.tol
            )

    def _whole_fit(
        self, X: np.ndarray, weights: np.ndarray | None, random: np.random.RandomState, start: GMM | None
    ) -> jaxgmm.FitResult:
        options = self._options(self._trainer, X, weights, random, start)
        result = jaxgmm.fit(X, self.n_components, **options)
        self._set_attributes(result, result.model)
        # scikit-learn's bounds are the likelihoods before each step.
        self.lower_bounds_ = [result.start_log_likelihood, *result.history.tolist()][: result.steps]
        self.lower_bound_ = self.lower_bounds_[-1] if result.steps else -np.inf
        if self.regularised_.any():
            self.lower_bound_ = result.log_likelihood
        return result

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
        learner = getattr(self, "_learner", None)
        X, weights = self._checked(X, sample_weight, reset=learner is None)
        batch: Batch = X, np.ones(len(X)) if weights is None else weights.astype(np.float64)
        random = check_random_state(self.random_state)

        def fit_afresh(x: np.ndarray, weights: np.ndarray) -> jaxgmm.FitResult:
            return jaxgmm.fit(x, self.n_components, **self._options(self._trainer, x, weights, random, None))

        with jax.enable_x64(X.dtype == np.float64):
            if learner is None:
                self._learner = Learner.after(self._whole_fit(X, weights, random, None), batch)
                return self
            method = Method(self._ridge, self._missing, fit_afresh)
            self._learner, model, self.lower_bound_ = learner.learn(
                self._model(constrained=True), batch, method
            )
        self._set_model(model, self._learner.floors, self._learner.regularised)
        self.n_iter_ += 1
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
        return self._penalised("bic", X, sample_weight)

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
        return self._penalised("aic", X, sample_weight)

    def _penalised(self, criterion: str, X: Any, weights: Any) -> float:
        likelihood = self.score(X, sample_weight=weights)
        rows = len(read_table(X).rows) if weights is None else float(np.sum(weights, dtype=np.float64))
        return inference.penalised(criterion, self._n_parameters(), likelihood, rows)

    def _n_parameters(self) -> int:
        """Private in scikit-learn, but much used. Columns that the fit found redundant are not counted."""
        family = FAMILIES[getattr(self, "_learnt_family", family_named(self.covariance_type).name)]
        k, dims = np.shape(self.means_)
        redundant = redundant_axes(self._fitted).sum() if hasattr(self, "_fitted") else 0
        return int(family.free_parameters(k, max(1, dims - redundant)))
