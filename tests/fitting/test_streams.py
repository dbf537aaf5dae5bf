import tracemalloc
from dataclasses import dataclass

import jax
import numpy as np
import pytest
from reference import TRAINERS, by_first_column, clusters

import jaxgmm
from jaxgmm.data import sources
from jaxgmm.fitting import fit as fit_module


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(sources, "STREAM_BLOCK_NUMBERS", 1024)


def test_clusters_stored_one_after_another(tmp_path):
    noise = np.random.default_rng(0).standard_normal((200_000, 8), np.float32)
    np.save(tmp_path / "rows.npy", noise + np.float32(np.repeat([0, 8, 16, 24], 50_000))[:, None])
    x = np.load(tmp_path / "rows.npy", mmap_mode="r")
    result = jaxgmm.fit_stream(lambda: (x[at : at + 10_000] for at in range(0, len(x), 10_000)), 4)
    weights, means, _ = by_first_column(result.model)
    np.testing.assert_allclose(weights, 0.25, atol=0.01)
    np.testing.assert_allclose(means[:, 0], [0, 8, 16, 24], atol=0.05)


def test_memory_does_not_follow_the_length_of_the_stream():
    chunk, peaks = clusters(rows=100_000), []
    for count in (8, 8, 60):
        tracemalloc.start()
        jaxgmm.fit_stream(lambda count=count: [chunk] * count, 3, max_steps=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


@pytest.mark.parametrize("trainer", TRAINERS)
def test_every_trainer_gives_its_in_memory_result(trainer, small_blocks):
    x, weights = clusters(), np.arange(900) % 3
    chunks = list(zip(np.split(x, [1, 1, 333, 800]), np.split(weights, [1, 1, 333, 800]), strict=True))
    streamed = jaxgmm.fit_stream(lambda: chunks, 3, weighted=True, trainer=trainer)
    expected = jaxgmm.fit(x, 3, trainer=trainer, weights=weights).log_likelihood
    # Minibatches are drawn within a block, so they differ.
    assert streamed.log_likelihood == pytest.approx(expected, abs=0.01 if trainer == "gradient" else 1e-4)


def test_the_initialisation_s_rows_are_sampled_alike_however_the_stream_is_cut():
    x = clusters(rows=60_000, k=9)
    whole = jaxgmm.fit(x, 3, max_steps=3, restarts=2)
    streamed = jaxgmm.fit_stream(lambda: np.array_split(x, 13), 3, max_steps=3, restarts=2)
    np.testing.assert_allclose(streamed.model.means, whole.model.means, atol=1e-4)
    np.testing.assert_allclose(streamed.history, whole.history, atol=1e-5)


def test_a_large_memory_map_is_streamed(tmp_path, monkeypatch, small_blocks):
    monkeypatch.setattr(fit_module, "LARGEST_LOADED_MAP", 0)
    x = clusters()
    np.save(tmp_path / "rows.npy", x)
    mapped = jaxgmm.fit(np.load(tmp_path / "rows.npy", mmap_mode="r"), 3)
    assert mapped.log_likelihood == pytest.approx(jaxgmm.fit(x, 3).log_likelihood, abs=1e-5)
    edited = np.load(tmp_path / "rows.npy", mmap_mode="c")
    edited[700, 1] = np.nan
    with pytest.raises(ValueError, match="row 700"):
        jaxgmm.fit(edited, 3)


@dataclass(frozen=True)
class Climber(jaxgmm.Trainer):
    """A third party's trainer that takes its own gradient."""

    def measure(self, state, x, weights):
        return jax.grad(lambda means: (weights * jaxgmm.log_prob(state[0].replace(means=means), x)).sum())(
            state.means[0]
        )

    def step(self, key, state, stats, measured):
        return state.replace(means=state.means + measured / stats.total_weight)


def test_a_trainer_s_own_statistics_add_over_chunks_and_devices(small_blocks):
    x, mesh = clusters(), jax.make_mesh((4,), ("d",), devices=jax.devices("cpu"))
    options = {"trainer": Climber(), "max_steps": 5, "tolerance": 0, "start": jaxgmm.start(0, x + 1, 3)}
    expected = jaxgmm.fit(x, 3, **options).history
    assert (np.diff(expected) > 1e-3).all()
    np.testing.assert_allclose(jaxgmm.fit(x, 3, mesh=mesh, **options).history, expected, atol=1e-5)
    np.testing.assert_allclose(
        jaxgmm.fit_stream(lambda: np.split(x, 9), 3, **options).history, expected, atol=1e-5
    )


def changing(later):
    """Three chunks for the first three passes, and then ``later(chunks)``."""
    chunks, passes = np.split(clusters(), 3), iter(range(1000))
    return lambda: chunks if next(passes) < 3 else later(chunks)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: [], "chunk 0 never came"),
        (lambda: [clusters(), np.full((4, 3), np.nan)], "chunk 1 holds NaN in row 0"),
        (lambda: [clusters(), clusters(columns=2)], "chunk 1 has 2 columns"),
        (lambda: [clusters(), "rows"], "chunk 1 must hold real numbers"),
        (lambda: clusters(), "chunk 0 is 1-D"),
        (lambda: [(clusters(), -np.ones(900))], "weights of chunk 0"),
        (lambda spent=iter([clusters()]): spent, "chunk 0 did not come .* fresh iterable"),  # noqa: B008
        (changing(lambda chunks: chunks[:2]), "chunk 2 did not come"),
        (changing(lambda chunks: chunks * 2), "chunk 3 is not what it was"),
        (changing(lambda chunks: [chunks[0], chunks[1] + 1, chunks[2]]), "chunk 1 is not what it was"),
        (changing(lambda chunks: [chunks[0], chunks[1] * 2, chunks[2]]), "chunk 1 is not what it was"),
        (changing(lambda chunks: [chunks[0], -chunks[1], chunks[2]]), "chunk 1 is not what it was"),
        (changing(lambda chunks: [chunks[0], chunks[1][:, ::-1], chunks[2]]), "chunk 1 is not what it was"),
        (changing(lambda chunks: [chunks[0], chunks[1] * np.nan, chunks[2]]), "chunk 1 holds NaN"),
        ([clusters()], "function"),
    ],
)
def test_a_bad_stream_names_its_chunk(source, message, small_blocks):
    with pytest.raises(ValueError, match=message):
        jaxgmm.fit_stream(source, 3, weighted=True)


@pytest.mark.parametrize("accident", [KeyboardInterrupt, OSError])
def test_an_accident_in_the_middle_of_a_pass_loses_nothing(accident, small_blocks):
    def interrupted(chunks):
        yield chunks[0]
        raise accident

    with pytest.raises(accident) as caught:
        jaxgmm.fit_stream(changing(interrupted), 3, start=jaxgmm.start(0, clusters(), 3))
    so_far = caught.value.result
    assert so_far.steps == 1
    assert so_far.log_likelihood == pytest.approx(float(jaxgmm.evaluate_population(so_far.model, clusters())))


def test_minibatches_mix_a_stream_that_is_sorted_by_cluster(monkeypatch):
    monkeypatch.setattr(sources, "STREAM_BLOCK_NUMBERS", 2**14)  # so that each block holds one cluster
    labels = np.arange(4).repeat(10_000)
    x = np.float32(np.random.default_rng(0).normal(size=(len(labels), 4)) + 5 * np.eye(4)[labels])
    start = jaxgmm.start(0, x + 0.5, 4)
    result = jaxgmm.fit_stream(lambda: np.split(x, 8), 4, trainer="gradient", start=start, max_steps=40)
    assert result.log_likelihood > jaxgmm.fit(x, 4).log_likelihood - 0.02
    np.testing.assert_allclose(result.model.weights, 0.25, atol=0.02)
