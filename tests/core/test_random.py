"""NumPy keys draw what jax.random draws."""

import jax
import numpy as np
import pytest

from jaxgmm.runtime import native, random

SEEDS = [0, 1, 2**31 - 1]


def words(key):
    return np.asarray(jax.random.key_data(key))


@pytest.fixture(params=["kernel", "portable"], autouse=True)
def generator(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(native, "is_built", lambda: False)


@pytest.mark.parametrize("seed", SEEDS)
def test_keys_are_derived_as_jax_derives_them(seed):
    key = jax.random.split(jax.random.key(seed))[1] if seed else jax.random.key(0)
    np.testing.assert_array_equal(random.split(words(key), 37), words(jax.random.split(key, 37)))
    for number in (0, 5, 2**31):
        expected = words(jax.random.fold_in(key, np.uint32(number)))
        np.testing.assert_array_equal(random.fold_in(words(key), number), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", SEEDS)
def test_uniform_numbers_are_jax_s(seed, dtype):
    with jax.enable_x64(True):
        key = jax.random.key(seed)
        expected = np.asarray(jax.random.uniform(key, (7, 143), dtype))
        for own in (key, words(key)):
            found = np.asarray(random.uniform(own, (7, 143), dtype))
            assert found.dtype == dtype
            np.testing.assert_array_equal(found, expected)


def test_jax_s_older_order_of_counters_changes_nothing():
    key = jax.random.key(3)
    with jax.threefry_partitionable(False):
        drawn = random.uniform(random.split(key)[1], (9,))
    np.testing.assert_array_equal(drawn, random.uniform(random.split(words(key))[1], (9,)))


def test_the_default_key_chooses_rows_independently_of_numpy_s_first_seed():
    drawn = random.host_generator(np.zeros(2, np.uint32)).random(1000)
    assert abs(np.corrcoef(drawn, np.random.default_rng(0).random(1000))[0, 1]) < 0.1
