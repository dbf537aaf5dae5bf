import jax
import numpy as np
import optax
import pytest
import reference
from jaxgmm_plugins import genetic, swap
from reference import TRAINERS, clusters, random_model

import jaxgmm
from jaxgmm.testing import check_scorer, check_trainer


@pytest.mark.parametrize(
    ("name", "options", "family"),
    [
        *((name, {}, "diag") for name in TRAINERS if name not in ("genetic", "swap")),
        ("em", {}, "full"),
        ("genetic", {"population": 3, "founder_steps": 1, "offspring_steps": 2}, "diag"),
        ("genetic", {"population": 3, "founder_steps": 1, "local": "common-axes"}, "diag"),
        ("swap", {"population": 3, "steps": 2}, "diag"),
    ],
)
def test_trainers_keep_the_contract(name, options, family):
    check_trainer(jaxgmm.trainer(name, **options), family)


@pytest.mark.parametrize("name", ["likelihood", "vote", "ratio", "cohort", "cosine"])
def test_scorers_keep_the_contract(name):
    check_scorer(name)


def test_shared_axes_fit_correlated_clusters():
    x = clusters()
    plain, tied = jaxgmm.fit(x, 3), jaxgmm.fit(x, 3, covariance="tied")
    start = jaxgmm.GMM(tied.model.weights, tied.model.means, np.ones((3, 3)))
    for name in ("common-axes", "semi-tied"):
        result = jaxgmm.fit(x, 3, trainer=name, covariance=name, start=start)
        assert result.model.covariance == name and result.converged
        assert result.log_likelihood > max(plain.log_likelihood + 0.05, tied.log_likelihood - 1e-4)


def test_semi_tied_recovers_a_shared_transform_in_any_units():
    random = np.random.default_rng(0)
    truth = jaxgmm.GMM(
        np.ones(3) / 3, 9 * np.eye(3), 0.1 + 3 * np.eye(3), np.eye(3) + 0.4 * random.normal(size=(3, 3))
    )
    x, scales = np.asarray(jaxgmm.sample(0, truth, 900)), np.float32([1e-3, 1, 1e3])
    plain, scaled = (jaxgmm.fit(rows, 3, trainer="semi-tied").log_likelihood for rows in (x, x * scales))
    assert plain > reference.log_prob(truth, x).mean() and scaled == pytest.approx(plain, abs=1e-3)


def test_crossover_moves_whole_components_into_the_child_s_axes():
    mother, father = random_model("common-axes", 0), random_model("common-axes", 1)
    child, axes = genetic.cross(mother, father, np.array([False, True, False])), np.asarray(mother.axes)
    np.testing.assert_array_equal(child.means, [mother.means[0], father.means[1], mother.means[2]])
    along = np.diag(axes.T @ reference.covariances(father)[1] @ axes)
    np.testing.assert_allclose(child.variances, [mother.variances[0], along, mother.variances[2]], rtol=1e-5)


def test_mutation_does_not_depend_on_the_origin():
    model, factors = random_model("diag"), np.random.default_rng(0).normal(1, 0.1, (3, 7))
    shifted = genetic.mutate(model.replace(means=model.means + 100), factors)
    np.testing.assert_allclose(shifted.means - 100, genetic.mutate(model, factors).means, atol=1e-4)
    assert shifted.weights.sum() == pytest.approx(1)


def test_genetic_escapes_local_optima():
    data = [clusters(seed, rows=1000, columns=4, k=40) for seed in range(4)]
    plain, evolved = (
        np.array([fit.log_likelihood for fit in jaxgmm.fit_many(data, 12, trainer=name)])
        for name in ("em", "genetic")
    )
    assert (evolved > plain).sum() >= 3 and (evolved - plain).mean() > 0.005


def test_merge_costs_by_a_second_route():
    weights, means, variances = np.array([0.3, 0.7]), np.array([[0.0], [2.0]]), np.array([[1.0], [0.5]])
    merged = weights @ (variances + means**2) - (weights @ means) ** 2
    expected = (np.log(merged) - weights @ np.log(variances)) / 2
    costs = jax.jit(swap.merge_costs)(weights, means, variances)
    np.testing.assert_allclose(costs, [[np.inf, expected[0]], [expected[0], np.inf]], rtol=1e-5)


def test_swap_finds_fifty_clusters():
    solved = 0
    for seed in range(20):
        random, centres = np.random.default_rng(seed), np.empty((0, 2))
        while len(centres) < 50:
            centre = random.uniform(0, 60, (1, 2))
            if (np.linalg.norm(centres - centre, axis=1) >= 5).all():
                centres = np.concatenate([centres, centre])
        x = np.float32(centres.repeat(150, 0) + random.normal(size=(7500, 2)))
        means = np.asarray(jaxgmm.fit(x, 50, trainer="swap", key=seed).model.means)
        solved += np.linalg.norm(centres[:, None] - means, axis=2).min(1).max() < 1
    assert solved >= 19


@pytest.mark.parametrize("family", ["diag", "full"])
def test_swap_repairs_an_initialisation_that_em_cannot(family):
    x = np.float32(np.repeat([0, 20, 40], 300)[:, None] + np.random.default_rng(0).normal(size=(900, 3)))
    axes = np.stack([np.eye(3)] * 3) if family == "full" else None
    stuck = jaxgmm.GMM(
        np.ones(3) / 3, np.repeat([[-0.5], [0.5], [30]], 3, 1), np.repeat([[1], [1], [100]], 3, 1), axes
    )
    repaired = jaxgmm.fit(x, 3, trainer="swap", start=jaxgmm.stack([stuck] * 4))
    np.testing.assert_allclose(np.sort(repaired.model.means[:, 0]), [0, 20, 40], atol=0.3)
    assert repaired.log_likelihood > jaxgmm.fit(x, 3, start=stuck).log_likelihood + 0.5


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (
            "diag",
            {"optimiser": optax.sgd, "learning_rate": 0.3, "options": {"momentum": 0.8}, "batch_rows": 200},
        ),
        ("spherical", {"optimiser": "lbfgs", "learning_rate": None, "batch_rows": None}),
        ("tied", {}),
        ("full", {"batch_rows": 200}),
    ],
)
def test_gradient_ascent_reaches_em_s_optimum(family, options):
    x = clusters()
    start, trainer = jaxgmm.start(0, x + 0.5, 3, covariance=family), jaxgmm.trainer("gradient", **options)
    result = jaxgmm.fit(x, 3, trainer=trainer, start=start)
    assert result.log_likelihood == pytest.approx(jaxgmm.fit(x, 3, start=start).log_likelihood, abs=5e-3)
    assert trainer == jaxgmm.trainer("gradient", **options)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("genetic", {"population": 1}, "population"),
        ("genetic", {"local": "swap"}, "local"),
        ("genetic", {"size": 3}, "its options are population"),
        ("swap", {"steps": 1.5}, "steps"),
        ("gradient", {"optimiser": optax.adam(0.1)}, "factory"),
        ("gradient", {"options": {"speed": 1}}, "speed"),
    ],
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises(ValueError, match=message):
        jaxgmm.trainer(name, **options)
