from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from speakers.synthesis import RATE, speak

from jaxgmm.speakers import Roster, Turn, diarize, to_rttm
from jaxgmm.speakers.audio import augmentation
from jaxgmm.speakers.diarization import clusters, linking
from jaxgmm.speakers.timeline import plot_turns

ORDER = ["ann", "bob", "dee", "ann", "dee", "bob"]
SAID = [np.pad(speak(name, 3.7, 10 + take), (0, 3 * RATE // 10)) for take, name in enumerate(ORDER)]
TALK = np.concatenate(SAID)


def speakers(found):
    return [turn.speaker for turn in found]


def test_turns_have_their_times_and_strangers_are_numbered_as_they_come():
    found = diarize(TALK, rate=RATE)
    assert speakers(found) == [f"unknown-{number}" for number in (1, 2, 3, 1, 3, 2)]
    np.testing.assert_allclose(
        [turn[:2] for turn in found], [(4 * n, 4 * n + 3.7) for n in range(6)], atol=0.25
    )
    assert all(one.end <= other.start for one, other in pairwise(found))


def test_a_roster_gives_names_and_no_label_passes_for_one(roster, tmp_path):
    roster.enroll("Unknown-1", speak("stranger", 8), RATE)
    roster.save(tmp_path / "team")
    expected = [name.replace("dee", "unknown-2") for name in ORDER]
    assert (
        speakers(diarize((TALK, RATE), roster))
        == speakers(diarize((TALK, RATE), tmp_path / "team"))
        == expected
    )


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_a_head_count_is_kept(count):
    assert len(set(speakers(diarize((TALK, RATE), speakers=count)))) == count


@pytest.mark.parametrize(("count", "most_clusters"), [(None, 120), (3, 120), (None, 6)])
def test_clusters_are_linked_across_the_parts_of_a_long_recording(monkeypatch, count, most_clusters):
    monkeypatch.setattr(linking, "MOST_CLUSTERS", most_clusters)
    monkeypatch.setattr(clusters, "SEGMENTS_A_PART", 22)
    again = [np.pad(speak(name, 3.7, 20 + take), (0, 3 * RATE // 10)) for take, name in enumerate(ORDER)]
    found = diarize(np.concatenate([TALK, *again]), Roster(), count, rate=RATE)
    assert speakers(found) == [f"unknown-{number}" for number in (1, 2, 3, 1, 3, 2) * 2]


def test_channels_that_hold_different_people_may_overlap(enrolled):
    call = np.stack(
        [np.pad(speak("ann", 6, 10), (0, 3 * RATE)), np.pad(speak("bob", 6, 10), (3 * RATE, 0))], axis=1
    )
    found = diarize(call, enrolled, rate=RATE)
    assert speakers(found) == ["ann", "bob"] and speakers(diarize(call, enrolled, rate=RATE, channel=2)) == [
        "bob"
    ]
    np.testing.assert_allclose([turn[:2] for turn in found], [(0, 6), (3, 9)], atol=0.3)


@pytest.mark.parametrize("gains", [(1, 1), (1, -1), (0.1, 1), (0, 1, 0.5)])
def test_channels_that_hold_the_same_sound_count_once(gains):
    found, alone = diarize(TALK[:, None] * gains, rate=RATE), diarize(TALK, rate=RATE)
    assert speakers(found) == speakers(alone)
    np.testing.assert_allclose([turn[:2] for turn in found], [turn[:2] for turn in alone], atol=0.1)


@pytest.mark.parametrize("shape", [0, 100, RATE, (RATE, 2), (5, 2)])
def test_silence_has_no_turns(shape):
    assert diarize(np.zeros(shape), rate=RATE) == []


def test_one_word_is_one_turn_whatever_the_count():
    assert speakers(diarize(TALK[: RATE * 3 // 4], speakers=2, rate=RATE)) == ["unknown-1"]


@pytest.mark.parametrize("count", [0, 2.5, 51, "two"])
def test_a_bad_count_is_refused(count):
    with pytest.raises(ValueError, match="speakers must be a whole number"):
        diarize(TALK, speakers=count, rate=RATE)


@pytest.mark.parametrize("take", [10, 11, 12])
def test_two_enrolled_people_who_say_little_keep_their_own_names(enrolled, take):
    talk = np.concatenate([speak("ann", 4, take), np.zeros(10 * RATE), speak("bob", 4, take)])
    assert speakers(diarize(talk, enrolled, rate=RATE)) == ["ann", "bob"]


def test_thumps_before_a_talk_are_no_speaker():
    random, thumps = np.random.default_rng(0), np.zeros(25 * RATE, np.float32)
    for begin in random.integers(24 * RATE, size=120):
        length, low = int(random.uniform(0.05, 0.5) * RATE), random.uniform(30, 300)
        thump = augmentation.band_pass(augmentation.coloured_noise(length, random), low, 6 * low)
        thumps[begin : begin + length] += 0.02 * thump / thump.std() * np.hanning(2 * length)[length:]
    found = diarize(np.concatenate([thumps, TALK]), rate=RATE)
    assert found[0].start > 24 and len(set(speakers(found))) == 3


def test_a_roster_whose_background_has_no_plda_is_served_by_the_packaged_one(enrolled):
    bands = {name: replace(band, plda=None) for name, band in enrolled.background.bands.items()}
    roster = Roster(replace(enrolled.background, **bands))
    roster.enroll_many({name: [speak(name, 8, 0), speak(name, 8, 1)] for name in enrolled.names}, RATE)
    assert diarize(TALK, roster, rate=RATE) == diarize(TALK, enrolled, rate=RATE)


def test_rttm_keeps_its_fields_and_keeps_names_apart():
    names = ["Ann Lee", "Ann_Lee", '"Zoë', "a\u00a0b"]
    own = [Turn(n, n + 0.5, name) for n, name in enumerate(names)]
    lines = [line.split() for line in to_rttm({"x/a b.wav": own, "y/a b.wav": own[:1]}).splitlines()]
    assert lines[1] == ["SPEAKER", "a_b", "1", "1.000", "0.500", "<NA>", "<NA>", "Ann_Lee", "<NA>", "<NA>"]
    assert [line[7] for line in lines] == ["Ann_Lee_2", "Ann_Lee", "_Zoë", "a_b", "Ann_Lee_2"]
    assert lines[-1][1] == "a_b_2"


def test_the_timeline_shows_names_as_text(tmp_path):
    figure = plot_turns({"$a$.wav": [Turn(0, 1, r"$\oops$"), Turn(1, 700, "bob")], "empty": []})
    figure.savefig(tmp_path / "a.png")
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == [r"$\oops$", "bob"]
