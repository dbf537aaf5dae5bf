import jax
import numpy as np
import pytest
import reference
from reference import ALL_FAMILIES, clusters, random_model

import jaxgmm
from jaxgmm import GMM


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_densities(family):
    model, x = random_model(family), clusters()
    close = {"rtol": 1e-5, "atol": 2e-5}
    np.testing.assert_allclose(jaxgmm.log_prob(model, x), reference.log_prob(model, x), **close)
    np.testing.assert_allclose(jaxgmm.component_log_probs(model, x), reference.log_joint(model, x), **close)
    np.testing.assert_allclose(
        jaxgmm.responsibilities(model, x), reference.responsibilities(model, x), **close
    )
    np.testing.assert_allclose(jaxgmm.covariances(model), reference.covariances(model), **close)
    np.testing.assert_array_equal(jaxgmm.predict(model, x), reference.log_joint(model, x).argmax(1))


def test_densities_over_several_blocks():
    model, x = random_model("diag", k=8), jax.device_put(clusters(rows=70_001))
    np.testing.assert_allclose(
        jaxgmm.responsibilities(model, x), reference.responsibilities(model, x), atol=5e-5
    )


@pytest.mark.parametrize("family", ["diag", "semi-tied", "full"])
def test_samples_have_the_model_s_moments(family):
    model = random_model(family)
    rows, labels = map(np.asarray, jaxgmm.sample(0, model, 60_000, labels=True))
    np.testing.assert_allclose(np.bincount(labels) / 60_000, model.weights, atol=0.01)
    for index, covariance in enumerate(reference.covariances(model)):
        np.testing.assert_allclose(rows[labels == index].mean(0), model.means[index], atol=0.06)
        np.testing.assert_allclose(np.cov(rows[labels == index].T), covariance, atol=0.05 * covariance.max())


@pytest.mark.parametrize(
    "families", [["diag", "spherical"], ["diag", "common-axes"], ["tied", "diag"], ALL_FAMILIES]
)
def test_a_stack_keeps_each_member_s_density(families):
    models = [random_model(family, seed, k=2 + seed % 3) for seed, family in enumerate(families)]
    expected = [reference.log_prob(model, clusters()) for model in models]
    np.testing.assert_allclose(jaxgmm.log_prob(jaxgmm.stack(models), clusters()), expected, rtol=2e-5)


def test_padding_takes_no_part():
    small, x = random_model("diag", k=2), clusters()
    padded = jaxgmm.stack([small, random_model("diag")])[0]
    assert jaxgmm.bic(padded, x) == pytest.approx(jaxgmm.bic(small, x))
    slopes = jax.jit(jax.grad(lambda model: jaxgmm.log_prob(model, x).sum()))(padded)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(slopes))


def test_family_follows_from_shapes_and_survives_jit():
    for family, expected in [("spherical", "diag"), ("common-axes", "semi-tied"), ("full", "full")]:
        model = random_model(family)
        assert GMM(model.weights, model.means, model.variances, model.axes).covariance == expected
        assert jax.jit(lambda model: model)(model).covariance == family
    with pytest.raises(AttributeError):
        model.means = None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1.0], [0.0], [1.0]), "shape"),
        (([1.0], [[0.0]], [[1.0]], None, "tied"), "axes"),
        (([1.0], [[0.0]], [[1.0]], None, "round"), "covariance must be"),
        (([0.5], [[0.0]], [[1.0]]), "sum to 1"),
        (([1.0], [[0.0]], [[-1.0]]), "positive"),
        (([1.0], [[np.nan]], [[1.0]]), "means"),
        (([1.0], [[0.0]], [[1.0]], [[2.0]], "common-axes"), "orthogonal"),
        (([1.0], [[0.0]], [[1.0]], [[0.0]]), "invertible"),
        (([0.5, 0.5], [[0.0], [1.0]], [[1.0], [2.0]], [[1.0]], "tied"), "same for every component"),
    ],
)
def test_what_is_no_mixture_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        jaxgmm.log_prob(GMM(*arguments), [[0.0]])


def test_a_model_that_needs_float64_keeps_it():
    model = GMM([0.5, 0.5], [[1.7e9], [1.7e9 + 60]], [[25.0], [25.0]])
    x = 1.7e9 + np.array([[1.0], [58.0]])
    np.testing.assert_allclose(jaxgmm.log_prob(model, x), reference.log_prob(model, x))
    np.testing.assert_allclose(jaxgmm.m_step(jaxgmm.e_step(model, x)).means, x, rtol=1e-12)
    with pytest.raises(ValueError, match="enable_x64"):
        jax.jit(lambda x: jaxgmm.log_prob(model, x))(x)
