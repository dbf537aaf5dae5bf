"""Duplicates, second names, wrong names and wrong folders. Real speech has them in test_real_speech.py."""

import numpy as np
import pytest
from speakers.synthesis import ENROLLED, RATE, encode, speak, write_wav
from typer.testing import CliRunner

from jaxgmm.cli import app
from jaxgmm.speakers import BadRecordings, Roster

TAKE = speak("ann", 8)


def enroll_command(*words):
    result = CliRunner().invoke(app, ["enroll", *map(str, words)], catch_exceptions=False)
    return result.exit_code, result.stderr


def test_copies_of_a_take_count_once_and_the_fullest_is_kept(tmp_path):
    copies = [
        encode(tmp_path / "a.m4a", TAKE, "aac", 44_100),
        encode(tmp_path / "b.mp3", TAKE, "libmp3lame"),
        write_wav(tmp_path / "c.wav", TAKE[RATE + 37 : -2 * RATE] / 4),
    ]
    alone, together = Roster(), Roster()
    alone.enroll("ann", write_wav(tmp_path / "d.wav", TAKE))
    assert together.enroll("ann", tmp_path).repeated == list(map(str, copies))
    assert together.identify(speak("ann", 3, 10), RATE) == alone.identify(speak("ann", 3, 10), RATE)


def test_a_saved_roster_knows_a_copy_but_takes_a_recording_that_is_mostly_new(enrolled, tmp_path):
    enrolled.save(tmp_path / "team")
    roster = Roster.load(tmp_path / "team")
    report = roster.enroll("ann", [np.pad(TAKE, 3 * RATE), 0.3 * speak("ann", 8, 1)[1234:]], RATE)
    assert (report.repeated, report.added_seconds) == (["ann[0]", "ann[1]"], 0)
    assert roster.enroll("ann", np.concatenate([TAKE, speak("ann", 8, 5)]), RATE).added_seconds > 8


@pytest.mark.parametrize("name", ["Ann", "ann ", " ANN", "a nn", "ann\u00a0", "ann\u200b"])
def test_a_name_may_not_pass_for_another(roster, name):
    for target, people in [(roster, {name: TAKE}), (Roster(), {"ann": TAKE, name: TAKE})]:
        with pytest.raises(ValueError, match="differ only by case or spacing; use 'ann'"):
            target.enroll_many(people, RATE)
    with pytest.raises(ValueError, match="there is 'ann'"):
        roster.remove(name)
    assert roster.names == ENROLLED


@pytest.mark.parametrize("names", [["ann", "bob"], ENROLLED])
def test_more_names_for_one_voice_change_nothing_for_the_others(enrolled, names):
    roster, clip = enrolled.select(names), speak("bob", 3, 10)
    before = roster.identify(clip, RATE)
    roster.enroll_many({name: [speak("ann", 8, 0), speak("ann", 8, 1)] for name in ("Ms A", "zed")}, RATE)
    after = roster.identify(clip, RATE)
    assert (after.speaker, after.score) == ("bob", pytest.approx(before.score))
    assert after.threshold == pytest.approx(before.threshold)
    assert roster.identify(speak("ann", 3, 10), RATE).speaker in ("ann", "Ms A", "zed")


def test_a_name_that_mixes_two_people_leaves_the_rest_named(roster):
    roster.enroll("mixed", [speak("ann", 8, 5), speak("dee", 8)], RATE)
    answers = [roster.identify(speak(name, 3, 10), RATE).speaker for name in ("bob", "cy", "stranger")]
    assert answers == ["bob", "cy", None]


@pytest.mark.parametrize(
    ("names", "voice", "message"),
    [
        (ENROLLED, "ann", "sounds like ann"),
        (ENROLLED, "stranger", "does not sound like bob"),
        (["bob"], "stranger", "does not sound like bob"),
    ],
)
def test_speech_under_the_wrong_name_is_refused_unless_forced(enrolled, names, voice, message):
    roster = enrolled.select(names)
    with pytest.raises(BadRecordings, match=f"bob: the new speech {message}.*force=True"):
        roster.enroll("bob", speak(voice, 8, 20), RATE)
    assert roster.speech_seconds("bob") == enrolled.speech_seconds("bob")
    assert roster.enroll("bob", speak("bob", 8, 20), RATE).added_seconds > 0
    assert roster.enroll("bob", speak(voice, 8, 20), RATE, force=True).added_seconds > 0


def test_one_stray_recording_among_a_person_s_own_is_named(enrolled, tmp_path):
    enrolled.save(tmp_path / "team")
    for take, voice in enumerate(["bob", "bob", "ann", "bob"]):
        write_wav(tmp_path / f"bob/{take}.wav", speak(voice, 8 if voice == "bob" else 3, 20 + take))
    status, errors = enroll_command(tmp_path / "team", tmp_path / "bob")
    assert status == 1 and len(errors.splitlines()) == 1
    assert "2.wav: does not sound like bob" in errors and "--force" in errors


def folder_of(root, voices):
    """A loose recording of the first voice, and a sub-folder for each of the others."""
    for take, voice in enumerate(voices):
        write_wav(root / (f"{voice}{take}" if take else "") / "a.wav", speak(voice, 8, take))
    return root


def test_a_folder_of_people_with_a_loose_file_is_not_one_person(tmp_path):
    team = folder_of(tmp_path / "team", ["ann", "ann", "bob"])
    status, errors = enroll_command(tmp_path / "roster", team)
    assert status == 2 and "team/*/" in errors and "--name team" in errors
    assert not (tmp_path / "roster").exists()
    with pytest.raises(BadRecordings, match=r"bob2.* sound like different people.*force=True"):
        Roster().enroll("team", team)
    assert Roster().enroll("team", team, force=True).added_seconds > 16


def test_a_folder_of_chapters_with_a_loose_file_is_one_person(tmp_path):
    assert enroll_command(tmp_path / "roster", folder_of(tmp_path / "ann", ["ann"] * 3)) == (0, "")
    assert Roster.load(tmp_path / "roster").recordings("ann") == 3
