"""A drop-in replacement for ``sklearn.mixture.GaussianMixture``."""

from functools import partial
from typing import Any, Self

import jax
import numpy as np
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if

import jaxgmm
from jaxgmm.core.families import FAMILIES
from jaxgmm.core.model import GMM
from jaxgmm.fitting import inference, validation
from jaxgmm.fitting.data.rows import Rows
from jaxgmm.fitting.online import Batch, Learner
from jaxgmm.sklearn.base import Mixture, is_plain_em


def _learns_online(estimator: "GaussianMixture") -> bool:
    if not is_plain_em(estimator.trainer):
        raise AttributeError(
            f"partial_fit is stepwise EM, so it needs trainer='em'; got {estimator.trainer!r}"
        )
    return True


class GaussianMixture(Mixture):
    """scikit-learn's Gaussian mixture, with its parameters, attributes and methods, fitted by jaxgmm.

    Parameters that differ:
        tol, max_iter: None leaves stopping to the trainer, which does not take a slow stretch for the end.
        reg_covar: "auto" adds nothing, and holds variances above a floor that follows the data's resolution.
        trainer: any jaxgmm trainer, by name or as an instance.

    ``floored_`` says which components that floor, and not their rows, keeps from being narrower.

    The methods compute in float64 unless both the fitted data and their input are float32.
    """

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

    def _given_parts(self) -> tuple[Any, Any, Any]:
        return self.weights_init, self.means_init, self.precisions_init

    def _fit(
        self, X: np.ndarray, weights: np.ndarray | None, random: np.random.RandomState, resumed: bool
    ) -> None:
        result = self._whole_fit(X, weights, random, self._model(X.dtype) if resumed else None)
        self._learner = Learner(result.total_weight, result.floor, None)

    def _whole_fit(
        self, X: np.ndarray, weights: np.ndarray | None, random: np.random.RandomState, start: GMM | None
    ) -> jaxgmm.FitResult:
        options = self._options(jaxgmm.trainer(self.trainer), X, weights, random, start)
        result = jaxgmm.fit(X, self.n_components, **options)
        self._set_attributes(result, result.model)
        # scikit-learn's bounds are the likelihoods before each step.
        self.lower_bounds_ = [result.start_log_likelihood, *result.history.tolist()][: result.steps]
        self.lower_bound_ = self.lower_bounds_[-1] if result.steps else -np.inf
        return result

    @available_if(_learns_online)
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn from one more batch, after ``fit`` or instead of it. Batches must come in random order.

        The first needs at least ``n_components`` rows. Up to 4,096 rows are kept, and fitted afresh as they
        double; after that each batch makes one step, and nothing of it is kept.
        """
        learner = getattr(self, "_learner", Learner())
        X, weights = self._checked(X, sample_weight, reset=not hasattr(self, "_learner"))
        batch: Batch = X, np.ones(len(X)) if weights is None else weights
        with jax.enable_x64(X.dtype == np.float64):
            if refitted := learner.refit(
                batch, partial(self._whole_fit, random=check_random_state(self.random_state), start=None)
            ):
                self._learner = refitted
                return self
        self._learner, model, self.lower_bound_ = learner.step(self._model(), batch, self._ridge)
        self._set_model(model, learner.floor)
        self.n_iter_ += 1
        return self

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
