"""Each instruction set that can run here gives NumPy's float64 results.

With JAXGMM_KERNEL_RUNNER set to a command that runs kernel_runner.cc, that build is tested instead.
"""

import os
import shlex
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import reference

import jaxgmm
from jaxgmm.core import densities, e_step
from jaxgmm.core.families import FAMILIES
from jaxgmm.core.init import kmeans
from jaxgmm.core.model import assemble
from jaxgmm.runtime import linalg, native

RUNNER = os.environ.get("JAXGMM_KERNEL_RUNNER")
TOLERANCES = {np.float32: 3e-5, np.float64: 2e-13}
both_dtypes = pytest.mark.parametrize("dtype", TOLERANCES)


def as_module(process):
    def described(array):
        return np.array([array.ndim, *array.shape, array.nbytes], np.int64).tobytes()

    def run(job, axes, products, threads, out, arrays):
        head = np.array([job, axes, products, threads, arrays[0].itemsize, len(arrays)], np.int64).tobytes()
        process.stdin.write(head + described(out) + b"".join(described(a) + a.tobytes() for a in arrays))
        process.stdin.flush()
        out[...] = np.frombuffer(process.stdout.read(out.nbytes), out.dtype).reshape(out.shape)

    return SimpleNamespace(run=run)


@pytest.fixture(scope="module", params=["runner"] if RUNNER else native.modules())
def module(request):
    if not RUNNER:
        yield native.modules()[request.param]
        return
    with subprocess.Popen(shlex.split(RUNNER), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield as_module(process)
    assert process.returncode == 0


@pytest.fixture(autouse=True)
def in_use(module, monkeypatch):
    monkeypatch.setattr(native, "_module", lambda: module)
    monkeypatch.setattr(native, "thread_limit", lambda: 3)


def mixture(random, family, k, columns, spread, upper=False):
    axes = None
    if FAMILIES[family].axes:
        noise = random.normal(size=FAMILIES[family].axes_shape((k, columns)))
        axes = np.eye(columns) + 0.4 * (np.triu(noise) if upper else noise) / columns**0.5
    weights, means = random.dirichlet(np.full(k, 5.0)), spread * random.normal(size=(k, columns))
    variances = np.ones((k, 1)) * random.uniform(0.5, 2, (1 if family == "tied" else k, columns))
    return assemble(weights, means, variances, axes, family)


def drawn(random, model, rows):
    labels = random.integers(model.num_components, size=rows)
    noise = random.normal(size=(rows, model.num_dimensions)) * np.sqrt(model.variances[labels])
    if model.axes is not None:
        inverse = np.linalg.inv(model.axes)
        noise = (noise[:, None] @ (inverse[labels] if inverse.ndim == 3 else inverse))[:, 0]
    return model.means[labels] + noise


def residuals_of(model, x):
    residuals = x.astype(float)[None] - model.means.astype(float)[:, None]
    return residuals if model.axes is None else residuals @ model.axes.astype(float)


@np.errstate(divide="ignore")
def log_joint_of(model, residuals):
    weights, variances = model.weights.astype(float), model.variances.astype(float)
    log_normalisers = np.log(weights) - np.log(2 * np.pi * variances).sum(1) / 2
    log_normalisers += 0 if model.axes is None else np.linalg.slogdet(model.axes.astype(float))[1]
    return log_normalisers - np.einsum("knd,knd,kd->nk", residuals, residuals, 0.5 / variances)


def assert_close(found, expected, scale, tolerance, name):
    assert found.shape == np.shape(expected), name
    excess = np.max(abs(found - expected) / (tolerance * scale + 1e-30))
    assert excess < 1, f"{name} is off by {excess:.3g} times the tolerance"


def check(random, model, x, dtype, moments="diagonal", looser=1):
    """Every job. Each statistic's error is judged by its own component and columns, not by the largest."""
    model, x, tolerance = model.astype(dtype), x.astype(dtype), looser * TOLERANCES[dtype]
    weights = random.uniform(0.1, 2, len(x)).astype(dtype)
    weights[len(x) // 3 : len(x) // 2] = weights[len(x) - len(x) // 7 :] = 0
    residuals = residuals_of(model, x)
    log_joint = log_joint_of(model, residuals)
    log_prob = np.logaddexp.reduce(log_joint, 1)
    responsibilities = np.exp(log_joint - log_prob[:, None])
    size = abs(log_prob) + model.num_dimensions
    assert_close(densities.log_prob(model, x), log_prob, size, tolerance / 10, "log_prob")
    found = densities.responsibilities(model, x)
    assert_close(found, responsibilities, size[:, None], tolerance / 10, "responsibilities")
    chosen = log_joint[np.arange(len(x)), densities.predict(model, x)]
    assert_close(chosen, log_joint.max(1), size, tolerance / 10, "predict")
    np.testing.assert_allclose(densities.component_log_probs(model, x), log_joint, tolerance, tolerance)

    padded = np.where(weights[:, None] > 0, x, np.nan)
    stats = e_step.accumulate(model, padded, weights, moments)
    weighted = (responsibilities.T * weights)[..., None] * residuals
    for found in (stats, e_step.accumulate(model, padded, weights, None)):
        assert_close(
            found.total_log_likelihood, weights @ log_prob, weights @ size, tolerance / 10, "likelihood"
        )
        assert_close(found.total_weight, weights.sum(dtype=float), len(x), tolerance / 10, "weight")
    counts, second = weights @ responsibilities, np.einsum("knd,knd->kd", weighted, residuals)
    mass = counts + model.weights * len(x)
    widths = np.sqrt(second + mass[:, None] * model.variances)
    assert_close(stats.counts, counts, mass, tolerance, "counts")
    assert_close(stats.first, weighted.sum(1), widths * np.sqrt(mass)[:, None], tolerance, "first")
    assert_close(stats.second, second, widths**2, tolerance, "second")
    if moments != "diagonal":
        full, areas = weighted.mT @ residuals, widths[:, :, None] * widths[:, None]
        pooled = (full, areas) if moments == "full" else (full.sum(0), areas.sum(0))
        assert_close(getattr(stats, moments), *pooled, tolerance, moments)
    return stats


@both_dtypes
@pytest.mark.parametrize(
    ("family", "moments"),
    [
        *(("diag", moments) for moments in ("diagonal", "scatter", "full")),
        *(("semi-tied", moments) for moments in ("diagonal", "scatter", "full")),
        *(("full", moments) for moments in ("diagonal", "full")),
    ],
)
def test_odd_shapes(family, moments, dtype):
    random = np.random.default_rng([len(family), len(moments)])
    for columns in (1, 2, 5, 8, 15, 17, 34, 64, 101):
        k, rows = random.integers(1, 20 if columns < 30 else 6), random.integers(9, 700)
        model = mixture(
            random, family, k, columns, random.choice([1, 6]) / columns**0.5, random.random() < 0.6
        )
        x = drawn(random, model, rows)
        model.weights[1:][random.random(k - 1) < 0.2] = 0
        check(random, model.replace(weights=model.weights / model.weights.sum()), x, dtype, moments)


@both_dtypes
@pytest.mark.parametrize(("family", "k", "columns"), [("diag", 13, 3), ("diag", 30, 21), ("tied", 22, 12)])
def test_overlapping_clusters_far_from_the_origin_beside_tight_ones(family, k, columns, dtype):
    random = np.random.default_rng(k)
    model = mixture(random, family, k, columns, 1 / columns**0.5)
    if family == "diag":  # rotating rows rounds them, which a tight component would show
        model.variances[1] *= 1e-5
        model.variances[2, 0] *= 1e-4
    model.means[3] += 30
    model = model.replace(means=model.means + 1000)
    check(random, model, drawn(random, model, 4500), dtype, looser=1 if family == "diag" else 4)


@both_dtypes
def test_a_central_component_that_no_row_chose_stays_empty(dtype):
    random = np.random.default_rng(0)
    model = mixture(random, "diag", 16, 40, 0.1)
    x = drawn(random, model, 4200)
    model.means[5], model.variances[5] = model.means.mean(0), 0.02
    assert check(random, model, x, dtype).counts[5] == 0


@both_dtypes
@pytest.mark.parametrize(
    ("family", "k", "columns"), [("diag", 131, 17), ("diag", 150, 41), ("semi-tied", 129, 32)]
)
def test_leaving_out_components_changes_nothing(family, k, columns, dtype):
    random = np.random.default_rng(k)
    model = mixture(random, family, k, columns, 14 / columns**0.5)
    model.means[:8] = model.means[0] + random.normal(size=(8, columns)) / columns**0.5  # these overlap
    if family == "diag":
        model.variances[9] *= 1e-6
        model.variances[10, 3] *= 1e-8
        model.variances[11] *= 30
    x = drawn(random, model, 2300)
    x[7], x[8] = 40 * x[7], model.weights @ model.means
    x[-700:] = x[-700:] / 8  # between the clusters, too many components matter for the screen to pay
    model.weights[20] = 0
    check(random, model.replace(weights=model.weights / model.weights.sum()), x, dtype, looser=4)


@both_dtypes
@pytest.mark.parametrize("k", [3, 140])
def test_a_row_that_is_not_finite_spoils_only_its_own_answers(k, dtype):
    random = np.random.default_rng(0)
    model = mixture(random, "diag", k, 20, 4).astype(dtype)
    x = drawn(random, model, 2100).astype(dtype)
    x[[5, 700, 2099], [0, 19, 7]] = np.nan, np.inf, np.finfo(dtype).max / 2
    assert np.flatnonzero(densities.predict(model, x) < 0).tolist() == [5, 700, 2099]
    assert np.flatnonzero(~np.isfinite(densities.log_prob(model, x))).tolist() == [5, 700, 2099]
    assert np.flatnonzero(np.isnan(densities.responsibilities(model, x)[:, 0])).tolist() == [5, 700, 2099]
    assert not np.isfinite(
        jaxgmm.Stats(model, *e_step.accumulate(model, x, np.ones(2100, dtype), "diagonal")).log_likelihood
    )


@both_dtypes
def test_thin_slanted_components_keep_their_thin_directions(dtype):
    random = np.random.default_rng(0)
    model = mixture(random, "full", 3, 7, 0.2, upper=True)
    model.variances[0, 1:] *= 1e-4 if dtype == np.float32 else 1e-8
    # Rounding the rows along the axes costs the ratio of the standard deviations, but not its square.
    check(
        random, model, drawn(random, model, 3000), dtype, "full", looser=10 if dtype == np.float32 else 1000
    )


@both_dtypes
@pytest.mark.parametrize("members", [2, 13])
def test_a_stack_gives_each_member_s_statistics(members, dtype):
    random = np.random.default_rng(0)
    models = [mixture(random, "full", 5, 9, 1).astype(dtype) for _ in range(members)]
    x, weights = drawn(random, models[0], 1500).astype(dtype), np.ones(1500, dtype)
    stacked = e_step.accumulate(jaxgmm.stack(models), x, weights, "full").full
    each = np.array([e_step.accumulate(model, x, weights, "full").full for model in models])
    assert_close(stacked, each, abs(each).max(), TOLERANCES[dtype], "full")
    np.testing.assert_array_equal(stacked, e_step.accumulate(jaxgmm.stack(models), x, weights, "full").full)


@both_dtypes
@pytest.mark.parametrize("columns", [8, 11, 33, 64, 77])
def test_triangular_algebra(columns, dtype):
    random = np.random.default_rng(columns)
    dense = (np.eye(columns) + random.normal(size=(3, columns, columns)) / columns).astype(dtype)
    upper, symmetric = np.triu(dense), dense + dense.mT
    cases = {
        "cholesky": (linalg.cholesky(symmetric), np.linalg.cholesky(symmetric.astype(float))),
        "inverse": (linalg.inverse(upper), np.linalg.inv(upper.astype(float))),
    }
    for name, left in (("dense", dense), ("upper", upper)):
        cases[f"{name}.T @ {name}"] = linalg.symmetric_product(left, left), left.mT.astype(float) @ left
        cases[f"{name} @ dense"] = linalg.product(left, dense[:1]), left.astype(float) @ dense[:1]
        cases[f"{name} @ upper"] = linalg.product(left, upper), left.astype(float) @ upper
    for name, (found, expected) in cases.items():
        assert_close(found, expected, abs(expected).max() * (expected != 0), TOLERANCES[dtype] / 10, name)
    symmetric[1, -1, -1] = -1
    assert np.isnan(linalg.cholesky(symmetric)).all((1, 2)).tolist() == [False, True, False]


@both_dtypes
def test_seeds(dtype):
    random = np.random.default_rng(0)
    z, weights = random.normal(size=(701, 5)).astype(dtype), random.integers(3, size=701).astype(dtype)
    draws = random.random((9, 4)).astype(dtype)
    np.testing.assert_array_equal(
        native.seed_rows(draws, z, weights), kmeans._portable_kmeans_pp(draws, z, weights)
    )


@both_dtypes
@pytest.mark.parametrize(
    ("rows", "columns", "k", "rank", "length"),
    [(9, 1, 1, 1, 1), (700, 5, 3, 7, 1), (300, 33, 4, 6, 30), (1100, 130, 5, 21, 0.2), (130, 17, 40, 2, 30)],
)
def test_low_rank(rows, columns, k, rank, length, dtype):
    """Long loadings make Woodbury's identity cancel, so that logits must be taken again."""
    random = np.random.default_rng(0)
    loadings = length * random.normal(size=(k, columns, rank))
    model = mixture(random, "diag", k, columns, spread=0.5).replace(loadings=loadings, covariance="low-rank")
    model = model.replace(weights=model.weights * (np.arange(k) != 2)).astype(dtype)
    labels = random.choice(np.flatnonzero(model.weights), rows)
    x = model.means[labels] + (loadings[labels] @ random.normal(size=(rows, rank, 1)))[..., 0]
    x = (x + random.normal(size=x.shape)).astype(dtype)
    weights, tolerance = (np.arange(rows) % 3).astype(dtype), TOLERANCES[dtype] * max(1, length)
    with np.errstate(divide="ignore"):
        log_joint = reference.log_joint(model, x)
    log_prob = np.logaddexp.reduce(log_joint, 1)
    np.testing.assert_allclose(densities.component_log_probs(model, x), log_joint, 30 * tolerance)
    assert_close(densities.log_prob(model, x), log_prob, abs(log_prob) + columns, 30 * tolerance, "log_prob")

    stats = e_step.e_step(model, np.where(weights[:, None] > 0, x, np.nan), weights)
    weighted = (np.exp(log_joint - log_prob[:, None]) * weights[:, None]).T[..., None] * residuals_of(
        model, x
    )
    factors = residuals_of(model, x) @ np.linalg.solve(reference.covariances(model), model.loadings)
    scale = abs(weighted).mT @ (abs(factors) + 1) + length
    assert_close(stats.cross, weighted.mT @ factors, scale, 30 * tolerance, "cross")
