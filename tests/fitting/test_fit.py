import subprocess
import sys
from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import FAMILIES, clusters, random_model
from sklearn.mixture import GaussianMixture

import jaxgmm

seeded = settings(max_examples=8, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 10_000)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("family", FAMILIES)
def test_ten_steps_agree_with_scikit_learn(family):
    x = clusters(spread=1.5)
    start = jaxgmm.start(0, x + 1, 3, covariance=family)
    precisions = np.linalg.inv(reference.covariances(start))
    diagonals = np.einsum("kdd->kd", precisions)
    precisions = {"diag": diagonals, "spherical": diagonals[:, 0], "tied": precisions[0], "full": precisions}[
        family
    ]
    weights, means, _ = reference.parts(start)
    theirs = GaussianMixture(3, covariance_type=family, max_iter=10, tol=0, reg_covar=0)
    theirs.set_params(weights_init=weights / weights.sum(), means_init=means, precisions_init=precisions)
    wide = x.astype(float)
    theirs.fit(wide)

    ours = jaxgmm.fit(x, 3, "em", start=start, max_steps=10, tolerance=0)
    assert (ours.steps, len(ours.history), ours.converged, ours.model.dtype) == (10, 10, False, np.float32)
    assert ours.log_likelihood == pytest.approx(theirs.score(wide), abs=1e-5)
    np.testing.assert_allclose(jaxgmm.log_prob(ours.model, x), theirs.score_samples(wide), atol=1e-4)
    np.testing.assert_allclose(jaxgmm.responsibilities(ours.model, x), theirs.predict_proba(wide), atol=1e-4)
    assert jaxgmm.bic(ours.model, x) == pytest.approx(theirs.bic(wide), rel=1e-6)
    assert jaxgmm.aic(ours.model, x) == pytest.approx(theirs.aic(wide), rel=1e-6)


@pytest.mark.parametrize("family", ["diag", "tied", "full"])
@seeded
@given(seed=seeds)
def test_units_and_origins_change_only_the_units(family, seed):
    random, x = np.random.default_rng(seed), clusters(seed)
    scales = 10 ** random.uniform(-5, 5, 3)
    shifts = scales * random.uniform(-30, 30, 3)
    options = {"covariance": family, "max_steps": 15, "tolerance": 0, "key": seed}
    plain, moved = jaxgmm.fit(x, 3, **options), jaxgmm.fit(np.float32(x * scales + shifts), 3, **options)
    assert moved.log_likelihood + np.log(scales).sum() == pytest.approx(plain.log_likelihood, abs=2e-4)
    means = (reference.by_first_column(moved.model)[1] - shifts) / scales
    np.testing.assert_allclose(means, reference.by_first_column(plain.model)[1], atol=0.02)


@pytest.mark.parametrize("family", FAMILIES)
@seeded
@given(seed=seeds)
def test_whole_weights_are_repeats(family, seed):
    x, weights = clusters(seed)[:500], np.random.default_rng(seed).integers(0, 4, 500)
    options = {"start": jaxgmm.start(seed, x + 1, 3, covariance=family), "max_steps": 10, "tolerance": 0}
    weighted, repeated = (
        jaxgmm.fit(x, 3, weights=weights, **options),
        jaxgmm.fit(x.repeat(weights, 0), 3, **options),
    )
    np.testing.assert_allclose(weighted.history, repeated.history, atol=1e-4)
    np.testing.assert_allclose(weighted.model.means, repeated.model.means, atol=5e-3)


@pytest.mark.parametrize(
    ("trainer", "family"), [*(("em", family) for family in FAMILIES), ("semi-tied", "diag")]
)
@seeded
@given(seed=seeds, tolerance=st.sampled_from([0, None]), floor=st.sampled_from([None, 0.7]))
def test_the_likelihood_never_falls(trainer, family, seed, tolerance, floor):
    x = clusters(seed, spread=1.5)
    result = jaxgmm.fit(x, 3, trainer, family, key=seed, max_steps=60, tolerance=tolerance, floor=floor)
    assert np.diff(result.history).min() > -1e-5
    assert result.log_likelihood == pytest.approx(reference.log_prob(result.model, x).mean(), abs=2e-5)


def test_acceleration_reaches_plain_em_s_answer_in_fewer_steps():
    x, plain = clusters(3, spread=0.8), jaxgmm.trainer("em", accelerate=False)
    fast, slow = jaxgmm.fit(x, 3), jaxgmm.fit(x, 3, trainer=plain)
    assert fast.converged and fast.steps < 0.7 * slow.steps
    assert fast.log_likelihood > slow.log_likelihood - 1e-5


def test_the_key_decides_the_result():
    x = clusters(spread=0.5)
    first, again, other = (jaxgmm.fit(x, 3, key=key, max_steps=2) for key in (7, jax.random.key(7), 8))
    chex.assert_trees_all_equal(first, again)
    assert not np.array_equal(first.model.means, other.model.means)
    chex.assert_trees_all_equal(jaxgmm.fit(x, 3, start=jaxgmm.start(7, x, 3), max_steps=2), first)


def test_a_second_fit_compiles_nothing():
    jaxgmm.fit(clusters(), 3)
    with jax.no_tracing(True):
        assert jaxgmm.fit(clusters(1, rows=700), 3, max_steps=7, tolerance=0, floor=0.1, key=5).steps == 7


def test_restarts_return_the_best_of_their_initialisations():
    x, starts = clusters(k=6), [random_model("diag", seed) for seed in range(4)]
    alone = max((jaxgmm.fit(x, 3, start=start) for start in starts), key=lambda result: result.log_likelihood)
    together = jaxgmm.fit(x, 3, start=jaxgmm.stack(starts), restarts=4)
    assert together.log_likelihood == pytest.approx(alone.log_likelihood, abs=1e-5)
    assert len(together.history) == together.steps and together.history.max() == together.log_likelihood
    assert jaxgmm.fit(x, 3, restarts=4).log_likelihood >= jaxgmm.fit(x, 3).log_likelihood - 1e-5


def test_run_is_fit_under_the_caller_s_jit_and_vmap():
    data = np.stack([clusters(0), clusters(1)])

    def fit_one(key, x):
        return jaxgmm.run(key, "em", jaxgmm.start(key, x, 3), x, max_steps=200)

    results = jax.jit(jax.vmap(fit_one, (None, 0)))(jax.random.key(4), data)
    np.testing.assert_allclose(
        results.log_likelihood, [jaxgmm.fit(x, 3, key=4).log_likelihood for x in data], atol=1e-4
    )
    assert results.converged.all() and (np.isfinite(results.history).sum(1) == results.steps).all()


def test_lbg_finds_clusters_for_any_number_of_components():
    x = np.float32(np.repeat([0, 10, 25, 45, 70], 100) + np.random.default_rng(0).normal(size=500))
    means = np.sort(jaxgmm.start(0, x, 5, method="lbg").means[:, 0])
    np.testing.assert_allclose(means, [0, 10, 25, 45, 70], atol=0.5)


def test_the_initialisation_sees_a_few_remote_rows_among_many():
    x = clusters(rows=60_000, k=2)
    x[777:782] += 500
    assert jaxgmm.fit(x, 3).model.weights.min() == pytest.approx(5 / 60_000, rel=0.01)


def test_an_empty_component_is_reseeded():
    x, start = clusters(), random_model("diag")
    stranded = start.replace(means=start.means.at[0].set(1e4))
    assert jaxgmm.fit(x, 3, start=stranded).model.weights.min() > 0.05


@dataclass(frozen=True)
class Drifting(jaxgmm.Trainer):
    """Gets worse, and at last not finite."""

    def update(self, key, stats):
        model = stats.model
        return model.replace(variances=jnp.where(model.variances.max() > 100, jnp.nan, 3 * model.variances))


def test_a_non_finite_fit_is_not_converged_and_keeps_its_best_model():
    x = clusters()
    start = jaxgmm.fit(x, 3)
    with pytest.warns(RuntimeWarning, match="non-finite"):
        result = jaxgmm.fit(x, 3, trainer=Drifting(), start=start.model)
    assert not result.converged and np.isnan(result.history[-1]) and (np.diff(result.history[:-1]) < 0).all()
    assert result.log_likelihood == pytest.approx(start.log_likelihood)


def test_an_interrupted_fit_hands_over_its_best_model():
    def interrupt(result):
        raise KeyboardInterrupt

    x = clusters()
    with pytest.raises(KeyboardInterrupt) as caught:
        jaxgmm.fit(x, 3, max_steps=10**8, tolerance=0, progress=interrupt)
    so_far = caught.value.result
    assert 0 < so_far.steps < 1000 and not so_far.converged
    assert jaxgmm.fit(x, 3, start=so_far.model).log_likelihood >= so_far.log_likelihood - 1e-6


def test_progress_goes_to_standard_error(capsys):
    jaxgmm.fit(clusters(), 3, progress=True)
    printed = capsys.readouterr()
    assert "log-likelihood" in printed.err and not printed.out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "number of components"),
        ({"k": 2.5}, "number of components"),
        ({"covariance": "round"}, "covariance must be one of"),
        ({"covariance": "common-axes"}, "use trainer='common-axes'"),
        ({"covariance": "full", "trainer": "common-axes"}, "cannot fit 'full'"),
        ({"covariance": "full", "start": random_model("diag")}, "start is a 'diag' model"),
        ({"start": "random"}, "k-means"),
        ({"start": random_model("diag", k=2)}, "start has 2 components"),
        ({"start": random_model("diag", columns=2)}, "start has 2"),
        ({"floor": -1}, "floor"),
        ({"floor": [1, 2]}, "floor"),
        ({"tolerance": float("nan")}, "tolerance"),
        ({"restarts": 0}, "restarts"),
        ({"key": "seed"}, "key"),
        ({"mesh": 4}, "Mesh"),
        ({"x": np.zeros((5, 2, 2))}, "shape"),
        ({"x": [["a", "b"]] * 5}, "real numbers"),
        ({"x": [[1.0], [1.0, 2.0]]}, "rectangular"),
        ({"x": np.ma.masked_less(clusters(), 0)}, "masked"),
        ({"x": 1e200 * clusters(dtype=float)}, "rescale"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jaxgmm.fit(**{"x": clusters(), "k": 3} | options)


def test_importing_is_light_and_changes_no_setting():
    code = """
import sys, jax
before = dict(jax.config.values)
import jaxgmm
assert before == dict(jax.config.values)
assert not {"av", "matplotlib", "typer", "rich", "sklearn", "optax", "jaxgmm_plugins"} & set(sys.modules)
assert "jaxgmm.bench" not in sys.modules
jax.config.update("jax_num_cpu_devices", 2)  # fails once a backend has started
"""
    subprocess.run([sys.executable, "-c", code], check=True)
