import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import numpy as np
import pytest
import scipy.signal
from speakers.synthesis import ENROLLED, RATE, speak, write_wav

import jaxgmm
from jaxgmm import storage
from jaxgmm.speakers import BadRecordings, Roster, roster_file
from jaxgmm.speakers.backend.background import packaged_background

CLIP = speak("ann", 3, 10)
FORMAT_1 = Path(__file__).with_name("roster-format-1.safetensors")


@pytest.fixture
def path(enrolled, tmp_path):
    enrolled.save(tmp_path / "team")
    return tmp_path / "team"


def enroll_command(path, name, take=0):
    return [
        "enroll",
        str(path),
        "--name",
        name,
        str(write_wav(path.parent / f"{name}.wav", speak("dee", 3, take))),
    ]


def test_a_saved_roster_answers_the_same_and_is_private(enrolled, path):
    assert Roster.load(path).identify(CLIP, RATE) == enrolled.identify(CLIP, RATE)
    assert path.stat().st_mode & 0o777 == 0o600
    assert [file.name for file in path.parent.iterdir()] == ["team"]


def test_a_roster_of_format_1_keeps_everyone_and_takes_new_people(tmp_path):
    shutil.copy(FORMAT_1, path := tmp_path / "old")
    old, clips = Roster.load(path), [(speak(name, 3, 10), RATE) for name in (*ENROLLED, "dee")]
    before = list(old.identify_many(clips))
    assert [found.speaker for found in before] == [*ENROLLED, None]
    with Roster.editing(path) as roster:
        roster.enroll_many({"dee": speak("dee", 8), "ann": speak("ann", 8, 5)}, RATE)
    new = Roster.load(path)
    after = list(new.identify_many(clips))
    assert [found.speaker for found in after] == [*ENROLLED, "dee"]
    assert after[1].score == pytest.approx(before[1].score, abs=1e-3)
    assert new.speech_seconds("bob") == old.speech_seconds("bob") > 5


def test_people_of_format_1_gain_the_telephone_band_with_more_speech():
    roster, call = Roster.load(FORMAT_1), (scipy.signal.resample_poly(CLIP, 1, 2), 8000)
    assert "enrol more of their speech" in roster.identify(call, false_accept=1e-9).reason
    with pytest.raises(BadRecordings, match="no model of theirs in that band"):
        roster.enroll("bob", call)
    roster.enroll("ann", speak("ann", 8, 5), RATE)
    assert roster.identify(call).speaker == "ann" and list(roster.identify(call).scores) == ["ann"]


def test_the_file_does_not_grow_with_the_speech(path):
    before = path.stat().st_size
    with Roster.editing(path) as roster:
        roster.enroll("ann", speak("ann", 60, 3), RATE)
    assert abs(path.stat().st_size - before) < 200


def test_removing_leaves_no_trace(path):
    before = path.read_bytes()
    with Roster.editing(path) as roster:
        roster.enroll("dee", speak("dee", 8), RATE)
    with Roster.editing(path) as roster:
        roster.remove("dee")
    assert path.read_bytes() == before


def test_faulty_files_are_refused_with_the_cause(path):
    content, (arrays, header) = path.read_bytes(), storage.read_file(path, "roster", 3)
    storage.write_file(path, "roster", 4, arrays, header)
    with pytest.raises(ValueError, match="format version 4"):
        Roster.load(path)
    storage.write_file(path, "roster", 3, arrays | {"0.wide.first": np.zeros((4, 3), np.float32)}, header)
    with pytest.raises(ValueError, match="shapes of 'ann'"):
        Roster.load(path)
    path.write_bytes(content[:-100])
    with pytest.raises(ValueError, match="cut short"):
        Roster.load(path)


def test_saving_never_replaces_a_recording(enrolled, tmp_path):
    recording = write_wav(tmp_path / "a.wav", CLIP)
    before = recording.read_bytes()
    with pytest.raises(ValueError, match="not a jaxgmm roster"):
        enrolled.save(recording)
    assert recording.read_bytes() == before


def test_a_full_disk_leaves_the_old_roster(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"), Roster.editing(path) as roster:
        roster.remove("ann")
    assert path.read_bytes() == before
    assert [file.name for file in path.parent.iterdir()] == ["team"]


def test_a_kill_while_writing_leaves_the_old_roster_and_no_lasting_lock(path):
    script = "import os, jaxgmm.cli; os.fsync = lambda _: os.kill(os.getpid(), 9); jaxgmm.cli.main()"
    killed = subprocess.run([sys.executable, "-c", script, *enroll_command(path, "dee")], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert list(path.parent.glob("*.partial"))
    with Roster.editing(path) as roster:
        assert roster.names == ENROLLED
    assert not list(path.parent.glob(".*"))


def test_enrolling_at_once_loses_nobody(tmp_path):
    commands = [enroll_command(tmp_path / "team", name, take) for take, name in enumerate("xyz")]
    processes = [subprocess.Popen([sys.executable, "-m", "jaxgmm", *command]) for command in commands]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert Roster.load(tmp_path / "team").names == ["x", "y", "z"]


def refused(save, path, message):
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"{message}.*overwrite=True"):
        save(path)
    assert path.read_bytes() == before


def scripted(names=ENROLLED, takes=(0, 1)):
    roster = Roster()
    roster.enroll_many({name: [speak(name, 8, take) for take in takes] for name in names}, RATE)
    return roster


def test_a_new_roster_replaces_a_file_only_if_nobody_is_lost(path):
    refused(scripted(["ann"]).save, path, "lose 'bob', 'cy'")
    refused(scripted(takes=[0]).save, path, "lose speech of 'ann'")
    scripted().save(path)  # as a script run twice does
    scripted(["dee"]).save(path, overwrite=True)
    assert Roster.load(path).names == ["dee"]


def test_one_roster_may_be_changed_and_saved_again_and_again(path):
    roster, backup = Roster.load(path), path.with_name("backup")
    for change in (
        lambda: roster.remove("ann"),
        lambda: roster.enroll("ann", speak("ann", 8, 0), RATE),
        lambda: roster.enroll("bob", speak("bob", 3, 10), RATE, replace=True),
    ):
        change()
        for target in (backup, path):
            roster.save(target)
            assert Roster.load(target).identify(CLIP, RATE) == roster.identify(CLIP, RATE)


def test_a_stale_copy_neither_loses_nor_revives_anyone(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    (link := Path("link")).symlink_to(path)
    stale, backup = Roster.load("team"), path.with_name("backup")
    stale.save(backup)
    with Roster.editing(link) as roster:
        roster.remove("bob")
    for copy in (stale, stale.select(ENROLLED), Roster.load(backup)):
        refused(copy.save, link, "bring back 'bob'")
    stale.remove("bob")
    stale.save(link)
    with Roster.editing(path) as roster:
        roster.enroll("bob", speak("bob", 8, 0), RATE)
    refused(stale.save, path, "lose 'bob'")
    assert link.is_symlink()


def test_replaced_speech_does_not_return(path):
    stale = Roster.load(path)
    with Roster.editing(path) as roster:
        roster.enroll("ann", speak("ann", 8, 0), RATE, replace=True)
    refused(stale.save, path, "bring back speech of 'ann'")


def test_a_selection_erases_nobody(path):
    refused(Roster.load(path).select(["ann", "bob"]).save, path, "lose 'cy'")


def test_neither_a_model_nor_a_background_replaces_a_roster(path):
    model, background = jaxgmm.GMM([1.0], [[0.0]], [[1.0]]), packaged_background()
    refused(lambda path: jaxgmm.save(path, model), path, "is a jaxgmm roster file")
    refused(background.save, path, "is a jaxgmm roster file")
    background.save(path, overwrite=True)
    refused(Roster().save, path, "is a jaxgmm background file")


def test_a_read_only_roster_is_read_and_not_changed(path):
    path.chmod(0o400)
    (roster := Roster.load(path)).remove("ann")
    with pytest.raises(PermissionError, match="make it writable"):
        roster.save(path)
    with pytest.raises(PermissionError, match="make it writable"), Roster.editing(path):
        pytest.fail("the work would be wasted")
    assert Roster.load(path).names == ENROLLED


def test_a_mistyped_folder_is_not_made(enrolled, tmp_path):
    with pytest.raises(FileNotFoundError, match="typo/team"):
        enrolled.save(tmp_path / "typo/team")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", [filelock.FileLock, filelock.SoftFileLock])  # the second needs no flock
def test_saving_while_editing(path, monkeypatch, kind):
    monkeypatch.setattr(filelock, "FileLock", kind)
    with Roster.editing(path) as roster:
        roster.remove("ann")
        roster.save(path)
        assert Roster.load(path).names == ["bob", "cy"]
        assert path.with_name(".team.lock").exists()
        roster.remove("bob")
    assert Roster.load(path).names == ["cy"]
    assert [file.name for file in path.parent.iterdir()] == ["team"]


def test_threads_take_turns_though_the_lock_s_file_is_deleted(tmp_path):
    (count := tmp_path / "count").write_text("0")

    def add_one(_):
        with roster_file.locked(tmp_path / "team"):
            seen = int(count.read_text())
            time.sleep(0)  # lets another thread run
            count.write_text(str(seen + 1))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add_one, range(300)))
    assert count.read_text() == "300"


def test_threads_that_enrol_and_save_one_roster_lose_nobody(tmp_path):
    roster = Roster()

    def join(name):
        roster.enroll(name, speak(name, 3), RATE)
        roster.save(tmp_path / "team")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(join, ENROLLED))
    assert Roster.load(tmp_path / "team").names == ENROLLED


def test_a_roster_of_format_1_keeps_names_that_differ_by_case_and_sheds_a_spoilt_threshold(tmp_path):
    arrays, header = storage.read_file(FORMAT_1, "roster", 1)
    header["people"].append(header["people"][0] | {"name": "Ann "})
    header["calibration"]["impostors"] = [100.0]
    arrays |= {"3.sums": arrays["0.sums"], "3.probes": arrays["0.probes"]}
    storage.write_file(path := tmp_path / "old", "roster", 1, arrays, header)
    clip = speak("bob", 3, 10)
    assert Roster.load(path).names == [*ENROLLED, "Ann "]
    assert Roster.load(path).identify(clip, RATE).threshold == pytest.approx(
        Roster.load(FORMAT_1).identify(clip, RATE).threshold, abs=1e-3
    )
    with Roster.editing(path) as roster:
        assert roster.enroll("Ann ", speak("ann", 8, 7), RATE).added_seconds > 0
        roster.remove("ann")
    assert [Roster.load(path).identify(c, RATE).speaker for c in (CLIP, clip)] == ["Ann ", "bob"]
