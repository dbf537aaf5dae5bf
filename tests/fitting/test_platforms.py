"""What a fit does where the kernel, or float64, is missing."""

import itertools
import warnings

import jax
import numpy as np
import pytest
from reference import clusters, random_model

import jaxgmm
from jaxgmm.fitting.execution import programs
from jaxgmm.runtime import arrays, dispatch, native, platforms, routes
from jaxgmm.runtime.devices import Devices
from jaxgmm.runtime.routes import compiles_scoring


@pytest.fixture
def no_kernel(monkeypatch):
    monkeypatch.delenv("JAXGMM_PORTABLE", raising=False)
    monkeypatch.setattr(native, "_module", lambda: None)
    monkeypatch.setattr(native, "_installed", dict)
    monkeypatch.setattr(routes, "_slow_fits", itertools.count())


def warnings_of(fit, rows):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(clusters(rows=rows), 16, max_steps=1)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("fit", [jaxgmm.fit, lambda x, k, **options: jaxgmm.fit_many([x], k, **options)])
def test_the_first_large_fit_without_the_kernel_says_so(no_kernel, fit):
    assert warnings_of(fit, 500) == []
    (message,) = warnings_of(fit, 40_000)
    assert "without its CPU kernel" in message and "compiler" in message
    assert warnings_of(fit, 40_000) == []


def test_whoever_turns_the_kernel_off_is_not_told(no_kernel, monkeypatch):
    monkeypatch.setenv("JAXGMM_PORTABLE", "1")
    assert warnings_of(jaxgmm.fit, 40_000) == []


def test_instructions_that_cannot_run_here_are_refused(monkeypatch):
    monkeypatch.delenv("JAXGMM_PORTABLE", raising=False)
    monkeypatch.setenv("JAXGMM_INSTRUCTIONS", "altivec")
    with pytest.raises(ValueError, match=r"JAXGMM_INSTRUCTIONS must be .*; got 'altivec'"):
        native.instructions.__wrapped__()
    for name in native.modules():
        monkeypatch.setenv("JAXGMM_INSTRUCTIONS", name)
        assert native.instructions.__wrapped__() == name


@pytest.fixture
def on_a_tpu(monkeypatch):
    """The second CPU device stands in for one."""
    stand_in = jax.devices("cpu")[1]
    monkeypatch.setattr(
        platforms, "platform", lambda: "tpu" if jax.default_device.value == stand_in else "cpu"
    )
    with jax.default_device(stand_in):
        yield stand_in


def test_float64_fits_leave_a_tpu_for_its_host(on_a_tpu, monkeypatch):
    places, advance = {}, programs.advance

    def noted(fits, x, *arguments, **options):
        places[x.dtype.name] = x.devices()
        return advance(fits, x, *arguments, **options)

    monkeypatch.setattr(programs, "advance", noted)
    x, start = clusters(dtype=np.float64), random_model("diag")
    jaxgmm.fit(x, 3, start=start, compiled=True)
    light = np.full(900, 1e-20)
    assert jaxgmm.fit(x, 3, start=start, weights=light, compiled=True).model.dtype == np.float64
    assert places == {"float32": {on_a_tpu}, "float64": {jax.devices("cpu")[0]}}


def test_float64_models_are_not_scored_on_a_tpu(on_a_tpu):
    model = dispatch.to_host(random_model("diag"))
    assert compiles_scoring(model, 10**10) and not compiles_scoring(model.astype(np.float64), 10**10)


def test_a_mesh_of_tpus_stays_in_float32(monkeypatch):
    monkeypatch.setattr(Devices, "platform", "tpu")
    mesh, x = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("rows",)), clusters(rows=901, dtype=np.float64)
    with pytest.warns(RuntimeWarning, match="float32 blurs"):
        assert jaxgmm.fit(x + 1e6, 3, mesh=mesh).model.dtype == np.float32
    with pytest.raises(ValueError, match="beyond float32's range"):
        jaxgmm.fit(x * 1e20, 3, mesh=mesh)


@pytest.mark.parametrize("shape", [(1,), (37,), (130, 3)])
def test_an_accelerator_s_segment_sums_are_right_and_scatter_nothing(shape):
    random = np.random.default_rng(0)
    values, labels = random.normal(size=shape).astype(np.float32), random.choice([0, 2, 3, 5], shape[0])
    found = jax.jit(arrays._ordered_segment_sum, static_argnums=2)(values, labels, 7)
    np.testing.assert_allclose(found, arrays.segment_sum(values.astype(float), labels, 7), atol=1e-5)
    summed = jax.jit(lambda values, labels: arrays.segment_sum(values, labels, 7))
    assert (
        "stablehlo.scatter" not in jax.export.export(summed, platforms=["cuda"])(values, labels).mlir_module()
    )


def test_small_jobs_compile_nothing_beside_an_accelerator(on_a_tpu, compilations):
    x = clusters()
    model = jaxgmm.select(x).model
    jaxgmm.m_step(jaxgmm.e_step(jaxgmm.fit(x, 3, trainer="genetic").model, x))
    jaxgmm.evaluate_population(jaxgmm.stack([jaxgmm.start(key, x, 3) for key in range(4)]), x)
    jaxgmm.predict(model, jaxgmm.sample(0, model, 10))
    jaxgmm.covariances(model)
    assert compilations == []


@pytest.fixture
def kept_off_the_host(monkeypatch):
    """Device arrays of any size count as large. Gives the sizes of those that are read on the host."""
    monkeypatch.setattr(routes, "MOST_EAGER_NUMBERS", 0)
    sizes, asarray, array = [], np.asarray, np.array

    def noting(convert):
        def converted(value, *arguments, **options):
            if isinstance(value, jax.Array):
                sizes.append(value.size)
            return convert(value, *arguments, **options)

        return converted

    monkeypatch.setattr(np, "asarray", noting(asarray))
    monkeypatch.setattr(np, "array", noting(array))
    return sizes


def awkward_table(rows=60_000):
    """With a constant column, a rare flag and a rare cluster, in rows of which some have no weight."""
    random = np.random.default_rng(0)
    x = np.c_[clusters(rows=rows, spread=6), np.ones(rows), np.arange(rows) % 9000 == 8999].astype(np.float32)
    x[-40:, :3] += 80
    return x, np.float32(random.integers(3, size=rows))


def assert_same_fit(found, expected):
    assert found.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-4)
    assert (found.total_weight, found.redundant.tolist()) == (
        expected.total_weight,
        expected.redundant.tolist(),
    )
    np.testing.assert_allclose(found.floor, expected.floor, rtol=1e-3)
    np.testing.assert_allclose(np.sort(found.model.weights), np.sort(expected.model.weights), rtol=1e-2)


@pytest.mark.parametrize("missing", [False, True])
def test_a_device_array_is_fitted_where_it_lies(on_a_tpu, kept_off_the_host, missing):
    x, weights = awkward_table()
    x[::7, 0] = np.nan if missing else x[::7, 0]
    found = jaxgmm.fit(jax.device_put(x), 4, weights=weights, missing=missing)
    assert 0 < max(kept_off_the_host) <= len(x)
    assert_same_fit(found, jaxgmm.fit(x, 4, weights=weights, missing=missing, compiled=False))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_so_is_a_sharded_one(kept_off_the_host, kind):
    (x, weights), mesh = awkward_table(), jax.make_mesh((4,), ("d",), (kind,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        found = jaxgmm.fit(jax.device_put(x, jax.P("d")), 4, covariance="full", weights=weights)
    assert 0 < max(kept_off_the_host) <= len(x)
    assert_same_fit(found, jaxgmm.fit(x, 4, covariance="full", weights=weights))


@pytest.mark.parametrize("sharded", [False, True])
def test_a_device_array_is_scored_where_it_lies(on_a_tpu, kept_off_the_host, sharded):
    model, x = random_model("diag"), clusters(rows=80_000)
    mesh = jax.make_mesh((4,), ("d",), devices=jax.devices("cpu"))
    placed = jax.device_put(x, jax.NamedSharding(mesh, jax.P("d")) if sharded else None)
    functions = jaxgmm.log_prob, jaxgmm.responsibilities, jaxgmm.predict, jaxgmm.evaluate_population
    results = [function(model, placed) for function in functions]
    assert max(kept_off_the_host) < 100 and results[0].devices() == placed.devices()
    for function, found in zip(functions, results, strict=True):
        np.testing.assert_allclose(found, function(model, x), rtol=1e-4, atol=1e-6)


def test_other_placements_are_fitted_and_scored_too(on_a_tpu, kept_off_the_host):
    x, model = clusters(rows=80_000, columns=4), random_model("diag", columns=4)
    fitted, densities = jaxgmm.fit(x, 3, start=model, max_steps=2), jaxgmm.log_prob(model, x)
    alone, four = (
        jax.make_mesh((len(own),), ("d",), devices=own) for own in ([on_a_tpu], jax.devices("cpu"))
    )
    for mesh, spec in [(alone, jax.P("d")), (four, jax.P("d")), (four, jax.P(None, "d"))]:
        placed = jax.device_put(x, jax.NamedSharding(mesh, spec))
        assert_same_fit(jaxgmm.fit(placed, 3, start=model, max_steps=2), fitted)
        bound = jax.device_put(model, jax.devices("cpu")[2])
        np.testing.assert_allclose(jaxgmm.log_prob(bound, placed), densities, rtol=1e-4)
    with jax.enable_x64(True):
        wide = jax.device_put(np.float64(x))
    assert jaxgmm.fit(wide, 3, max_steps=2).model.dtype == np.float32


def test_a_long_job_s_numpy_array_goes_to_the_device_first(on_a_tpu, kept_off_the_host, monkeypatch):
    monkeypatch.setattr("jaxgmm.runtime.routes.COMPILING_A_PASS", 0)
    x = clusters()
    assert routes.devices_holding(x, Devices(), 3) and not routes.devices_holding(np.float64(x), Devices(), 3)
    assert_same_fit(jaxgmm.fit(x, 3), jaxgmm.fit(x, 3, compiled=False))


def test_float64_results_stay_off_a_tpu(on_a_tpu):
    with jax.enable_x64(True):
        model = jaxgmm.fit(clusters(dtype=np.float64), 3).model
        for array in (model.means, jaxgmm.covariances(model), jaxgmm.log_prob(model, clusters())):
            assert array.dtype == np.float64 and on_a_tpu not in array.devices()


def test_a_bad_value_on_a_device_is_named(on_a_tpu, kept_off_the_host):
    for value, message in [(np.nan, "NaN in row 7, column 1"), (np.inf, "infinite value in row 7, column 1")]:
        x = clusters()
        x[7, 1] = value
        with pytest.raises(ValueError, match=message):
            jaxgmm.fit(jax.device_put(x), 3, weights=np.arange(len(x)) != 7)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_a_device_array_beyond_the_squares_of_float32(on_a_tpu, kept_off_the_host, scale):
    x = clusters() * np.float32(scale)
    assert_same_fit(jaxgmm.fit(jax.device_put(x), 3), jaxgmm.fit(x, 3))


def test_seeding_and_sampling_on_a_device_give_the_host_s_initial_model(on_a_tpu, monkeypatch):
    x = clusters(rows=20_000, spread=6)
    expected = jaxgmm.fit(x, 3, max_steps=0)
    monkeypatch.setattr(routes, "COMPILING_A_FIT", 0)
    monkeypatch.setattr("jaxgmm.runtime.routes.COMPILING_A_PASS", 0)
    assert_same_fit(jaxgmm.fit(x, 3, max_steps=0), expected)
