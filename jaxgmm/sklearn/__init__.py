"""Estimators for scikit-learn."""

from jaxgmm.sklearn.bayesian import BayesianGaussianMixture
from jaxgmm.sklearn.classifier import GaussianMixtureClassifier
from jaxgmm.sklearn.mixture import GaussianMixture

__all__ = ["BayesianGaussianMixture", "GaussianMixture", "GaussianMixtureClassifier"]
