from itertools import product

import numpy as np
import pytest
from speakers.synthesis import RATE, speak

from jaxgmm.speakers.audio import simulation
from jaxgmm.speakers.frontend import detector
from jaxgmm.speakers.frontend.bandwidth import has_treble
from jaxgmm.speakers.frontend.pauses import noise_db, pauses_in
from jaxgmm.speakers.frontend.spectra import around, spectra_of

CLIP, TIMES = speak("ann", 3, 10), np.arange(3 * RATE) / RATE
RANDOM = np.random.default_rng(0)
NOTES = 220 * 2 ** (RANDOM.integers(12, size=12).repeat(RATE // 4) / 12)
SOUNDS = {
    "tune": sum(np.sin(2 * np.pi * n * NOTES * TIMES) / n for n in range(1, 7)) * np.exp(-8 * (TIMES % 0.25)),
    "alarm": np.sin(2 * np.pi * 880 * TIMES) * (TIMES % 0.4 < 0.2),
    "knocks": RANDOM.normal(size=len(TIMES)) * (np.exp(-60 * (TIMES % 0.3)) + 1e-3),
    "surf": RANDOM.normal(size=len(TIMES)) * (1.1 + np.sin(5 * TIMES)),
}


@pytest.mark.parametrize("kind", SOUNDS)
def test_a_changing_sound_is_not_speech_though_speech_beside_it_is(kind):
    sound = np.float32(SOUNDS[kind] / np.abs(SOUNDS[kind]).max() / 2)
    assert len(detector.find_speech(spectra_of(sound))) == 0
    rows = detector.find_speech(spectra_of(np.concatenate([sound, CLIP, sound])))
    assert len(rows) > 180 and rows.min() > 270 and rows.max() < 630


def test_the_leads_mark_the_likeliest_path():
    evidence = np.random.default_rng(1).normal(np.repeat([-9, 9, -9], [4, 4, 3]), 9)
    paths = np.array(list(product([0, 1], repeat=11)))
    totals = paths @ evidence - detector.SWITCH * (
        np.abs(np.diff(paths)).sum(1) + (paths[:, 0] + paths[:, -1]) / 2
    )
    leads = detector._lead(evidence) + detector._lead(evidence[::-1])[::-1] - evidence
    assert 0 < (leads > 0).sum() < 11
    np.testing.assert_array_equal(leads > 0, paths[totals.argmax()])


@pytest.mark.parametrize(
    ("codec", "rate", "bit_rate"), [("pcm_mulaw", 8000, 64_000), ("libopus", 48_000, 8000)]
)
def test_a_line_has_no_treble_even_with_noise_added_after_it(codec, rate, bit_rate):
    random = np.random.default_rng(0)
    hissing = CLIP + np.float32(0.05 * random.normal(size=len(CLIP)) * (TIMES % 0.5 < 0.1))
    narrow = simulation.transmit(hissing, codec, rate, bit_rate)
    noisy = simulation.add_noise(narrow, random.standard_normal(RATE, np.float32), 40, random)
    found = [has_treble((own := spectra_of(x))[detector.audible(own)]) for x in (hissing, narrow, noisy)]
    assert found == [True, False, False]


def test_the_noise_level_follows_the_noise_and_ignores_digital_silence():
    def level(below_db, padding=0):
        random = np.random.default_rng(0)
        noisy = simulation.add_noise(CLIP, random.standard_normal(RATE, np.float32), below_db, random)
        spectra = spectra_of(np.pad(noisy, padding))
        return noise_db(spectra, speech := detector.audible(spectra), pauses_in(spectra, speech))

    assert level(30) + 5 < level(10) == pytest.approx(level(10, RATE), abs=1)


def test_around_is_a_moving_mean():
    values = np.random.default_rng(0).normal(size=(9, 2, 3))
    np.testing.assert_allclose(
        around(values, 2), [values[max(n - 2, 0) : n + 3].mean(0) for n in range(9)], atol=1e-6
    )
