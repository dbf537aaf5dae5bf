"""Estimators for scikit-learn."""

from jaxgmm.sklearn.mixture import GaussianMixture

__all__ = ["GaussianMixture"]
