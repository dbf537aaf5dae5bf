"""Seeded property tests of the contracts, over tables of continuous, rounded, binary and count columns."""

import numpy as np
import pytest
import reference
from reference import CODES

import jaxgmm

KINDS = {
    "continuous": lambda values, random: values * 10 ** random.uniform(-2, 2),
    "rounded": lambda values, random: (values * random.choice([0.7, 2, 10])).round() / 10,
    "binary": lambda values, random: values > np.quantile(values, random.choice([0.5, 0.8, 0.95])),
    "count": lambda values, random: random.poisson(
        random.choice([0.3, 5]) * np.exp(values / values.std() / 2)
    ),
}


def table(seed, rows_a_column=60):
    """Clusters of correlated values, of which each column is recorded in its own way."""
    random = np.random.default_rng(seed)
    dims, k = random.integers(2, 6), random.integers(1, 4)
    values = reference.clusters(seed, rows_a_column * dims, dims, k, dtype=np.float64)
    kinds = random.choice(list(KINDS), dims)
    return (
        np.column_stack([KINDS[kind](own, random) for kind, own in zip(kinds, values.T, strict=True)]) * 1.0
    )


def with_constant(x, seed):
    random = np.random.default_rng(seed)
    return np.insert(x, random.integers(x.shape[1] + 1), random.choice([0, 1, -7.3, 20240101]), axis=1)


@pytest.mark.parametrize("rows_a_column", [10, 100, 2000])
def test_one_full_component_is_the_sample_covariance(rows_a_column):
    checked = 0
    for seed in range(40):
        x = table(seed, rows_a_column)
        expected = np.cov(x.T, bias=True)
        scales = np.outer(x.std(0), x.std(0))
        if not scales.all() or np.linalg.eigvalsh(expected / scales)[0] < 1e-8:
            continue
        result, checked = jaxgmm.fit(x, 1, covariance="full"), checked + 1
        np.testing.assert_allclose(
            reference.covariances(result.model)[0] / scales, expected / scales, atol=2e-4
        )
        assert not result.regularised.any()
    assert checked > 30


@pytest.mark.parametrize("code", [code for code in CODES if code[1] != "I"])
def test_a_constant_column_changes_no_label(code):
    for seed in range(6):
        plain, wider = table(seed), with_constant(table(seed), seed)
        models = [jaxgmm.fit(x, 3, covariance=code, key=seed).model for x in (plain, wider)]
        assert models[1].family.code == code
        np.testing.assert_array_equal(jaxgmm.predict(models[1], wider), jaxgmm.predict(models[0], plain))


@pytest.mark.parametrize("seed", range(8))
def test_nor_any_choice_of_select(seed):
    x = table(seed) if seed else np.random.default_rng(0).normal(size=(90, 3)) + 9 * np.eye(3).repeat(30, 0)
    plain, wider = (jaxgmm.select(rows, range(1, 4)) for rows in (x, with_constant(x, seed)))
    assert (wider.components, wider.covariance) == (plain.components, plain.covariance)
    np.testing.assert_array_equal(
        jaxgmm.predict(wider.model, with_constant(x, seed)), jaxgmm.predict(plain.model, x)
    )


@pytest.mark.parametrize("seed", range(12))
def test_a_copy_or_a_total_changes_no_number_of_full_components(seed):
    x = table(seed)
    tables = x, np.column_stack([x, x[:, seed % x.shape[1]]]), np.column_stack([x, x.sum(1)])
    assert len({jaxgmm.select(rows, range(1, 5), covariance="full").components for rows in tables}) == 1


@pytest.mark.parametrize("seed", range(4))
def test_the_floor_depends_on_neither_the_key_nor_the_order_of_the_rows(seed):
    x = table(seed, 4000)
    x = np.column_stack([x, np.arange(len(x)) % 3001 == 7])
    floors = [jaxgmm.fit(rows, 2, key=key, max_steps=0).floor for key, rows in enumerate([x, x, x[::-1]])]
    np.testing.assert_allclose(floors[1:], floors[:2], rtol=1e-3)
