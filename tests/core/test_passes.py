"""Every route through the data gives the float64 sufficient statistics."""

import os
import sys
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
import reference
from reference import ALL_FAMILIES, clusters, random_model

import jaxgmm
from jaxgmm.core import e_step, parameterisations
from jaxgmm.core.init import kmeans
from jaxgmm.core.shortlist import Shortlist
from jaxgmm.runtime import blocks

MOMENTS = {"diagonal": [], "scatter": ["scatter"], "full": ["full"]}


def assert_statistics(found, model, x, weights, moments, tolerance=2e-5):
    expected = reference.sufficient_statistics(model, x, weights.astype(float))
    for name in ["total_log_likelihood", "total_weight", "counts", "first", "second", *MOMENTS[moments]]:
        scale = np.abs(expected["counts" if name == "first" else name]).max()
        np.testing.assert_allclose(getattr(found, name), expected[name], atol=tolerance * scale, err_msg=name)


def uneven_weights(rows):
    weights = np.random.default_rng(1).uniform(0, 2, rows).astype(np.float32)
    weights[rows // 3 : rows // 3 + 300] = 0
    return weights


@pytest.mark.skipif(
    sys.platform == "win32" or "CI" not in os.environ,
    reason="only CI is sure to have a compiler",
)
def test_the_cpu_kernel_is_built():
    assert jaxgmm.has_cpu_kernel()


@pytest.mark.parametrize(
    "e_step", [jaxgmm.e_step, jax.jit(jaxgmm.e_step, static_argnums=3)], ids=["eager", "jit"]
)
@pytest.mark.parametrize("moments", MOMENTS)
@pytest.mark.parametrize("family", ["diag", "common-axes", "semi-tied", "full"])
def test_e_step(family, moments, e_step):
    model, x, weights = random_model(family), clusters(), uneven_weights(900)
    stats = e_step(model, x, weights, moments)
    accumulated = "full" if (family, moments) == ("full", "scatter") else moments
    assert_statistics(stats, model, x, weights, accumulated)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 5e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize(("columns", "k"), [(1, 1), (8, 2), (13, 7), (33, 5), (41, 2), (49, 3), (70, 2)])
@pytest.mark.parametrize(("family", "moments"), [("diag", "diagonal"), ("tied", "scatter"), ("full", "full")])
def test_passes_at_every_vector_width(family, moments, columns, k, dtype, tolerance):
    model = random_model(family, k=k, columns=columns).astype(dtype)
    x, weights = clusters(rows=777, columns=columns, spread=0.3) / 3, uneven_weights(777)
    assert_statistics(jaxgmm.e_step(model, x, weights), model, x, weights, moments, tolerance)
    for name, expected in [
        ("log_prob", reference.log_prob(model, x)),
        ("component_log_probs", reference.log_joint(model, x)),
        ("responsibilities", reference.responsibilities(model, x)),
        ("predict", reference.log_joint(model, x).argmax(1)),
    ]:
        np.testing.assert_allclose(
            getattr(jaxgmm, name)(model, x), expected, tolerance, tolerance, err_msg=name
        )


@pytest.mark.parametrize("kind", ["direct", "expanded", "mixed"])
@pytest.mark.parametrize(
    ("family", "moments"),
    [("diag", "diagonal"), ("tied", "scatter"), ("semi-tied", "full"), ("full", "full")],
)
def test_portable_parameterisations(kind, family, moments):
    model, x, weights = random_model(family, k=4), clusters(), uneven_weights(900)

    @jax.jit
    def accumulate(model, x):
        base = parameterisations.Direct if kind == "direct" else parameterisations.Expanded
        parameterisation = base(model, x[0], moments)
        if kind == "mixed":
            parameterisation = parameterisations.Mixed(parameterisation, 2)
        stats = blocks.Blocks(128, 128, True).sum(
            partial(e_step.block_statistics, parameterisation), x, weights, 1
        )
        log_joint = parameterisation.log_joint(x[:5].T)[0]
        return parameterisation.finish(stats), parameterisation.in_order(log_joint)

    stats, log_joint = accumulate(model, np.where(weights[:, None] > 0, x, np.nan))
    assert_statistics(stats, model, x, weights, moments, 5e-5)
    np.testing.assert_allclose(log_joint.T, reference.log_joint(model, x[:5]), rtol=1e-4, atol=1e-4)


def test_portable_pass_picks_an_accurate_parameterisation_for_each_member_of_a_stack(monkeypatch):
    monkeypatch.setattr(parameterisations, "WORTH_EXPANDING", 0)
    monkeypatch.setattr(parameterisations, "WORTH_MIXING", 0)
    accumulate = jax.jit(
        jax.vmap(
            partial(e_step.accumulate_in_blocks, moments="diagonal", blocks=blocks.ON_CPU), (0, None, None)
        )
    )
    near, weights = random_model("diag", k=8), np.ones(900, np.float32)
    for far_components in (0, 1, 4):
        far = np.arange(8)[:, None] < far_components
        model = near.replace(means=near.means + 3000 * far, variances=near.variances * np.where(far, 0.01, 1))
        x = np.array(jaxgmm.sample(0, model, 900))
        x[::2] = clusters()[::2]  # the rows that set the centre
        stats = jax.tree.map(lambda leaf: leaf[1], accumulate(jaxgmm.stack([near, model]), x, weights))
        expected = reference.sufficient_statistics(model, x, weights)
        np.testing.assert_allclose(stats.second, expected["second"], rtol=1e-3)


def test_scatter_of_tight_clusters_far_apart():
    model = random_model("diag")
    model = model.replace(means=1000 * model.means, variances=model.variances / 100)
    x, weights = np.asarray(jaxgmm.sample(0, model, 900)), np.ones(900, np.float32)
    assert_statistics(jaxgmm.e_step(model, x, moments="scatter"), model, x, weights, "scatter")


@pytest.mark.parametrize(
    "accumulate",
    [jaxgmm.e_step, jax.jit(partial(e_step.accumulate_in_blocks, moments="diagonal", blocks=blocks.ON_CPU))],
)
def test_long_sums_keep_float32_precision(accumulate):
    x = np.tile(np.float32([0.1, 0.7]), 3_000_000)[:, None]
    stats = accumulate(jaxgmm.GMM([1.0], [[0.0]], [[1.0]]), jax.device_put(x), np.ones(len(x), np.float32))
    np.testing.assert_allclose([stats.counts[0], stats.first[0, 0]], [6e6, 2.4e6], rtol=2e-5)


def test_rows_without_weight_may_hold_anything():
    model, x, weights = random_model("tied"), clusters(), uneven_weights(900)
    stats = jax.jit(jaxgmm.e_step)(model, np.where(weights[:, None] > 0, x, np.nan), weights)
    assert_statistics(stats, model, x, weights, "scatter")


def test_nan_in_traced_rows_is_not_hidden():
    x = clusters()
    x[5, 1] = np.nan
    densities = jax.jit(jaxgmm.log_prob)(random_model("diag"), x)
    assert np.flatnonzero(np.isnan(densities)).tolist() == [5]


def test_nested_vmap_over_models_and_data():
    models = [random_model("common-axes", seed) for seed in range(3)]
    data = [clusters(seed, rows=300) for seed in range(2)]
    over_data = jax.vmap(jaxgmm.evaluate_population, (None, 0))
    expected = [[reference.log_prob(model, x).mean() for model in models] for x in data]
    np.testing.assert_allclose(over_data(jaxgmm.stack(models), np.stack(data)), expected, rtol=1e-5)


def test_e_step_holds_no_rows_by_components_array():
    model, x = random_model("diag", k=512, columns=39), jax.ShapeDtypeStruct((1_000_000, 39), np.float32)
    weights = jax.ShapeDtypeStruct((1_000_000,), np.float32)
    for accumulate in (
        jaxgmm.e_step,
        partial(e_step.accumulate_in_blocks, moments="diagonal", blocks=blocks.ON_CPU),
    ):
        if jax.default_backend() == "cpu":
            assert (
                jax.jit(accumulate).lower(model, x, weights).compile().memory_analysis().temp_size_in_bytes
                < 2**27
            )


def test_statistics_add_across_chunks():
    model, x = random_model("full"), clusters()
    total = sum(jaxgmm.e_step(model, chunk) for chunk in np.split(x, 3))
    assert_statistics(total, model, x, np.ones(900), "full")
    with pytest.raises(ValueError, match="one model"):
        total + jaxgmm.e_step(random_model("full", seed=1), x)


def test_both_seedings_choose_the_same_rows():
    z, weights = clusters(rows=700), uneven_weights(700)
    draws = kmeans.seeding_draws(jax.random.key(0), (), 9)
    labels = [
        np.asarray(jax.jit(seed)(draws, z, weights))
        for seed in (kmeans.greedy_kmeans_pp, kmeans._portable_kmeans_pp)
    ]
    assert len(set(labels[0])) == 9
    np.testing.assert_array_equal(*labels)


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_an_em_step_is_differentiable(family):
    def likelihood_after_a_step(x):
        return jaxgmm.evaluate_population(jaxgmm.m_step(jaxgmm.e_step(model, x)), x)

    model, x = random_model(family), clusters(rows=60)
    direction = np.random.default_rng(0).normal(size=x.shape).astype(np.float32)
    value_and_slope = jax.jit(jax.value_and_grad(likelihood_after_a_step))
    ahead, behind = (float(value_and_slope(x + sign * 0.01 * direction)[0]) for sign in (1, -1))
    assert np.vdot(value_and_slope(x)[1], direction) == pytest.approx(
        (ahead - behind) / 0.02, rel=0.02, abs=3e-4
    )


@pytest.mark.parametrize("missing", [False, True])
def test_the_derivative_by_a_zero_weight_is_that_row_s_log_density(missing):
    model, x = random_model("full"), clusters(0, rows=20_000)
    weights = np.float32(np.arange(len(x)) < 100)  # whole blocks have none
    padded = x.copy()
    padded[-1] = np.inf

    def total(weights, rows):
        return jaxgmm.e_step(model, rows, weights, missing=missing).total_log_likelihood

    slopes = jax.jit(jax.grad(total))(weights, padded)
    np.testing.assert_allclose(slopes[:-1], jaxgmm.log_prob(model, x[:-1]), rtol=1e-4)
    assert slopes[-1] == 0


def far_apart(family, sharing, k=24, rows=4000):
    """Tight clusters thousands of standard deviations apart, each shared by so many components."""
    model = random_model(family, k=k)
    far = 300 * np.random.default_rng(0).normal(size=(k // sharing, 1, model.num_dimensions))
    means = (far + np.asarray(model.means).reshape(len(far), sharing, -1) / 100).reshape(k, -1)
    model = model.replace(means=np.float32(means), variances=model.variances / 100)
    return model, np.asarray(jaxgmm.sample(0, model, rows)), uneven_weights(rows)


@pytest.mark.parametrize("sharing", [1, 2, 4])
def test_a_shortlist_knows_when_it_is_accurate(sharing):
    model, x, weights = far_apart("diag", sharing)
    shortlist = Shortlist(jax.tree.map(np.asarray, model), x.mean(0), "diagonal")
    assert shortlist.is_accurate(e_step.block_statistics(shortlist, x, weights)) == (sharing <= 2)


@pytest.fixture
def accelerator_pass(monkeypatch):
    """The program that an accelerator gets, at its largest, but run here."""
    monkeypatch.setattr(parameterisations, "WORTH_EXPANDING", 0)
    monkeypatch.setattr(parameterisations, "WORTH_MIXING", 0)
    several = replace(blocks.ON_ACCELERATOR, most_rows=512)
    return jax.jit(partial(e_step.accumulate_in_blocks, blocks=several), static_argnums=3)


@pytest.mark.parametrize(("family", "moments"), [("diag", "diagonal"), ("diag", "scatter"), ("diag", None)])
def test_an_accelerator_s_pass_on_clusters_far_apart(accelerator_pass, family, moments):
    for sharing in (1, 2, 4):
        model, x, weights = far_apart(family, sharing)
        stats = accelerator_pass(model, x, weights, moments)
        expected = weights @ reference.log_prob(model, x)
        assert float(stats.total_log_likelihood) == pytest.approx(expected, abs=1e-5 * len(x))
        if moments:
            assert_statistics(stats, model, x, weights, moments)


def test_an_accelerator_s_pass_keeps_small_variances_far_out_and_scores_a_remote_row(accelerator_pass):
    centres = np.float32(10_000 * np.arange(8)[:, None] * np.ones(3))
    x = np.float32(np.repeat(centres, 500, 0) + 0.1 * np.random.default_rng(0).normal(size=(4000, 3)))
    model, weights = jaxgmm.GMM(np.full(8, 1 / 8), centres, np.full((8, 3), 0.02)), np.ones(4000, np.float32)
    fitted = jaxgmm.m_step(jaxgmm.Stats(model, *accelerator_pass(model, x, weights, "diagonal")))
    np.testing.assert_allclose(fitted.variances, np.float64(x).reshape(8, 500, 3).var(1), rtol=1e-4)
    x[0] = -1e5
    stats = accelerator_pass(model, x, weights, "diagonal")
    assert np.isfinite(stats.total_log_likelihood) and stats.counts.tolist() == [500] * 8


def test_the_gradient_through_a_shortlist(accelerator_pass):
    model, x, weights = far_apart("diag", sharing=2)
    gradient = jax.grad(lambda model: accelerator_pass(model, x, weights, None).total_log_likelihood)(model)
    expected = reference.sufficient_statistics(model, x, weights.astype(float))["first"] / model.variances
    np.testing.assert_allclose(gradient.means, expected, atol=1e-4 * np.abs(expected).max())


def test_the_derivative_by_a_zero_weight_where_a_shortlist_would_miss_it(accelerator_pass):
    model, x, _ = far_apart("diag", sharing=4, k=8)
    is_far = np.asarray(jaxgmm.predict(model, x)) >= 4
    means = np.array(model.means) - x[~is_far].mean(0)
    model, x = model.replace(means=means), x - x[~is_far].mean(0)
    gradient = jax.grad(lambda weights: accelerator_pass(model, x, weights, None).total_log_likelihood)
    np.testing.assert_allclose(gradient(np.float32(~is_far)), reference.log_prob(model, x), atol=1e-3)
