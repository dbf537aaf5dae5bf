"""Small, wide and rounded tables, under default settings."""

import numpy as np
import pytest
import reference
from reference import FAMILIES, by_first_column
from sklearn import datasets, mixture
from sklearn.metrics import adjusted_rand_score

import jaxgmm
from jaxgmm.core.spacing import spacing_of
from jaxgmm.sklearn import GaussianMixture

IRIS, WINE = datasets.load_iris().data, datasets.load_wine().data


def digits(as_features):
    pixels, labels = datasets.load_digits(return_X_y=True)
    if not as_features:
        return pixels, labels
    features = np.tanh((pixels - pixels.mean(0)) / 48 @ np.random.default_rng(0).normal(size=(64, 256)))
    return features / np.linalg.norm(features, axis=1, keepdims=True), labels


@pytest.mark.parametrize("as_features", [False, True])
def test_digits_are_clustered_as_well_as_by_scikit_learn(as_features):
    x, labels = digits(as_features)
    ours, theirs = (
        [kind(10, random_state=seed).fit_predict(x) for seed in range(3)]
        for kind in (GaussianMixture, mixture.GaussianMixture)
    )
    indices = [np.mean([adjusted_rand_score(labels, found) for found in side]) for side in (ours, theirs)]
    assert indices[0] > indices[1] - 0.05 and min(np.bincount(found).min() for found in ours) > 20


@pytest.mark.parametrize("family", ["diag", "tied", "full"])
@pytest.mark.parametrize(
    ("x", "k"),
    [(IRIS, 3), (IRIS, 6), (WINE, 3), (IRIS[:, 2:3], 3)],
    ids=["iris", "iris in 6", "wine", "one column"],
)
def test_units_and_order_change_no_label(x, k, family):
    for seed in range(4):
        random, dims = np.random.default_rng(seed), x.shape[1]
        other = ((x + random.normal(size=dims) * x.std(0)) * 10 ** random.uniform(-3, 3, dims))[
            :, random.permutation(dims)
        ]
        labels = [
            jaxgmm.predict(jaxgmm.fit(own, k, covariance=family, key=seed).model, own) for own in (x, other)
        ]
        assert adjusted_rand_score(*labels) > 0.98


@pytest.mark.parametrize("criterion", ["bic", "held-out"])
def test_select_is_not_taken_in_by_rounding(criterion):
    draws = np.random.default_rng(0).normal(np.tile([10, 20], 5000), 1.5).round()
    for x, expected in [(IRIS[:, 1], 1), (draws[:1000], 2), (draws / 7, 2)]:
        chosen = jaxgmm.select(x, range(1, 9), criterion)
        assert not chosen.floored.any() and (criterion != "bic" or chosen.components == expected)


def test_nor_by_strays_logarithms_or_arithmetic():
    random = np.random.default_rng(0)
    whole, ends = random.normal(10, 1.5, 1000).round(), random.uniform(1000, 2000, 1000).round(1)
    columns = [np.log1p(random.poisson(5, 1000)), (ends + whole / 10).round(1) - ends, np.log(IRIS[:, 3])]
    columns += [np.concatenate([whole, random.normal(10, 1.5, strays).round(1)]) for strays in (5, 30, 100)]
    assert [jaxgmm.select(x, range(1, 6)).floored.any() for x in columns] == [False] * 6


@pytest.mark.parametrize("column", range(4))
def test_no_component_sits_on_one_rounded_value(column):
    chosen = jaxgmm.select(IRIS[:, column], range(1, 9))
    assert not chosen.floored.any() and np.sqrt(chosen.model.variances).min() > 0.05
    assert min(fit.model.variances.min() for fit in chosen.candidates.values()) > 0.99 * 0.1**2 / 12


@pytest.mark.parametrize("digits", [None, 1])
def test_a_real_pile_up_is_found_and_reported(digits):
    x = np.random.default_rng(0).normal(5, 2, 1000)
    x[:300] = 0
    chosen = jaxgmm.select(x if digits is None else x.round(digits), range(1, 5))
    zero = np.argmin(np.abs(np.asarray(chosen.model.means)))
    assert chosen.components == 2 and chosen.floored.tolist() == [zero == 0, zero == 1]
    assert chosen.model.weights[zero] == pytest.approx(0.3, abs=0.01)


def test_a_flag_adds_no_clusters():
    random = np.random.default_rng(0)
    x = random.normal(size=(4000, 3)) + np.repeat([[0], [6]], 2000, 0)
    x[:, 2] = random.random(4000) < 0.3
    assert jaxgmm.select(x, range(1, 6)).components == 2


def test_the_step_of_a_column_survives_stray_values():
    random = np.random.default_rng(0)
    rounded = random.normal(5, 1, 1000).round(1)
    filled, typed = rounded.copy(), rounded.copy()
    filled[:100], typed[:8] = rounded.mean(), random.normal(5, 1, 8)
    differences = (rounded + (shifts := random.normal(9, 1, 1000).round(1))) - shifts
    columns = np.column_stack(
        [rounded, filled, typed, differences, np.float32(rounded), random.normal(size=1000)]
    )
    np.testing.assert_allclose(spacing_of(columns, np.False_).resolutions, [0.1] * 5 + [0], atol=1e-4)


def test_one_component_has_the_variance_of_a_rare_flag():
    x = np.column_stack([np.arange(500) < 5, np.arange(500)])
    np.testing.assert_allclose(jaxgmm.fit(x, 1).model.variances[0], x.var(0), rtol=1e-4)


@pytest.mark.parametrize("criterion", ["bic", "aic"])
@pytest.mark.parametrize(
    "x", [IRIS, WINE, np.random.default_rng(0).normal(size=(60, 8))], ids=["iris", "wine", "noise"]
)
def test_select_prefers_no_component_with_too_few_rows(x, criterion):
    chosen = jaxgmm.select(x, range(1, 10), criterion, covariance="full")
    assert chosen.model.weights.min() * len(x) > x.shape[1] + 1
    assert chosen.components == min(chosen.scores, key=chosen.scores.get)


def test_one_wild_row_does_not_hide_the_clusters_from_select():
    x = np.random.default_rng(0).normal(size=(300, 2)) + 10 * np.eye(3, 2).repeat(100, 0)
    x[0] = -9999
    assert jaxgmm.select(x, range(1, 7), covariance="full").components == 4


@pytest.mark.parametrize("options", [{}, {"restarts": 4}, {"trainer": "swap"}], ids=str)
def test_a_fit_prefers_no_component_with_too_few_rows(options):
    x = np.random.default_rng(1).normal(size=(100, 4))
    for key in range(8):
        assert jaxgmm.fit(x, 5, covariance="full", key=key, **options).model.weights.min() * 100 > 5


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("family", FAMILIES)
def test_covariances_are_positive_definite_as_they_come(family, dtype):
    wide = np.random.default_rng(0).normal(size=(30, 40))
    for x in (wide, np.column_stack([wide[:, :2], wide[:, :2].sum(1)])):
        fitted = GaussianMixture(2, covariance_type=family, trainer="em", random_state=0).fit(x.astype(dtype))
        matrices = [np.asarray(jaxgmm.covariances(fitted.model_))]
        matrices += [fitted.covariances_, fitted.precisions_] if family in ("tied", "full") else []
        for own in matrices:
            assert own.dtype == dtype and np.linalg.eigvalsh(own.astype(float)).min() > 0
        assert fitted.floored_.all() == (family in ("tied", "full"))
        np.testing.assert_allclose(matrices[0], reference.covariances(fitted.model_), atol=1e-3)


@pytest.mark.parametrize(("rare", "family"), [(2000, "diag"), (200, "diag"), (200, "full"), (60, "diag")])
def test_a_rare_cluster_is_found(rare, family):
    centres = np.repeat([[0, 0], [10, 0], [0, 10], [10, 15]], [66_667, 66_667, 66_666, rare], 0)
    x = np.random.default_rng(0).standard_normal((len(centres), 10), np.float32)
    x[:, :2] += centres
    fits = [jaxgmm.fit(x, 4, covariance=family, key=key, max_steps=5).model for key in range(20)]
    assert sum(np.abs(np.asarray(fit.means)[:, :2] - [10, 15]).max(1).min() < 0.5 for fit in fits) >= 19


def test_two_repeated_points_are_no_rounding():
    _, means, variances = by_first_column(jaxgmm.fit([0] * 50 + [9999] * 50, 2).model)
    assert means[:, 0].tolist() == [0, 9999] and variances.max() < 1
