"""Small inputs on which mixture libraries tend to fail, under default settings and in float32."""

import jax
import numpy as np
import pandas as pd
import pytest
import reference
from reference import FAMILIES, by_first_column, clusters, random_model
from sklearn.metrics import adjusted_rand_score

import jaxgmm


def two_groups(seed, rows, centres, stds):
    noise = np.random.default_rng(seed).normal(size=(2 * rows, len(centres[0])))
    return np.repeat(centres, rows, axis=0) + noise * stds


def slanted(seed):
    turn = np.array([[1, 1], [-1, 1]]) / np.sqrt(2)
    return np.float32(two_groups(seed, 300, [[0, 0], [0, 3]], [10, 0.3]) @ turn)


def separates(model, x):
    return adjusted_rand_score(np.arange(len(x)) < len(x) / 2, jaxgmm.predict(model, x)) >= 0.99


def holds_for_19_of_20_seeds(holds):
    failures = [seed for seed in range(20) if not holds(seed)]
    assert len(failures) <= 1, failures


@pytest.mark.parametrize("family", ["diag", "full"])
def test_two_distant_points(family):
    _, means, variances = by_first_column(jaxgmm.fit([0, 9999], 2, covariance=family, floor=0.1).model)
    np.testing.assert_allclose(means, [[0], [9999]])
    np.testing.assert_allclose(variances, 0.1, rtol=1e-5)


@pytest.mark.parametrize(
    "options", [*({"covariance": f} for f in FAMILIES), {"trainer": "common-axes"}], ids=str
)
@pytest.mark.parametrize(("offset", "std"), [(10_000, 0.1), (6e-5, 1e-5)], ids=["far apart", "tiny units"])
def test_variances_are_neither_swamped_nor_cancelled(options, offset, std):
    def holds(seed):
        x = np.float32(two_groups(seed, 500, [[0] * 3, [offset] * 3], std))
        model = jaxgmm.fit(x, 2, key=seed, **options).model
        variances = np.einsum("kdd->kd", reference.covariances(model))
        return separates(model, x) and np.allclose(variances, std**2, rtol=0.2, atol=0)

    holds_for_19_of_20_seeds(holds)


@pytest.mark.parametrize("family", ["diag", "full"])
@pytest.mark.parametrize("width", [1000, 1])
def test_a_wide_column_does_not_hide_the_clusters(width, family):
    def holds(seed):
        x = np.float32(two_groups(seed, 500, [[0, -3], [0, 3]], [width, 0.5]))
        return separates(jaxgmm.fit(x, 2, covariance=family, key=seed).model, x)

    holds_for_19_of_20_seeds(holds)


def test_thin_slanted_clusters_are_found_and_counted():
    def holds(seed):
        chosen = jaxgmm.select(slanted(seed), range(1, 7), covariance="full", key=seed)
        return chosen.components == 2 and separates(chosen.model, slanted(seed))

    holds_for_19_of_20_seeds(holds)


def test_round_clusters_in_a_line():
    def holds(seed):
        x = np.float32(
            np.repeat(8 * np.arange(5), 100)[:, None] + np.random.default_rng(seed).normal(size=(500, 2))
        )
        return np.allclose(
            by_first_column(jaxgmm.fit(x, 5, key=seed).model)[1][:, 0], 8 * np.arange(5), atol=1
        )

    holds_for_19_of_20_seeds(holds)


def test_slow_progress_is_not_convergence():
    def holds(seed):
        normal = np.random.default_rng(seed).multivariate_normal
        x = np.concatenate([normal([2, 4], [[5, 2], [2, 6]], 300), normal([0, 0], [[4, 2], [2, 3]], 100)])
        found = jaxgmm.fit(np.float32(x), 2, covariance="full", key=seed)
        with jax.enable_x64(True):
            start = jaxgmm.start(seed, np.float32(x), 2, covariance="full")
            settled = jaxgmm.fit(x, 2, start=start, max_steps=5000, tolerance=0, compiled=True).model
        return found.converged and np.allclose(
            np.sort(found.model.weights), np.sort(settled.weights), atol=0.05
        )

    holds_for_19_of_20_seeds(holds)


def test_weights_on_sixty_rows():
    x, weights, start = clusters()[:60], np.arange(60) % 4, random_model("diag")
    repeated = jaxgmm.fit(x.repeat(weights, 0), 3, start=start)
    for scale in (1, 1e-40, 1e40):
        weighted = jaxgmm.fit(x, 3, weights=scale * weights, start=start)
        assert weighted.log_likelihood == pytest.approx(repeated.log_likelihood, abs=1e-5)
        np.testing.assert_allclose(weighted.model.means, repeated.model.means, atol=5e-3)
    with pytest.raises(ValueError, match="60 rows"):
        jaxgmm.fit(x, 3, weights=weights[1:])
    with pytest.raises(ValueError, match="row 0 has -1"):
        jaxgmm.fit(x, 3, weights=weights - 1)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_bad_value_is_named(value):
    x = clusters()
    x[417, 2] = value
    with pytest.raises(ValueError, match="row 417, column 2"):
        jaxgmm.fit(x, 3)


@pytest.mark.parametrize(
    "options",
    [*({"covariance": f} for f in FAMILIES), *({"trainer": t} for t in reference.TRAINERS[1:])],
    ids=str,
)
@pytest.mark.parametrize("case", ["two points repeated", "constant column", "all the same"])
def test_degenerate_rows(case, options):
    x = clusters()
    if case == "constant column":
        x[:, 1] = 7.3
    else:
        x[:] = np.repeat([1, 5 if case == "two points repeated" else 1], 450)[:, None]
    result = jaxgmm.fit(x, 3, **options)
    assert np.isfinite(jaxgmm.log_prob(result.model, x)).all() and np.isfinite(result.history).all()
    assert result.log_likelihood == pytest.approx(reference.log_prob(result.model, x).mean(), abs=0.01)
    assert (
        jaxgmm.fit(x, 3, floor=1e-3, **options).model.variances.min() >= 0.999e-3
        or "semi-tied" in options.values()
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_more_columns_than_rows(family):
    x = np.random.default_rng(0).normal(size=(12, 30)).astype(np.float32)
    for floor in (None, 1e-4):
        model = jaxgmm.fit(x, 2, covariance=family, floor=floor).model
        assert np.isfinite(jaxgmm.log_prob(model, np.concatenate([x, -x]))).all()
    assert np.linalg.eigvalsh(reference.covariances(model)).min() >= 0.95e-4


def test_shapes_of_input():
    x = clusters()
    with pytest.raises(ValueError, match=r"2 rows .* 3 components"):
        jaxgmm.fit(x[:2], 3)
    for nothing in (x[:0], []):
        with pytest.raises(ValueError, match=r"0 rows .* 3 components"):
            jaxgmm.fit(nothing, 3)
    expected = jaxgmm.fit(x, 3).log_likelihood
    for table in (
        pd.DataFrame(x),
        pd.DataFrame(x).astype("Float64"),
        x.tolist(),
        jax.device_put(x),
        np.asfortranarray(x),
    ):
        assert jaxgmm.fit(table, 3).log_likelihood == pytest.approx(expected)
    assert jaxgmm.fit(x[:2, 0], 2).model.means.shape == (2, 1)
    with pytest.raises(ValueError, match="'name'"):
        jaxgmm.fit(pd.DataFrame({"size": [1.0, 2.0], "name": ["a", "b"]}), 1)


@pytest.mark.parametrize(("first", "second"), [(1.7e9, 1.7e9 + 60), (1.7e9, 1.8e9), (0, 1.7e9)])
def test_times_that_float32_cannot_hold(first, second):
    x = two_groups(0, 300, [[first], [second]], 5)
    model = jaxgmm.fit(x, 2).model
    _, means, variances = by_first_column(model)
    np.testing.assert_allclose(means - [[first], [second]], 0, atol=1)
    np.testing.assert_allclose(variances, 25, rtol=0.2)
    assert separates(model, x) and jaxgmm.fit_many([x], 2)[0].model.dtype == np.float64


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_values_whose_squares_leave_float32(scale):
    x = np.float32(two_groups(0, 300, [[0], [12]], 1) * scale)
    np.testing.assert_allclose(jaxgmm.fit(x, 2).model.variances, scale**2, rtol=0.2)


def test_ordinary_float64_rows_keep_the_fast_path():
    assert jaxgmm.fit(clusters(dtype=np.float64), 3).model.dtype == np.float32


@pytest.mark.parametrize("family", FAMILIES)
def test_a_row_a_million_standard_deviations_away(family):
    model, x = random_model(family), clusters()
    x[0] = 1e6
    np.testing.assert_allclose(jaxgmm.log_prob(model, x), reference.log_prob(model, x), rtol=1e-5)
    np.testing.assert_allclose(jaxgmm.responsibilities(model, x).sum(1), 1, rtol=1e-6)
    with pytest.raises(ValueError, match="too far"):
        jaxgmm.log_prob(model, 1e20 * x)


def test_clear_clusters_do_not_hide_a_slow_pair():
    def ends_as_it_would_alone(seed):
        random, k, dims = np.random.default_rng(seed), 64, 20
        means, sizes = 8 * random.normal(size=(k, dims)), np.where(np.arange(k) == 1, 500, 1000)
        means[1] = means[0] + 2.5 * np.eye(dims)[0]
        x = np.float32(np.repeat(means, sizes, 0) + random.normal(size=(sizes.sum(), dims)))
        means[:2] = x[:1500].mean(0) + 0.05 * random.normal(size=(2, dims))

        def separation(k):
            start = jaxgmm.GMM(sizes[:k] / sizes[:k].sum(), means[:k], np.ones((k, dims)))
            found = np.asarray(jaxgmm.fit(x[: sizes[:k].sum()], k, start=start).model.means)
            return found[0, 0] - found[1, 0]

        return abs(separation(k) - separation(2)) < 0.1

    # Now and then the pair's gain is too small for a float32 likelihood to show.
    assert sum(map(ends_as_it_would_alone, range(8))) >= 7
