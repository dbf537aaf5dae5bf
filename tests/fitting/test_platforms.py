"""What a fit does where the kernel, or float64, is missing."""

import itertools
import warnings

import jax
import numpy as np
import pytest
from reference import clusters, random_model

import jaxgmm
from jaxgmm.fitting.execution import programs, routes
from jaxgmm.runtime import arrays, dispatch, native, platforms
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
    model = jaxgmm.select(x, [2, 3], covariance=["diag", "full"]).model
    jaxgmm.m_step(jaxgmm.e_step(jaxgmm.fit(x, 3).model, x))
    jaxgmm.predict(model, jaxgmm.sample(0, model, 10))
    jaxgmm.covariances(model)
    assert compilations == []
