"""The fourteen families, judged by their covariance matrices alone."""

import csv
import os
from pathlib import Path

import jax
import numpy as np
import pytest
import reference
from reference import CODES, clusters
from scipy.linalg import expm
from scipy.optimize import minimize
from sklearn.datasets import load_digits

import jaxgmm

X = clusters(rows=300, dtype=np.float64) * [1, 3, 0.5]


def assert_in_family(model, code, tolerance=2e-3):
    matrices = reference.covariances(model)
    dims = matrices.shape[-1]
    volumes = np.linalg.det(matrices) ** (1 / dims)
    unit = matrices / volumes[:, None, None]
    shapes = np.diagonal(unit, 0, 1, 2) if code[2] == "I" else np.linalg.eigvalsh(unit)

    def same(a, b):
        np.testing.assert_allclose(
            a, np.broadcast_to(b, a.shape), tolerance, tolerance * np.abs(b).max() / 10
        )

    if code[0] == "E":
        same(volumes, volumes[0])
    if code[1] != "V":
        same(shapes, shapes[0] if code[1] == "E" else np.ones(dims))
    if code[2] == "I":
        same(unit, shapes[:, None] * np.eye(dims))
    if code[2] == "E":  # matrices share their eigenvectors exactly if they commute
        same(unit @ unit[0], unit[0] @ unit)


@pytest.mark.parametrize("code", CODES)
def test_a_fit_is_the_likeliest_of_its_family(code):
    """SciPy, free to move every volume, shape and angle that the code allows, finds nothing better."""
    with jax.enable_x64(True):
        result = jaxgmm.fit(X, 3, covariance=code, tolerance=1e-11)
        model = jax.tree.map(np.asarray, result.model)
    assert result.converged and np.diff(result.history).min() > -1e-9
    assert_in_family(model, code, 1e-6)
    assert result.log_likelihood == pytest.approx(reference.log_prob(model, X).mean(), abs=1e-8)
    weights, _, scatters = reference.em_step(model, X)
    matrices = reference.covariances(model)
    values, vectors = np.linalg.eigh(matrices)
    if code[2] != "V":
        vectors = np.broadcast_to(np.eye(3) if code[2] == "I" else vectors[0], matrices.shape)
        values = np.diagonal(vectors.mT @ matrices @ vectors, 0, 1, 2)
    copies = [{"I": 0, "E": 1, "V": 3}[letter] for letter in code]
    sizes = np.array(copies) * [1, 2, 3]
    assert model.family.free_parameters(3, 3) == 2 + 9 + sizes.sum()

    def loss(moves):
        volume, shape, angles = (
            part.reshape(count, -1) if count else np.zeros((1, width))
            for part, count, width in zip(
                np.split(moves, np.cumsum(sizes)[:2]), copies, (1, 2, 3), strict=True
            )
        )
        rotated = vectors @ expm(np.cross(np.eye(3), angles[:, None]))
        variances = values * np.exp(volume + shape @ [[1, 0, -1], [0, 1, -1]])
        return weights @ (np.log(variances) + (scatters @ rotated * rotated).sum(1) / variances).sum(1)

    assert loss(np.zeros(sizes.sum())) - minimize(loss, np.zeros(sizes.sum())).fun < 1e-6


@pytest.mark.parametrize("code", CODES)
def test_weights_streams_batches_swap_and_files(code, tmp_path):
    x, repeats = X.astype(np.float32), np.arange(len(X)) % 3
    options = {"start": jaxgmm.start(0, x, 3, covariance=code), "max_steps": 4, "tolerance": 0}
    weighted = jaxgmm.fit(x, 3, weights=repeats, **options)
    rows = x.repeat(repeats, 0)
    for other in (
        jaxgmm.fit_stream(lambda: np.array_split(rows, 4), 3, **options),
        *jaxgmm.fit_many([rows], 3, **options),
    ):
        np.testing.assert_allclose(other.history, weighted.history, atol=1e-4)
    searched = jaxgmm.fit(x, 4, "swap", code, max_steps=25)
    assert_in_family(searched.model, code)
    jaxgmm.save(tmp_path / "model", searched.model)
    loaded = jaxgmm.load(tmp_path / "model")
    assert loaded.family.code == code
    both = jaxgmm.log_prob([loaded, jaxgmm.GMM([1], [[0, 0, 0]], [[1, 2, 3]])], x)
    np.testing.assert_allclose(both[0], reference.log_prob(searched.model, x), atol=1e-3)


@pytest.mark.parametrize("code", CODES)
@pytest.mark.parametrize("case", ["constant column", "repeated points", "wide", "far apart"])
def test_awkward_rows_keep_to_the_family_and_the_floor(code, case):
    random = np.random.default_rng(0)
    x = {
        "constant column": np.column_stack([X[:, :2], np.full(len(X), 7.0)]),
        "repeated points": np.concatenate([X, np.full((100, 3), 20.0)]),
        "wide": random.normal(size=(8, 12)),
        "far apart": 0.1 * random.normal(size=(300, 3)) + 1000 * (np.arange(300) % 2)[:, None],
    }[case]
    model = jaxgmm.fit(x, 2, covariance=code, floor=1e-3, max_steps=30).model
    assert_in_family(model, code, 2e-2)
    assert np.isfinite(jaxgmm.log_prob(model, x)).all()
    assert np.linalg.eigvalsh(reference.covariances(model)).min() > 0.98e-3
    if case == "far apart":
        np.testing.assert_allclose(np.diagonal(reference.covariances(model), 0, 1, 2), 0.01, rtol=0.3)


@pytest.mark.parametrize("code", ["VEI", "VEE", "EVE", "VEV", "EVV"])
def test_a_compiled_step_of_a_stack_is_the_eager_one(code):
    models = jaxgmm.stack([jaxgmm.fit(X, 3, covariance=code, max_steps=steps).model for steps in (0, 2)])
    stats = jaxgmm.e_step(models, X)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        compiled = jax.jit(jaxgmm.m_step)(stats)
    for index in range(2):
        eager = jaxgmm.m_step(jaxgmm.e_step(models[index], X))
        np.testing.assert_allclose(
            reference.covariances(compiled[index]), reference.covariances(eager), 2e-3, 2e-3
        )


@pytest.mark.parametrize("code", ["EEI", "VEI", "EVI", "VEE", "EVV"])
def test_units_change_nothing_where_the_family_allows(code):
    units = np.array([1e3, 1, 1e-3])
    plain, scaled = (jaxgmm.fit(x, 3, covariance=code) for x in (X, X * units))
    assert scaled.log_likelihood == pytest.approx(plain.log_likelihood, abs=1e-4)


@pytest.mark.parametrize("code", ["EEV", "VEV"])
def test_columns_with_unequal_floors_do_not_spoil_a_shared_shape(code):
    x = load_digits().data[:400]
    one, three = (jaxgmm.fit(x, k, covariance=code, max_steps=10).log_likelihood for k in (1, 3))
    assert three > one + 5


def test_a_rotation_is_differentiable():
    with jax.enable_x64(True):
        start = jaxgmm.start(0, X, 3, covariance="VVE")

        def held_out(weights):
            model = jaxgmm.m_step(jaxgmm.e_step(start, X[:200], weights))
            return jaxgmm.evaluate_population(model, X[200:])

        ones, move = np.ones(200), np.random.default_rng(0).normal(size=200)
        slope = jax.jit(jax.grad(held_out))(ones) @ move
        rise = held_out(ones + 1e-5 * move) - held_out(ones - 1e-5 * move)
        np.testing.assert_allclose(slope, rise / 2e-5, 1e-4)


def test_codes_name_the_classic_families_and_broken_constraints_are_refused():
    names = [jaxgmm.fit(X, 1, covariance=code).model.covariance for code in ("VII", "VVI", "EEE", "VVV")]
    assert names == ["spherical", "diag", "tied", "full"]
    for code, variances, fault in (
        ("EVI", [[1, 2], [2, 2]], "determinant"),
        ("VEI", [[1, 2], [2, 2]], "proportions"),
    ):
        with pytest.raises(ValueError, match=fault):
            jaxgmm.sample(0, jaxgmm.GMM([0.5, 0.5], np.zeros((2, 2)), variances, None, code), 1)
    with pytest.raises(ValueError, match=r"VEV.*'VVX'"):
        jaxgmm.fit(X, 1, covariance="VVX")


@pytest.mark.skipif(
    "JAXGMM_TABLES" not in os.environ, reason="set JAXGMM_TABLES to compare with mclust's fits"
)
@pytest.mark.parametrize("table", ["iris", "acidity"])
def test_against_mclust(table):
    folder = Path(os.environ["JAXGMM_TABLES"])
    x = np.loadtxt(folder / f"{table}.csv", delimiter=",", skiprows=1, ndmin=2)
    references = [
        row
        for row in csv.DictReader((folder / "mclust.csv").read_text().splitlines())
        if row["data"] == table
    ]
    chosen, near = jaxgmm.select(x, range(1, 6), covariance="all"), []
    for theirs in (row for row in references if int(row["k"]) <= 5):
        code, k = theirs["family"].ljust(3, "I"), int(theirs["k"])
        fit = chosen.candidates[code, k]
        assert_in_family(fit.model, code)
        assert fit.model.family.free_parameters(k, x.shape[1]) == int(theirs["parameters"])
        gain = len(x) * fit.log_likelihood - float(theirs["log_likelihood"])
        assert k > 1 or abs(gain) < 0.01
        near.append(gain > -1)
    assert np.mean(near) >= 0.85 and chosen.bic <= min(float(row["bic"]) for row in references) + 1
