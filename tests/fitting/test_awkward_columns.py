"""Ordinary tables that mislead an initialisation, a floor or float32."""

import jax
import numpy as np
import pytest
import reference
from reference import by_first_column, clusters, random_model
from sklearn.metrics import adjusted_rand_score

import jaxgmm


def in_one_column(random):
    labels, x = random.integers(4, size=1000), random.normal(size=(1000, 30))
    x[:, 0] += 10 * labels
    return x, labels


def with_sentinels(random):
    labels, x = random.integers(3, size=1000), random.normal(size=(1000, 5))
    x[:, 0] += 8 * labels
    x[:5, 0], labels[:5] = -9999, 3
    return x, labels


def with_a_flag(random):
    labels, x = random.integers(2, size=1000), random.normal(size=(1000, 5))
    x[:, :2] += 6 * labels[:, None]
    x[:, 4] = random.random(1000) < 0.3
    return x, labels


@pytest.mark.parametrize("family", ["diag", "full"])
@pytest.mark.parametrize("make", [in_one_column, with_sentinels, with_a_flag])
def test_clusters_that_standardising_hides(make, family):
    found = 0
    for seed in range(20):
        x, labels = make(np.random.default_rng(seed))
        model = jaxgmm.fit(x, labels.max() + 1, covariance=family, key=seed).model
        found += adjusted_rand_score(labels, jaxgmm.predict(model, x)) > 0.95
    assert found >= 19


@pytest.mark.parametrize("family", ["diag", "full"])
@pytest.mark.parametrize("width", [1e4, 1e8])
def test_a_tight_cluster_beside_a_wide_one(width, family):
    random = np.random.default_rng(0)
    x = np.float32(
        np.concatenate([random.normal(0, 1, (300, 3)), random.normal(10 * width, width, (300, 3))])
    )
    np.testing.assert_allclose(by_first_column(jaxgmm.fit(x, 2, covariance=family).model)[2][0], 1, rtol=0.2)


def test_wild_rows_do_not_raise_the_floor_above_the_clusters():
    x = clusters()
    x[:45] = np.random.default_rng(0).uniform(-1e6, 1e6, (45, 3))
    assert jaxgmm.fit(x, 3).log_likelihood == pytest.approx(jaxgmm.fit(x, 3, floor=1).log_likelihood, abs=0.3)


@pytest.mark.parametrize("family", ["tied", "full"])
def test_nearly_dependent_columns(family):
    random = np.random.default_rng(0)
    begins, durations = random.uniform(0, 86400, 1000), random.normal(100, 10, 1000)
    model = jaxgmm.fit(np.column_stack([begins, begins + durations]), 1, covariance=family).model
    assert [-1, 1] @ reference.covariances(model)[0] @ [-1, 1] == pytest.approx(durations.var(), rel=0.01)


def test_whole_numbers_whose_means_float32_cannot_hold():
    x = (1.2e7 + np.repeat([0, 12], 300) + np.random.default_rng(0).normal(0, 0.8, 600)).round().astype(int)
    np.testing.assert_allclose(
        by_first_column(jaxgmm.fit(x, 2).model)[2][:, 0], x.reshape(2, -1).var(1), rtol=0.05
    )


def test_a_sentinel_does_not_coarsen_a_tied_variance():
    x = np.float32(np.repeat([-999999, 0, 0.1], 200) + np.random.default_rng(0).normal(0, 0.01, 600))
    assert jaxgmm.fit(x, 3, covariance="tied").model.variances[0, 0] == pytest.approx(2e-4 / 3, rel=0.2)


def test_weights_that_sum_to_one_cannot_count_rows():
    with pytest.raises(ValueError, match="sum to 1"):
        jaxgmm.bic(random_model("diag"), clusters(), np.full(900, 1 / 900))


def test_a_malformed_model_never_reaches_the_kernel():
    model, x = random_model("diag"), clusters()
    with pytest.raises(ValueError, match="shape"):
        jax.jit(lambda variances: jaxgmm.log_prob(model.replace(variances=variances), x))(np.ones((3, 1)))
    with pytest.raises(ValueError, match="int64"):
        jaxgmm.log_prob(model.replace(means=np.eye(3, dtype=int)), x)
    with pytest.raises(ValueError, match="too far"):
        jaxgmm.predict(model, 1e20 * x)


def test_building_blocks_treat_a_stack_member_by_member():
    models, x = [random_model("spherical", seed) for seed in range(2)], clusters()
    stacked = jaxgmm.stack(models)
    np.testing.assert_allclose(
        jaxgmm.reseed(jaxgmm.clamp(stacked, 1e-3)).variances, stacked.variances, rtol=1e-6
    )
    each = [jaxgmm.expected_log_likelihood(jaxgmm.e_step(model, x), model) for model in models]
    np.testing.assert_allclose(
        jaxgmm.expected_log_likelihood(jaxgmm.e_step(stacked, x), stacked), each, rtol=1e-5
    )


def test_a_float32_fit_with_x64_on():
    expected = jaxgmm.fit(clusters(), 3).log_likelihood
    with jax.enable_x64(True):
        result = jaxgmm.fit(clusters(), 3)
    assert result.model.dtype == np.float32 and result.log_likelihood == pytest.approx(expected)
