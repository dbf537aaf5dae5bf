"""A model as a JAX distribution: shapes, export, logits, moments, the CDF, quantiles and divergences."""

import copy
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from reference import clusters, random_model
from scipy import optimize, special, stats

import jaxgmm
from jaxgmm import GMM
from jaxgmm.runtime import native

PER_ROW = [jaxgmm.log_prob, jaxgmm.component_log_probs, jaxgmm.responsibilities, jaxgmm.predict]
WEIGHTS, MEANS, STDS = np.array([0.25, 0.625, 0.125]), np.array([-2.0, 1.0, 6.0]), np.array([0.5, 1.0, 2.0])


@pytest.fixture(autouse=True)
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def line(weights=WEIGHTS, means=MEANS, stds=STDS):
    return GMM(weights, means[:, None], stds[:, None] ** 2)


def all_per_row(model, x, missing=False):
    return [function(model, x, missing=missing) for function in PER_ROW]


# Shapes


@pytest.mark.parametrize("shape", [(), (2, 3), (2, 0)])
@pytest.mark.parametrize("stacked", [False, True])
def test_rows_may_have_any_leading_shape(shape, stacked):
    model = jaxgmm.stack([random_model("diag"), random_model("tied")]) if stacked else random_model("full")
    table = clusters()[: np.prod(shape, dtype=int)]
    x = table.reshape(*shape, 3)
    for found in (all_per_row(model, x), jax.jit(all_per_row)(model, x)):
        for own, flat in zip(found, all_per_row(model, table), strict=True):
            assert own.shape == flat.shape[:stacked] + shape + flat.shape[stacked + 1 :]
            assert_allclose(np.reshape(np.asarray(own), flat.shape), flat, rtol=1e-5, atol=1e-6)


def test_a_vector_is_rows_for_a_model_of_one_column():
    x = np.array([0.0, 1.0, 2.0], np.float32)
    expected = reference.log_prob(line(), x[:, None])
    assert_allclose(jaxgmm.log_prob(line(), x), expected, rtol=1e-5)
    assert_allclose(jax.vmap(partial(jaxgmm.log_prob, line()))(x), expected, rtol=1e-5)
    assert jaxgmm.log_prob(line(), x[:1]).shape == (1,)
    assert jaxgmm.log_prob(line(), 1.0).shape == ()
    assert jax.eval_shape(lambda a: jaxgmm.log_prob(line(), [a, a]), 1.0).shape == (2,)


@pytest.mark.parametrize("function", PER_ROW)
def test_a_bad_cell_is_named_in_the_caller_s_shape(function):
    x = np.zeros((2, 4, 3))
    x[1, 2, 1] = np.nan
    with pytest.raises(ValueError, match=r"NaN in row \(1, 2\), column 1"):
        function(random_model("diag"), x)
    with pytest.raises(ValueError, match="NaN in row 0, column 1"):
        function(random_model("diag"), x[1, 2].tolist())
    with pytest.raises(ValueError, match=r"shape \(\.\.\., 3\).*\(2, 4, 2\)"):
        function(random_model("diag"), x[..., :2])
    assert np.isfinite(function(random_model("diag"), x, missing=True)).all()


@pytest.mark.parametrize(("family", "missing"), [("diag", False), ("full", False), ("full", True)])
def test_export_with_a_symbolic_number_of_rows(family, missing):
    model = random_model(family)
    model = model if missing else jaxgmm.stack([model, random_model(family, 1)])
    function = partial(all_per_row, model, missing=missing)
    shape = jax.export.symbolic_shape("n, 3" if missing else "n, m, 3")
    exported = jax.export.export(jax.jit(function))(jax.ShapeDtypeStruct(shape, np.float32))
    x = np.where(clusters() > 4, np.nan, clusters()) if missing else clusters().reshape(9, 100, 3)
    for found, expected in zip(exported.call(x), function(x), strict=True):
        assert_allclose(found, expected, rtol=1e-4, atol=2e-5)


def test_a_sum_over_symbolic_rows_is_refused():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), np.float32)
    with pytest.raises(ValueError, match="fixed number of rows"):
        jax.export.export(jax.jit(partial(jaxgmm.evaluate_population, random_model("diag"))))(x)


# Sampling


def test_a_shape_rearranges_the_rows_of_a_count():
    model = random_model("full")
    rows, labels = jaxgmm.sample(3, model, (4, 5), labels=True)
    flat_rows, flat_labels = map(np.asarray, jaxgmm.sample(3, model, 20, labels=True))
    assert_array_equal(rows, flat_rows.reshape(4, 5, 3))
    assert_array_equal(labels, flat_labels.reshape(4, 5))
    assert jaxgmm.sample(3, model, ()).shape == (3,)
    with pytest.raises(ValueError, match="n must be a whole number"):
        jaxgmm.sample(3, model, (4, -1))


def test_members_of_a_stack_draw_independently():
    models = jaxgmm.stack([line(), line()])
    rows = np.asarray(jaxgmm.sample(0, models, 4000))
    assert abs(np.corrcoef(rows[..., 0])[0, 1]) < 0.05
    assert all(stats.kstest(own[:, 0], partial(jaxgmm.cdf, line())).pvalue > 0.01 for own in rows)
    assert_allclose(jax.jit(partial(jaxgmm.sample, n=4000))(jax.random.key(0), models), rows, atol=1e-4)


@pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd, lambda function: jax.grad(jax.jit(function))])
def test_a_sample_s_derivative_by_the_weights_is_refused(transform):
    for build in (GMM, GMM.from_logits):

        def mean(weights, build=build):
            return jaxgmm.sample(0, build(weights, line().means, line().variances), 10).mean()

        with pytest.raises(ValueError, match="derivative by the weights"):
            transform(mean)(line().weights)


def test_a_sample_has_gradients_by_the_other_parameters():
    def second_moment(model):
        fixed = model.replace(weights=jax.lax.stop_gradient(model.weights))
        return (jaxgmm.sample(0, jaxgmm.stack([fixed]), 100_000) ** 2).mean()

    model = GMM(WEIGHTS, MEANS[:, None], STDS[:, None] ** 2, [[1.0]])
    gradient = jax.jit(jax.grad(jax.jit(second_moment)))(model)
    assert_allclose(gradient.means[:, 0], 2 * WEIGHTS * MEANS, rtol=0.03)
    assert_allclose(gradient.variances[:, 0], WEIGHTS, rtol=0.1)
    assert_allclose(gradient.axes, -2 * WEIGHTS @ STDS**2, rtol=0.05)


# Logits


def lopsided(logits=(0.0, -200.0)):
    return GMM.from_logits(logits, [[0.0, 0.0], [50.0, 0.0]], np.ones((2, 2)))


@pytest.mark.parametrize("rows", [1, 300])  # without the kernel and with it
def test_logits_are_exact_where_a_weight_underflows(rows):
    x, expected = np.tile(np.float32([50, 0]), (rows, 1)), -200 - np.log(2 * np.pi)
    assert_array_equal(lopsided().weights, [1, 0])
    for found in (all_per_row(lopsided(), x), jax.jit(all_per_row)(lopsided(), x)):
        densities, joint, responsibilities, labels = map(np.asarray, found)
        assert_allclose([densities, joint[:, 1]], expected, rtol=1e-6)
        assert_allclose([responsibilities[:, 1], labels], 1, rtol=1e-6)
    assert_allclose(jaxgmm.e_step(lopsided(), x).counts, [0, rows], atol=1e-6)
    gradient = jax.jit(jax.grad(lambda logits: jaxgmm.log_prob(lopsided(logits), x).mean()))
    assert_allclose(gradient(np.float32([7, -193])), [-1, 1], rtol=1e-5)
    assert_allclose(gradient(np.float32([7, -np.inf])), [0, 0], atol=1e-5)


@pytest.mark.parametrize("far", [0, 1])  # the component that is taken directly: the light one, or another
def test_logits_are_exact_in_a_large_portable_pass(far, monkeypatch):
    monkeypatch.setattr(native, "is_built", lambda: False)
    means, logits = np.zeros((64, 8)), np.where(np.arange(64) == 0, -200.0, 0)
    means[0], means[far] = 10, 100.3
    model = GMM.from_logits(logits, means, np.ones_like(means))
    densities = jaxgmm.log_prob(model, np.tile(means[:1], (2**16, 1)))
    assert_allclose(densities, special.log_softmax(logits)[0] - 4 * np.log(2 * np.pi), rtol=1e-5)


def test_log_weights_survive_what_keeps_the_weights():
    model, row = lopsided(), [50.0, 0.0]
    kept = [
        jaxgmm.stack([model, random_model("full", columns=2)])[0],
        jax.vmap(lopsided)(np.float32([[0, -200]]))[0],
        model.astype("float64"),
        model.replace(columns=["a", "b"]),
        pickle.loads(pickle.dumps(copy.deepcopy(model))),
    ]
    assert_allclose([jaxgmm.log_prob(own, row) for own in kept], jaxgmm.log_prob(model, row), rtol=1e-6)
    assert jaxgmm.predict(jaxgmm.marginal(model, 0), [50.0]) == 1
    assert_allclose(jaxgmm.condition(kept[0], 0, [50.0]).weights, [0, 1, 0])
    assert "log_weights=(2,)" in repr(jax.eval_shape(lambda: model))
    assert_allclose(jax.jit(jax.grad(jaxgmm.log_prob))(model, np.float32(row)).log_weights, [-1, 1])
    assert jaxgmm.condition(model, 1, [0.0]).log_weights[1] == pytest.approx(-200)


def test_a_model_from_logits_serves_as_any_other(tmp_path):
    plain, x = random_model("diag"), clusters()
    model = GMM.from_logits(np.log(plain.weights) + 5, plain.means, plain.variances)
    jaxgmm.save(tmp_path / "model.safetensors", model)

    def derived(model):
        return [
            model.replace(weights=model.weights),
            jaxgmm.adapt(model, x, update=["means"]),
            jaxgmm.fit(x, 3, start=model, max_steps=2).model,
            jaxgmm.reseed(model),
            jax.eval_shape(lambda: jaxgmm.run(0, "em", model, x).model),
        ]

    found, expected = derived(model), derived(plain)
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    found[-1], expected[-1] = jaxgmm.load(tmp_path / "model.safetensors"), plain
    jax.tree.map(partial(assert_allclose, rtol=1e-4), found, expected)
    assert model.summary() == plain.summary()


# Moments, the CDF and quantiles


@pytest.mark.parametrize("family", ["diag", "semi-tied", "full"])
def test_moments(family):
    model = random_model(family)
    weights, means, _ = reference.parts(model)
    within = np.tensordot(weights, reference.covariances(model), 1)
    expected = weights @ means, within + np.cov(means.T, aweights=weights, bias=True)
    of_stack = jax.jit(jaxgmm.moments)([random_model(family, 1), model])
    for own, stacked, right in zip(jaxgmm.moments(model), of_stack, expected, strict=True):
        assert_allclose([own, np.asarray(stacked)[1]], [right, right], rtol=1e-5, atol=1e-6)


def exact_quantile(level, weights=WEIGHTS, means=MEANS, stds=STDS):
    tail, mass = (stats.norm.cdf, level) if level < 0.5 else (stats.norm.sf, 1 - level)
    return optimize.brentq(lambda x: weights @ tail(x, means, stds) / weights.sum() - mass, -99, 99)


def test_the_cdf_is_accurate_in_the_tails():
    values = np.array([[-np.inf, -16, -5, -2], [1, 4, 30, np.inf]], np.float32)
    expected = stats.norm.cdf(values[..., None], MEANS, STDS) @ WEIGHTS
    assert_allclose(jaxgmm.cdf(line(), values), expected, rtol=1e-6)
    assert_allclose(jax.jit(jaxgmm.cdf)([line(), line()], values), [expected] * 2, rtol=5e-5)
    by_model, by_values = jax.jit(jax.grad(lambda *own: jaxgmm.cdf(*own).sum(), (0, 1)))(line(), values)
    assert_allclose(
        by_values, stats.norm.pdf(values[..., None], MEANS, STDS) @ WEIGHTS, rtol=5e-5, atol=1e-25
    )
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(by_model))


def test_quantiles_are_accurate_in_the_tails():
    levels = np.array([1e-30, 1e-6, 0.25, 0.5, 0.9, 1 - 1e-12])
    expected = [exact_quantile(level) for level in levels]
    assert_allclose(jaxgmm.quantile(line().astype("float64"), levels), expected, rtol=1e-10)
    compiled = jax.jit(lambda models: jaxgmm.quantile(models, levels))
    assert_allclose(compiled([line(), line()]), [expected] * 2, rtol=1e-5)
    ends = np.float32([0, 1, -0.1, 1.1, np.nan])
    assert_array_equal(jax.jit(jaxgmm.quantile)(line(), ends), [-np.inf, np.inf, np.nan, np.nan, np.nan])
    assert_array_equal(jaxgmm.quantile(line(), [0, 1]), [-np.inf, np.inf])


def test_quantiles_between_clusters_and_along_axes():
    apart = GMM([0.5, 0.5], [[0.0], [20.0]], [[4.0], [4.0]], [[-2.0]])
    assert_allclose(jaxgmm.quantile(apart, [0.5, special.ndtr(1) / 2]), [10, 1], rtol=1e-6)
    times = GMM([1.0], [[1.7e9]], [[25.0]])
    assert jaxgmm.quantile(times, special.ndtr(1)) == pytest.approx(1.7e9 + 5, abs=1e-5)


def test_a_quantile_s_derivatives_are_the_implicit_ones():
    def quantile(level, *parameters):
        return jaxgmm.quantile(line(*parameters), level)

    def exact(packed):
        return exact_quantile(packed[0], *packed[1:].reshape(3, 3))

    gradient = jax.jit(jax.grad(quantile, (0, 1, 2, 3)))
    for level in (0.01, 0.99):
        expected = optimize.approx_fprime(np.hstack([level, WEIGHTS, MEANS, STDS]), exact, 1e-7)
        assert_allclose(np.hstack(gradient(level, WEIGHTS, MEANS, STDS)), expected, rtol=1e-3, atol=1e-4)
    z = special.ndtri(0.8)
    curvature = jax.jit(jax.grad(jax.grad(partial(jaxgmm.quantile, GMM([1.0], [[0.0]], [[1.0]])))))(0.8)
    assert_allclose(curvature, z / stats.norm.pdf(z) ** 2, rtol=1e-4)


# Divergences


def test_the_divergence_of_two_gaussians():
    model, other = random_model("full", 0, k=1), random_model("diag", 1, k=1)
    (own,), (others,) = reference.covariances(model), reference.covariances(other)
    shift = reference.parts(model)[1] - reference.parts(other)[1]
    ratio = np.linalg.solve(others, own + shift.T @ shift)
    expected = (np.trace(ratio) - 3 + np.log(np.linalg.det(others) / np.linalg.det(own))) / 2
    assert_allclose(jaxgmm.kl_divergence(0, model, other, 200_000), expected, rtol=0.02)
    for pair in ([model, other], other), (model, [other, model]), ([model, model], [other, model]):
        assert_allclose(jaxgmm.kl_divergence(0, *pair), [expected, 0], rtol=0.05, atol=1e-5)
    compiled = jax.jit(jaxgmm.kl_divergence)(jax.random.key(0), [model, other], other)
    assert_allclose(compiled, jaxgmm.kl_divergence(0, [model, other], other), rtol=1e-4, atol=1e-5)


def test_a_divergence_matches_columns_by_name():
    model = random_model("full").replace(columns=["a", "b", "c"])
    assert abs(jaxgmm.kl_divergence(0, model, jaxgmm.marginal(model, ["c", "a", "b"]))) < 1e-5


def test_a_divergence_s_gradient_is_unbiased():
    grid, packed = np.linspace(-20, 30, 5001), np.hstack([np.log(WEIGHTS), MEANS, STDS])
    other = GMM([1.0], [[0.0]], [[4.0]])

    def exact(packed):
        logits, means, stds = packed.reshape(3, 3)
        density = stats.norm.pdf(grid[:, None], means, stds) @ special.softmax(logits)
        return np.trapezoid(special.rel_entr(density, stats.norm.pdf(grid, 0, 2)), grid)

    def estimate(packed, key):
        logits, means, stds = packed.reshape(3, 3, 1)
        return jaxgmm.kl_divergence(key, GMM.from_logits(logits[:, 0], means, stds**2), other, 3)

    keys = jax.random.split(jax.random.key(0), 20_000)
    gradients = np.asarray(jax.jit(jax.vmap(jax.grad(estimate), (None, 0)))(packed, keys))
    errors = gradients.mean(0) - optimize.approx_fprime(packed, exact)
    assert (abs(errors) < 4 * stats.sem(gradients)).all()


# All of them


def test_small_jobs_compile_nothing(compilations):
    row = jax.device_put(np.zeros(1, np.float32).reshape(1, 1, 1))
    for model in (line(), jax.device_get(line()), GMM.from_logits([0, 1], [[0], [1]], [[1], [1]])):
        results = [
            jaxgmm.log_prob(model, row),
            jaxgmm.sample(0, [model, model], (2, 3)),
            *jaxgmm.moments(model),
            jaxgmm.cdf(model, 0.0),
            jaxgmm.quantile(model, 0.3),
            jaxgmm.kl_divergence(0, model, line()),
        ]
        assert all(result.dtype == np.float32 for result in results)
        assert all(isinstance(result, jax.Array) == (model.xp is jnp) for result in results)
    assert not compilations


def test_mistakes_are_named():
    result, wide = jaxgmm.fit(clusters()[:, 0], 1), random_model("diag")
    for call, message in [
        (lambda: jaxgmm.moments(result), "pass its .model"),
        (lambda: jaxgmm.cdf(result, 0), "pass its .model"),
        (lambda: jaxgmm.quantile(result, 0.5), "pass its .model"),
        (lambda: jaxgmm.kl_divergence(0, line(), result), "other must be a GMM"),
        (lambda: jaxgmm.kl_divergence(0, line(), wide), "other has 3 columns"),
        (lambda: jaxgmm.kl_divergence(0, [wide] * 2, [wide] * 3), "stack of 3"),
        (lambda: jaxgmm.cdf(wide, 0), "one column.*marginal"),
        (lambda: jaxgmm.cdf(line(), [0, np.nan]), r"values\[1\] is nan"),
        (lambda: jaxgmm.quantile(line(), 95), r"\[0, 1\]; levels is 95"),
        (lambda: jaxgmm.impute(wide, np.zeros(3)), r"x\[None\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_model_from_logits_stays_a_mixture_under_an_optimiser():
    model, x = GMM.from_logits([0.0, 0], [[0.0], [50]], [[1.0], [1]]), np.float32([-1, 0, 1, 50])

    def step(_, model):
        gradient = jax.grad(lambda model: jaxgmm.log_prob(model, x).mean())(model)
        return jax.tree.map(jax.lax.add, model, gradient.replace(variances=0 * gradient.variances))

    trained = jax.lax.fori_loop(0, 100, step, model)
    assert_allclose(trained.weights, [0.75, 0.25], rtol=1e-4)
    plain = trained.replace(weights=trained.weights)
    assert_allclose(jaxgmm.log_prob(trained, x), jaxgmm.log_prob(plain, x), rtol=1e-5)
