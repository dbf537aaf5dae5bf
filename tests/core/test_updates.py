import jax
import numpy as np
import pytest
import reference
from reference import ALL_FAMILIES, clusters, random_model

import jaxgmm

CLOSE = {"rtol": 2e-4, "atol": 2e-4}


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_m_step(family):
    model, x = random_model(family), clusters()
    weights, means, full = reference.em_step(model, x)
    updated = jaxgmm.m_step(jaxgmm.e_step(model, x))
    assert updated.covariance == family
    np.testing.assert_allclose(updated.weights, weights, **CLOSE)
    np.testing.assert_allclose(updated.means, means, **CLOSE)
    if family in ("tied", "full"):
        expected = full if family == "full" else [np.tensordot(weights, full, 1)] * 3
        np.testing.assert_allclose(reference.covariances(updated), expected, **CLOSE)
    elif family == "low-rank":  # Ghahramani and Hinton's moments of the factors, and then their expansion
        loadings = np.asarray(model.loadings, float)
        slopes = np.linalg.solve(reference.covariances(model), loadings)
        cross = full @ slopes
        factors = np.eye(model.rank) - slopes.mT @ loadings + slopes.mT @ cross
        explained = cross @ np.linalg.solve(factors, cross.mT)
        expected = explained + np.eye(3) * (full - explained)
        np.testing.assert_allclose(reference.covariances(updated), expected, **CLOSE)
    else:
        axes = reference.parts(model)[2]
        along = np.einsum("kdd->kd", axes.mT @ full @ axes)
        expected = along.mean(1, keepdims=True) + 0 * along if family == "spherical" else along
        np.testing.assert_allclose(updated.variances, expected, **CLOSE)


def test_a_common_axes_step_follows_the_paper():
    model, x = random_model("common-axes"), clusters()
    old_axes = np.asarray(model.axes, float)
    weights, means, full = reference.em_step(model, x)  # equations 5 to 7
    new_axes = np.linalg.eigh(np.tensordot(weights, full, 1))[1][:, ::-1]  # 15 and 21
    variances = np.einsum("kdd->kd", old_axes.T @ full @ old_axes) @ (old_axes.T @ new_axes) ** 2  # 9 and 18

    stats = jaxgmm.e_step(model, x, moments="scatter")
    by_hand = jaxgmm.rotate(jaxgmm.m_step(stats), jaxgmm.principal_axes(stats))
    by_trainer = jaxgmm.fit(x, 3, trainer="common-axes", start=model, max_steps=1).model
    for stepped in (by_hand, by_trainer):
        axes = np.asarray(stepped.axes)
        np.testing.assert_allclose(axes.T @ axes, np.eye(3), atol=1e-5)
        np.testing.assert_allclose(np.abs(axes.T @ new_axes), np.eye(3), atol=1e-3)
        np.testing.assert_allclose(stepped.means, means, **CLOSE)
        np.testing.assert_allclose(stepped.variances, variances, rtol=1e-3)


def test_axes_need_a_scatter_and_must_be_orthogonal():
    with pytest.raises(ValueError, match="scatter"):
        jaxgmm.principal_axes(jaxgmm.e_step(random_model("diag"), clusters()))
    with pytest.raises(ValueError, match="orthogonal"):
        jaxgmm.rotate(random_model("diag"), 2 * np.eye(3))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("floor", [1e-9, 0.3], ids=["by the series", "by eigenvalues"])
def test_the_floor_of_fewer_rows_than_columns(floor, compiled):
    x = clusters(rows=25, columns=40, dtype=np.float64)
    values, vectors = np.linalg.eigh(np.cov(x.T, bias=True))
    with jax.enable_x64(True):
        stats = jaxgmm.e_step(random_model("full", k=1, columns=40), x)
        model = (jax.jit(jaxgmm.m_step) if compiled else jaxgmm.m_step)(stats, floor)
    whitening = np.asarray(model.axes)[0] / np.sqrt(np.asarray(model.variances)[0])
    roots = (vectors * np.maximum(values, floor) ** 0.5).T @ whitening
    np.testing.assert_allclose(roots.T @ roots, np.eye(40), atol=2e-3)


def test_the_floor_of_a_full_covariance_holds_in_every_direction():
    model, x = random_model("full"), clusters()
    _, _, full = reference.em_step(model, x)
    values, vectors = np.linalg.eigh(full)
    floor = np.median(values)
    expected = vectors * np.maximum(values, floor)[:, None, :] @ vectors.mT
    floored = jaxgmm.m_step(jaxgmm.e_step(model, x), floor=floor)
    np.testing.assert_allclose(reference.covariances(floored), expected, rtol=1e-3, atol=1e-3)


def test_adapt_follows_reynolds():
    prior, x, relevance = random_model("diag"), clusters()[:40], 12
    weights, means, variances = (np.asarray(a, float) for a in (prior.weights, prior.means, prior.variances))
    responsibilities = reference.responsibilities(prior, x)
    counts = responsibilities.sum(0)[:, None]
    alpha = counts / (counts + relevance)
    new_means = alpha * responsibilities.T @ x / counts + (1 - alpha) * means
    squares = alpha * responsibilities.T @ x**2 / counts + (1 - alpha) * (variances + means**2)
    new_weights = (alpha * counts / len(x))[:, 0] + (1 - alpha[:, 0]) * weights

    adapted = jaxgmm.adapt(prior, x, relevance)
    np.testing.assert_allclose(adapted.means, new_means, **CLOSE)
    np.testing.assert_allclose(adapted.variances, squares - new_means**2, **CLOSE)
    np.testing.assert_allclose(adapted.weights, new_weights / new_weights.sum(), **CLOSE)
    means_only = jaxgmm.adapt(prior, x, relevance, update="means")
    np.testing.assert_allclose(means_only.means, new_means, **CLOSE)
    np.testing.assert_array_equal(means_only.variances, prior.variances)


@pytest.mark.parametrize("family", ["tied", "full", "common-axes"])
def test_adapt_runs_from_the_prior_to_the_m_step(family):
    prior, x = random_model(family), clusters()
    for relevance, expected in [(1e9, prior), (0.0, jaxgmm.m_step(jaxgmm.e_step(prior, x)))]:
        adapted = jaxgmm.adapt(prior, x, relevance)
        np.testing.assert_allclose(reference.log_prob(adapted, x), reference.log_prob(expected, x), rtol=1e-3)


@pytest.mark.parametrize("family", ["diag", "full"])
def test_the_auxiliary_function_has_the_likelihood_s_gradient(family):
    model, x = random_model(family), clusters()
    by_statistics = jax.jit(jax.grad(jaxgmm.expected_log_likelihood, 1))(jaxgmm.e_step(model, x), model)
    by_autodiff = jax.jit(jax.grad(jaxgmm.evaluate_population))(model, x)
    for found, expected in zip(jax.tree.leaves(by_statistics), jax.tree.leaves(by_autodiff), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("family", ["diag", "full"])
def test_reseeding_fills_empty_components_and_keeps_the_mixture_s_moments(family):
    def moments(model):
        weights, means, _ = reference.parts(model)
        return weights @ means, weights @ (np.einsum("kdd->kd", reference.covariances(model)) + means**2)

    model = random_model(family).replace(weights=np.float32([0, 1, 0]))
    filled = jaxgmm.reseed(model)
    assert filled.weights.min() > 0.2 and len(np.unique(filled.means, axis=0)) == 3
    np.testing.assert_allclose(moments(filled), moments(model), **CLOSE)
