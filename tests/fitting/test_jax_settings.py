"""Callers' own JAX settings and meshes."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from reference import FAMILIES, clusters, random_model

import jaxgmm


@pytest.mark.parametrize(
    "options",
    [
        *({"covariance": family} for family in FAMILIES),
        *({"trainer": name} for name in ("common-axes", "semi-tied", "genetic", "swap", "gradient")),
        {"start": "lbg", "restarts": 2},
    ],
    ids=str,
)
def test_fits_under_the_strictest_settings(options):
    x = clusters(rows=200)
    with jax.debug_nans(True), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        result = jaxgmm.fit(x, 3, max_steps=25, **options)
        likelihood = np.mean(np.asarray(jaxgmm.log_prob(result.model, x)))
        responsibilities, labels = jaxgmm.responsibilities(result.model, x), jaxgmm.predict(result.model, x)
        assert jaxgmm.sample(0, result.model, 4).shape == (4, 3) and not result.floored.any()
    assert result.log_likelihood == pytest.approx(likelihood, abs=1e-4)
    np.testing.assert_array_equal(np.argmax(responsibilities, 1), labels)


@pytest.mark.parametrize("ambient", [False, True])
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize(("shape", "family"), [((4,), "diag"), ((2, 2), "full")])
def test_rows_stay_where_the_caller_put_them(shape, family, kind, ambient):
    names = ("a", "b")[: len(shape)]
    mesh = jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices("cpu"))
    model, x = random_model(family), clusters(rows=4000)
    rows = jax.device_put(x, jax.NamedSharding(mesh, jax.P("a")))

    def passes(model, x):
        slope = jax.grad(jaxgmm.evaluate_population)(model, x).means
        return jaxgmm.m_step(jaxgmm.e_step(model, x)).means, slope, jaxgmm.log_prob([model, model], x)

    with jax.set_mesh(mesh if ambient else None):
        program = jax.jit(passes).lower(jax.device_get(model), rows).compile()
        found = program(jax.device_get(model), rows)
    assert "all-gather" not in program.as_text() and not found[2].is_fully_replicated
    for own, expected in zip(found, jax.jit(passes)(model, x), strict=True):
        np.testing.assert_allclose(own, expected, rtol=1e-4, atol=1e-5)
