"""The same mathematics by a second route: NumPy and SciPy in float64, with whole covariance matrices."""

import numpy as np
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

import jaxgmm

FAMILIES = ["diag", "spherical", "tied", "full"]
ALL_FAMILIES = [*FAMILIES, "common-axes", "semi-tied", "low-rank"]
CODES = ["EII", "VII", "EEI", "VEI", "EVI", "VVI", "EEE", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV", "VVV"]
TRAINERS = ["em", "common-axes", "genetic", "swap", "semi-tied", "gradient"]


def clusters(seed=0, rows=900, columns=3, k=3, spread=3.0, dtype=np.float32):
    """Overlapping clusters with correlated columns. The default shape is shared, to share compilations."""
    random = np.random.default_rng(seed)
    mixing = np.eye(columns) + 0.4 * random.normal(size=(columns, columns))
    centres = spread * random.normal(size=(k, columns))
    return (random.normal(size=(rows, columns)) @ mixing + centres[random.integers(k, size=rows)]).astype(
        dtype
    )


def random_model(family, seed=0, k=3, columns=3):
    random = np.random.default_rng(seed)
    shape = {"spherical": (k, 1), "tied": (1, columns)}.get(family, (k, columns))
    axes = None
    if family == "low-rank":
        diagonal = random_model("diag", seed, k, columns)
        loadings = random.normal(size=(k, columns, max(1, columns // 3) + 1))
        return jaxgmm.GMM(diagonal.weights, diagonal.means, diagonal.variances, loadings=loadings)
    if family not in ("diag", "spherical"):
        noise = random.normal(size=(k, columns, columns) if family == "full" else (columns, columns))
        axes = (
            np.linalg.qr(noise)[0]
            if family == "common-axes"
            else np.eye(columns) + 0.5 * noise / columns**0.5
        )
    variances = np.broadcast_to(random.uniform(0.5, 2, shape), (k, columns))
    return jaxgmm.GMM(
        random.dirichlet(np.full(k, 5.0)), random.normal(size=(k, columns)), variances, axes, family
    )


def parts(model):
    """Weights, means, and axes for each component."""
    k, columns = model.means.shape
    axes = np.eye(columns) if model.axes is None else np.asarray(model.axes, float)
    return (
        np.asarray(model.weights, float),
        np.asarray(model.means, float),
        np.broadcast_to(axes, (k, columns, columns)),
    )


def covariances(model):
    if model.loadings is not None:
        loadings = np.asarray(model.loadings, float)
        return loadings @ loadings.mT + np.asarray(model.variances, float)[:, :, None] * np.eye(
            loadings.shape[1]
        )
    inverse = np.linalg.inv(parts(model)[2])
    return inverse.mT @ (np.asarray(model.variances, float)[:, :, None] * inverse)


def log_joint(model, x):
    weights, means, _ = parts(model)
    densities = [multivariate_normal(*pair).logpdf(x) for pair in zip(means, covariances(model), strict=True)]
    return np.log(weights) + np.reshape(densities, (len(weights), -1)).T


def log_prob(model, x):
    return logsumexp(log_joint(model, x), axis=1)


def responsibilities(model, x):
    return np.exp(log_joint(model, x) - log_prob(model, x)[:, None])


def sufficient_statistics(model, x, weights):
    _, means, axes = parts(model)
    weighted = responsibilities(model, x) * weights[:, None]
    y = (x.astype(float)[None] - means[:, None]) @ axes
    full = (weighted.T[:, :, None] * y).mT @ y
    return {
        "total_log_likelihood": weights @ log_prob(model, x),
        "total_weight": weights.sum(),
        "counts": weighted.sum(0),
        "first": np.einsum("nk,knd->kd", weighted, y),
        "second": np.einsum("kdd->kd", full),
        "scatter": full.sum(0),
        "full": full,
    }


def em_step(model, x):
    """Weights, means and whole covariances."""
    posteriors = responsibilities(model, x)
    means = posteriors.T @ x / posteriors.sum(0)[:, None]
    matrices = [np.cov(x.T, aweights=column, bias=True) for column in posteriors.T]
    return posteriors.mean(0), means, np.array(matrices)


def by_first_column(model):
    order = np.argsort(np.asarray(model.means)[:, 0])
    return [np.asarray(array)[order] for array in (model.weights, model.means, model.variances)]
