from itertools import product

import numpy as np
import pytest
from speakers.synthesis import RATE, speak

from jaxgmm.speakers.audio import augmentation
from jaxgmm.speakers.features import vad
from jaxgmm.speakers.features.bandwidth import is_wideband
from jaxgmm.speakers.features.spectra import moving_average, spectra_of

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
    assert len(vad.speech_frames(spectra_of(sound))) == 0
    rows = vad.speech_frames(spectra_of(np.concatenate([sound, CLIP, sound])))
    assert len(rows) > 180 and rows.min() > 270 and rows.max() < 630


def test_viterbi_finds_the_likeliest_path():
    evidence = np.random.default_rng(1).normal(np.repeat([-9, 9, -9], [4, 4, 3]), 9)
    paths = np.array(list(product([0, 1], repeat=11)))
    totals = paths @ evidence - vad.SWITCH_PENALTY * (
        np.abs(np.diff(paths)).sum(1) + (paths[:, 0] + paths[:, -1]) / 2
    )
    assert 0 < vad.viterbi(evidence).sum() < 11
    np.testing.assert_array_equal(vad.viterbi(evidence), paths[totals.argmax()])


@pytest.mark.parametrize(
    ("codec", "rate", "bit_rate"), [("pcm_mulaw", 8000, 64_000), ("libopus", 48_000, 8000)]
)
def test_a_telephone_channel_is_narrowband_even_with_noise_added_after_it(codec, rate, bit_rate):
    random = np.random.default_rng(0)
    hissing = CLIP + np.float32(0.05 * random.normal(size=len(CLIP)) * (TIMES % 0.5 < 0.1))
    narrow = augmentation.transmit(hissing, codec, rate, bit_rate)
    noisy = augmentation.add_noise(narrow, random.standard_normal(RATE, np.float32), 40, random)
    found = [is_wideband((own := spectra_of(x))[vad.energy_gate(own)]) for x in (hissing, narrow, noisy)]
    assert found == [True, False, False]


def test_the_moving_average():
    values = np.random.default_rng(0).normal(size=(9, 2, 3))
    np.testing.assert_allclose(
        moving_average(values, 2), [values[max(n - 2, 0) : n + 3].mean(0) for n in range(9)], atol=1e-6
    )


def test_a_word_without_fricatives_is_wideband_if_its_recording_is():
    vowels = CLIP[: RATE // 2]
    narrow = augmentation.transmit(vowels, "pcm_mulaw", 8000, 64_000)
    assert [is_wideband(spectra_of(x)) for x in (vowels, narrow)] == [True, False]
