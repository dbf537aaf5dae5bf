import tracemalloc
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
from speakers.synthesis import ENROLLED, RATE, extracted, speak, write_wav

import jaxgmm
from jaxgmm.speakers import BadRecording, BadRecordings, Roster
from jaxgmm.speakers.audio import Samples
from jaxgmm.speakers.backend.supervectors import unit

CLIP = speak("ann", 3, 10)


def telephone(samples):
    return scipy.signal.resample_poly(samples, 1, 2, window=("kaiser", 9))


@pytest.mark.parametrize("names", [["ann"], ["ann", "bob"], ENROLLED])
def test_enrolled_voices_are_named_and_a_stranger_is_not(enrolled, names):
    roster = enrolled.select(names)
    assert [roster.identify(speak(name, 3, 10), RATE).speaker for name in names] == names
    found = roster.identify(speak("stranger", 3), RATE)
    assert found.speaker is None and found.best in names and found.score < found.threshold and found.reason


def test_one_short_recording_is_enough_to_enrol():
    roster = Roster()
    roster.enroll("ann", speak("ann", 3), RATE)
    assert [roster.identify((speak(name, 3, 10), RATE)).speaker for name in ("ann", "bob")] == ["ann", None]


@pytest.mark.parametrize("kind", ["zeros", "white", "brown", "hum", "padded noise"])
def test_silence_and_steady_noise_get_no_name(enrolled, kind):
    white = np.random.default_rng(0).normal(size=3 * RATE)
    sounds = {
        "zeros": 0 * white,
        "white": white,
        "brown": white.cumsum(),
        "padded noise": np.pad(white, RATE),
    }
    found = enrolled.identify(sounds.get(kind, np.sin(np.arange(3 * RATE) * 0.02)), RATE)
    assert (found.speaker, found.best, found.speech_seconds) == (None, None, 0)


def test_gain_offset_and_padding_change_no_decision(enrolled):
    plain = enrolled.identify(CLIP, RATE)
    for samples in (CLIP / 4, CLIP * 1e-6, (CLIP * 32767).astype(np.int16), CLIP + 0.3):
        assert enrolled.identify(samples, RATE).score == pytest.approx(plain.score, abs=0.02)
    assert enrolled.identify(np.pad(CLIP, RATE), RATE).speaker == "ann"
    assert enrolled.identify(scipy.signal.lfilter([1, -0.7], 1, CLIP), RATE).speaker == "ann"


@pytest.mark.parametrize("length", [0, 100, 400])
def test_tiny_files_say_what_was_found_and_what_is_needed(roster, tmp_path, length):
    path = write_wav(tmp_path / "tiny.wav", CLIP[1000 : 1000 + length])
    assert roster.identify(path).reason == "has 0.00 s of speech, and at least 0.1 s is needed"
    with pytest.raises(BadRecordings, match=r"tiny\.wav: has 0\.00 s of speech, and at least 0\.1 s"):
        roster.enroll("dee", path)


def test_telephone_speech_is_scored_in_its_own_band(enrolled):
    narrow, by_telephone = telephone(CLIP), Roster(telephone=True)
    by_telephone.enroll_many({name: [speak(name, 8, 0), speak(name, 8, 1)] for name in ENROLLED}, RATE)
    for recording in ((narrow, 8000), (scipy.signal.resample(narrow, 6 * len(narrow)), 48_000)):
        found = enrolled.identify(recording)
        assert found.speaker == "ann"
        assert found.scores == pytest.approx(by_telephone.identify(recording).scores, abs=1e-3)


def test_a_roster_takes_people_of_mixed_bandwidths(tmp_path):
    roster = Roster()
    roster.enroll_many({"ann": (telephone(speak("ann", 8)), 8000), "bob": (speak("bob", 8), RATE)})
    roster.enroll("cy", [(telephone(speak("cy", 8)), 8000), (speak("cy", 8, 1), RATE)])
    roster.save(tmp_path / "team")
    roster = Roster.load(tmp_path / "team")
    for name in ENROLLED:
        clip = speak(name, 3, 10)
        assert roster.identify(telephone(clip), 8000).speaker == roster.identify(clip, RATE).speaker == name


def test_a_channel_is_picked_from_1(enrolled, tmp_path):
    call = np.stack([CLIP, speak("bob", 3, 10)], axis=1)
    for recording in ((call, RATE), write_wav(tmp_path / "call.wav", call)):
        assert [enrolled.identify(recording, channel=n).speaker for n in (1, 2)] == ["ann", "bob"]
        assert enrolled.verify("bob", recording, channel=2)
        with pytest.raises(BadRecording, match="has no channel 3: it has 2"):
            enrolled.identify(recording, channel=3)
    with pytest.raises(ValueError, match="counted from 1"):
        enrolled.identify(call, RATE, channel=0)
    (roster := Roster()).enroll("bob", call, RATE, channel=2)
    assert roster.identify(speak("bob", 3, 11), RATE).speaker == "bob"


def test_repeated_speech_is_not_counted_again(roster):
    before = roster.speech_seconds("ann")
    report = roster.enroll("ann", [speak("ann", 8, 0), CLIP, CLIP], RATE)
    assert report.repeated == ["ann[0]", "ann[2]"]
    assert report.speech_seconds == pytest.approx(before + roster.identify(CLIP, RATE).speech_seconds)


def test_enrolling_in_steps_equals_enrolling_at_once(enrolled):
    roster = Roster()
    for take in (1, 0):
        for name in reversed(ENROLLED):
            roster.enroll(name, speak(name, 8, take), RATE)
    assert roster.identify(CLIP, RATE).scores == pytest.approx(enrolled.identify(CLIP, RATE).scores, abs=0.05)


@pytest.mark.parametrize("scorer", ["cosine", "ratio"])
def test_a_score_does_not_depend_on_who_else_is_enrolled(roster, scorer):
    roster.scorer = scorer
    before = roster.identify(CLIP, RATE).scores
    roster.enroll("dee", speak("dee", 8), RATE)
    assert roster.enroll("bob", speak("bob", 3, 10), RATE, replace=True).speech_seconds < 3
    after = roster.identify(CLIP, RATE).scores
    assert [after[name] for name in ("ann", "cy")] == pytest.approx([before["ann"], before["cy"]], abs=1e-4)


def test_bad_recordings_are_all_named_and_change_nothing(roster, tmp_path):
    recordings = [tmp_path / "missing.wav", speak("dee", 8), np.zeros(RATE)]
    with pytest.raises(BadRecordings) as raised:
        roster.enroll("dee", recordings, RATE)
    assert [error.name for error in raised.value.errors] == [str(recordings[0]), "dee[2]"]
    assert roster.names == ENROLLED
    assert len(roster.enroll("dee", recordings, RATE, skip_bad=True).skipped) == 2
    assert "dee" in roster


def test_a_failed_replacement_keeps_the_person(roster):
    before = roster.speech_seconds("ann")
    assert roster.enroll("ann", CLIP[: RATE // 2], RATE, replace=True, skip_bad=True).speech_seconds == before


def test_one_voice_under_two_names_is_reported(roster):
    roster.enroll("twin", speak("ann", 8, 5), RATE)
    assert (roster.resembles("twin"), roster.resembles("bob")) == (["ann"], [])


def test_verify(enrolled):
    assert enrolled.verify("ann", CLIP, RATE)
    assert "someone else" in enrolled.verify("bob", CLIP, RATE).reason
    with pytest.raises(ValueError, match="nobody named 'eve'"):
        enrolled.verify("eve", CLIP, RATE)


def test_the_threshold_rises_as_the_rate_falls(enrolled):
    thresholds = [enrolled.identify(CLIP, RATE, rate).threshold for rate in (0.5, 0.2, 0.05, 0.01, 1e-4)]
    assert np.all(np.diff(thresholds) > 0)
    with pytest.raises(ValueError, match="between 0 and 1"):
        enrolled.identify(CLIP, RATE, 5)


def test_a_long_recording_is_labelled_by_stretches(enrolled):
    meeting = np.concatenate([CLIP, np.zeros(3 * RATE), speak("bob", 3.5, 10)])
    labels = [(each.start, each.end, each.speaker) for each in enrolled.identify_every(meeting, 3, RATE)]
    assert labels == [(0, 3, "ann"), (3, 6, None), (6, 9.5, "bob")]


def test_a_telephone_stretch_does_not_end_a_long_recording(enrolled):
    caller = scipy.signal.resample(telephone(CLIP), len(CLIP))
    first, second = enrolled.identify_every(np.concatenate([caller, CLIP]), 3, RATE)
    assert (first.speaker, second.speaker) == ("ann", "ann")


def test_memory_does_not_grow_with_length(enrolled):
    def peak(repeats):
        source = Samples(np.tile(speak("ann", 8), repeats), RATE)
        tracemalloc.start()
        try:
            extracted(enrolled, source)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(20) < 1.2 * peak(10)


@pytest.mark.parametrize("scorer", ["likelihood", "vote", "ratio"])
def test_any_scorer_serves(roster, scorer):
    roster.scorer = scorer
    assert [roster.identify(speak(name, 3, 10), RATE).speaker for name in ENROLLED] == ENROLLED


def test_a_released_plugin_gets_the_real_frames_of_each_view(roster, monkeypatch):
    seen = []

    @dataclass(frozen=True)
    class Capped(jaxgmm.Scorer):  # on jax.numpy, as the first tutorial had it
        def score(self, models, x, weights, background):
            jax.debug.callback(lambda total: seen.append((float(total), x.shape[1])), weights.sum())
            densities = jaxgmm.log_prob(models, x)
            return jnp.average(
                jnp.maximum(densities, densities.max(0, keepdims=True) - 5), axis=1, weights=weights
            )

    monkeypatch.setattr(jaxgmm.plugins(), "scorers", dict(jaxgmm.plugins().scorers))
    jaxgmm.register_scorer("real-frames", Capped)
    roster.scorer = "real-frames"
    found = roster.identify(CLIP, RATE)
    assert found.speaker == "ann" and found.score >= found.threshold
    assert set(seen) == {(round(found.speech_seconds * 100), 41)}
    assert roster.identify(speak("stranger", 3), RATE).speaker is None


def test_another_scorer_ranks_and_the_calibrated_one_decides(roster, enrolled, monkeypatch):
    @dataclass(frozen=True)
    class Louder(type(jaxgmm.scorer("cosine"))):
        def stats_vector(self, stats):
            return 100 * super().stats_vector(stats)

    monkeypatch.setattr(jaxgmm.plugins(), "scorers", dict(jaxgmm.plugins().scorers))
    jaxgmm.register_scorer("louder", Louder)
    roster.scorer = "louder"
    found, plain = roster.identify(CLIP, RATE), enrolled.identify(CLIP, RATE)
    assert (found.score, found.threshold, found.decision_scores) == (
        plain.score,
        plain.threshold,
        plain.scores,
    )
    person = sum(extracted(enrolled, speak("ann", 8, take)).stats["wide"] for take in (0, 1))
    one, other = unit(roster.background.wide.supervectors([person, extracted(enrolled, CLIP).stats["wide"]]))
    assert found.scores["ann"] == pytest.approx(100 * one @ other, rel=0.1)
    assert roster.verify("bob", CLIP, RATE).score == plain.scores["bob"]


def test_a_recording_without_speech_is_reported_and_the_rest_enrolled(roster):
    report = roster.enroll("dee", [speak("dee", 8), np.zeros(RATE)], RATE)
    assert report.added_seconds > 5 and [error.name for error in report.skipped] == ["dee[1]"]


def test_a_scorer_needs_a_name_to_be_saved_under():
    @dataclass(frozen=True)
    class Nameless(jaxgmm.Scorer):
        pass

    with pytest.raises(ValueError, match="register Nameless"):
        Roster(scorer=Nameless())


def test_names_match_however_their_accents_are_stored(roster):
    roster.enroll("Zoe\u0308", speak("dee", 8), RATE)
    assert "Zo\u00eb" in roster
    with pytest.raises(ValueError, match="printable"):
        roster.enroll("a\x1b[2J", CLIP, RATE)


def test_a_folder_is_identified_file_by_file_and_an_inverted_channel_does_not_cancel(enrolled, tmp_path):
    write_wav(tmp_path / "clip.wav", CLIP)
    assert [found.speaker for found in enrolled.identify_many(str(tmp_path))] == ["ann"]
    assert enrolled.identify(np.stack([CLIP, -CLIP], axis=1), RATE).speaker == "ann"
