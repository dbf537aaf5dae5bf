import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from speakers.synthesis import ENROLLED, RATE, speak, write_wav

from jaxgmm import storage
from jaxgmm.speakers import Roster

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


def test_a_roster_of_format_1_scores_as_it_did():
    found = Roster.load(FORMAT_1).identify(CLIP, RATE)
    assert found.speaker == "ann"
    assert found.scores == pytest.approx({"ann": 2.88, "bob": -2.552, "cy": -3.116}, abs=0.01)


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
    content, (arrays, header) = path.read_bytes(), storage.read_file(path, "roster", 1)
    storage.write_file(path, "roster", 2, arrays, header)
    with pytest.raises(ValueError, match="format version 2"):
        Roster.load(path)
    storage.write_file(path, "roster", 1, arrays | {"0.sums": np.zeros((4, 3), np.float32)}, header)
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


def test_a_kill_while_writing_leaves_the_old_roster_and_no_lasting_lock(path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(path.parent / "cache"))
    script = "import os, jaxgmm.cli; os.fsync = lambda _: os.kill(os.getpid(), 9); jaxgmm.cli.main()"
    killed = subprocess.run([sys.executable, "-c", script, *enroll_command(path, "dee")], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert list(path.parent.glob("*.partial"))
    with Roster.editing(path) as roster:
        assert roster.names == ENROLLED
    assert not list(path.parent.glob(".*"))


def test_enrolling_at_once_loses_nobody(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    commands = [enroll_command(tmp_path / "team", name, take) for take, name in enumerate("xyz")]
    processes = [subprocess.Popen([sys.executable, "-m", "jaxgmm", *command]) for command in commands]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert Roster.load(tmp_path / "team").names == ["x", "y", "z"]
    assert (tmp_path / "cache" / "jaxgmm").stat().st_mode & 0o777 == 0o700
