import jax
import numpy as np
import pytest
import reference
from jaxgmm_plugins import _special
from reference import CODES, FAMILIES, clusters, random_model
from scipy import special

import jaxgmm


def test_special_functions():
    x = np.logspace(-6, 8, 200)
    np.testing.assert_allclose(_special.digamma(x), special.digamma(x), 1e-12, 1e-12)
    np.testing.assert_allclose(_special.log_gamma(x), special.gammaln(x), 1e-12, 1e-12)


@pytest.mark.parametrize("family", ["diag", "full"])
def test_a_map_step_is_the_posterior_s_mode(family):
    x, start, scale, centre = clusters(rows=60), random_model(family), [1, 2, 3], np.array([1, 0, -1])
    trainer = jaxgmm.trainer("map", rows=5, scale=scale, mean_rows=2, mean=centre)
    model = jaxgmm.fit(x, 3, trainer, start=start, max_steps=1, tolerance=0).model
    weights, means, matrices = reference.em_step(start, x)
    n, offsets = len(x) * weights[:, None, None], (means - centre)[:, None]
    expected = (n * matrices + 5 * np.diag(scale) + 2 * n / (n + 2) * offsets.mT @ offsets) / (n + 5)
    np.testing.assert_allclose(
        reference.covariances(model), expected * (np.eye(3) if family == "diag" else 1), atol=1e-4
    )
    np.testing.assert_allclose(model.means, (n[:, 0] * means + 2 * centre) / (n[:, 0] + 2), atol=1e-5)
    np.testing.assert_allclose(model.weights, weights, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "family"), [*(("map", c) for c in CODES), *(("variational", f) for f in FAMILIES)]
)
def test_each_step_raises_the_objective(name, family):
    trainer = jaxgmm.trainer(
        name, mean_rows=1.5, rows=4, **({"prune": False} if name == "variational" else {})
    )
    x, key, objectives = clusters(rows=40, dtype=np.float64), np.zeros(2, np.uint32), []
    start = jax.tree.map(lambda a: np.asarray(a, float), jaxgmm.start(0, x, 3, covariance=family))
    state = trainer.init(key, start[None])
    for _ in range(12):
        stats = jaxgmm.e_step(trainer.models(state), x)
        objectives.append(trainer.objective(state, stats)[0])
        state = trainer.step(key, state, stats, None)
    assert np.diff(objectives).min() > -1e-6 and objectives[-1] > objectives[1]


@pytest.mark.parametrize("apart", [0.5, 5])
def test_map_scores_new_rows_of_a_wide_table_well(apart):
    random = np.random.default_rng(0)
    x = random.normal(size=(560, 4)) @ random.normal(size=(4, 40)) + random.normal(size=(560, 40))
    x = (x + apart * random.normal(size=(2, 40))[np.arange(560) % 2]) * np.logspace(-2, 2, 40)

    def held_out(**options):
        return float(jaxgmm.evaluate_population(jaxgmm.fit(x[:60], 2, **options).model, x[60:]))

    assert (
        held_out(trainer="map", covariance="full")
        > held_out(covariance="diag") + 5
        > held_out(trainer="em", covariance="full") + 100
    )


def test_map_does_not_depend_on_units_or_swamp_tight_clusters():
    x = 0.1 * np.random.default_rng(0).normal(size=(600, 2)) + 1000 * (np.arange(600) % 2)[:, None]
    plain, scaled = (jaxgmm.fit(rows, 2, "map", "full") for rows in (x, x * [1e3, 1e-3]))
    np.testing.assert_allclose(plain.model.variances, 0.01, rtol=0.2)
    assert plain.converged and scaled.log_likelihood == pytest.approx(plain.log_likelihood, abs=1e-3)


@pytest.mark.parametrize(("family", "rows"), [*((family, 600) for family in FAMILIES), ("full", 20_000)])
def test_spare_components_empty_themselves(family, rows):
    random = np.random.default_rng(0)
    labels = random.choice(3, rows, p=[0.6, 0.3, 0.1])
    x = random.normal(size=(rows, 2)) + np.array([[0, 0], [7, 0], [0, 7]])[labels]
    result = jaxgmm.fit(x, 10, "variational", family)
    weights = np.sort(result.model.weights)[::-1]
    assert result.converged and weights[3] < 1 / rows
    np.testing.assert_allclose(weights[:3], np.bincount(labels) / rows, atol=0.01)


@pytest.mark.parametrize(("name", "family"), [("map", "tied"), ("variational", "diag")])
def test_compiled_they_agree(name, family):
    x = clusters(rows=200)
    start = jaxgmm.start(0, x, 4, covariance=family)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        eager, compiled = (jaxgmm.fit(x, 4, name, start=start, compiled=flag) for flag in (False, True))
    np.testing.assert_allclose(compiled.model.weights, eager.model.weights, atol=5e-3)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("map", {"scale": [1, -1, 1]}, "scale must be positive"),
        ("map", {"scale": [1, 1]}, r"shape \(3,\)"),
        ("map", {"rows": -1}, "rows"),
        ("variational", {"rows": 1}, "more than 2"),
        ("variational", {"scatter": np.ones((3, 3))}, "positive definite"),
    ],
)
def test_bad_priors_are_named(name, options, message):
    with pytest.raises(ValueError, match=message):
        jaxgmm.fit(clusters(), 2, jaxgmm.trainer(name, **options))
