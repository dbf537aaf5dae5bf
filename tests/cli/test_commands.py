import errno
import json
import os
import shutil

import numpy as np
import pytest
from speakers.synthesis import ENROLLED, speak, write_corpus, write_wav
from typer.testing import CliRunner

from jaxgmm.cli import app


def run(*words, status=0):
    result = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def records(*words, status=0):
    return [json.loads(line) for line in run(*words, "--json", status=status).stdout.splitlines()]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    root = write_corpus(tmp_path_factory.mktemp("corpus"))
    run("enroll", root / "team", *(root / "train").iterdir())
    return root


@pytest.fixture
def team(corpus, tmp_path):
    return shutil.copy(corpus / "team", tmp_path / "team")


def test_identify_answers_the_good_files_and_names_the_bad(team, corpus, tmp_path):
    silent = write_wav(tmp_path / "silent.wav", np.zeros(16_000))
    files = [corpus / "test/bob/0.wav", tmp_path / "missing.wav", corpus / "strangers", silent]
    known, missing, stranger, silence = records("identify", team, *files, status=1)
    assert set(known) == {"file", "speaker", "best", "score", "threshold", "speech_seconds"}
    assert (known["speaker"], stranger["speaker"], silence["speaker"]) == ("bob", None, None)
    assert stranger["reason"] and silence["reason"] and set(missing) == {"file", "error"}
    lines = run("identify", team, *files[2:]).stdout.splitlines()
    assert "0.wav: unknown (closest" in lines[0] and "0.00 s of speech" in lines[1]


def test_identify_every(team, tmp_path):
    meeting = write_wav(tmp_path / "a.wav", np.concatenate([speak("cy", 3, 10), speak("ann", 3, 10)]))
    assert [
        (r["start"], r["end"], r["speaker"]) for r in records("identify", team, meeting, "--every", 3)
    ] == [(0, 3, "cy"), (3, 6, "ann")]
    assert "0:00:03.0-0:00:06.0: ann" in run("identify", team, meeting, "--every", 3).stdout


def test_diarize_writes_a_table_json_rttm_and_a_picture(team, tmp_path):
    talk = np.concatenate([speak(name, 4, 10 + take) for take, name in enumerate(["cy", "dee", "cy", "dee"])])
    file, silent = write_wav(tmp_path / "a talk.wav", talk), write_wav(tmp_path / "b.wav", np.zeros(9999))
    outputs = ["--rttm", tmp_path / "out", "--plot", tmp_path / "a.png"]
    *turns, bad = records(
        "diarize", file, silent, tmp_path / "none.wav", "--roster", team, *outputs, status=1
    )
    assert [(turn["file"], turn["speaker"]) for turn in turns] == [
        (str(file), "cy"),
        (str(file), "unknown-1"),
    ] * 2
    assert set(bad) == {"file", "error"} and (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    lines = [line.split() for line in (tmp_path / "out").read_text().splitlines()]
    assert [(f[1], float(f[3]), f[7], len(f)) for f in lines] == [
        ("a_talk", t["start"], t["speaker"], 10) for t in turns
    ]
    printed = run("diarize", file, "--speakers", 1, "--rttm", tmp_path / "out").stdout
    assert printed.count("unknown-1") == 1 and "0:00:16.0" in printed


def test_a_channel_is_picked(team, tmp_path):
    call = write_wav(tmp_path / "a.wav", np.stack([speak("ann", 4, 10), speak("dee", 4)], axis=1))
    run("enroll", team, "--name", "dee", call, "--channel", 2)
    assert [records("identify", team, call, "--channel", n)[0]["speaker"] for n in (1, 2)] == ["ann", "dee"]
    run("verify", team, "dee", call, "--channel", 2)
    assert [turn["speaker"] for turn in records("diarize", call, "--roster", team, "--channel", 2)] == ["dee"]
    assert "has no channel 3" in run("identify", team, call, "--channel", 3, status=1).stderr


def test_verify_exit_statuses(team, corpus):
    assert records("verify", team, "ann", corpus / "test/ann/0.wav")[0]["accepted"]
    assert "rejected as bob" in run("verify", team, "bob", corpus / "test/ann/0.wav", status=3).stdout
    assert "nobody named 'eve'" in run("verify", team, "eve", corpus / "test/ann/0.wav", status=1).stderr


def test_enrolling_twice_then_removing(team, corpus):
    before = records("list", team)
    assert records("enroll", team, corpus / "train/ann")[0]["added_seconds"] == 0
    assert records("list", team) == before
    run("remove", team, "bob")
    assert [row["name"] for row in records("list", team)] == ["ann", "cy"]


def test_an_untidy_folder_enrols_as_a_clean_one(team, tmp_path):
    folder = tmp_path / "Zoë [red] :smile: Ng"
    write_wav(folder / "first take.WAV", speak("dee", 3, 0))
    write_wav(folder / "chapter 1" / "é.wav", speak("dee", 3, 1))
    for junk in (".DS_Store", "._x.wav", "transcript.txt"):
        (folder / junk).write_text("junk")
    assert folder.name in run("enroll", team, folder).stdout
    assert folder.name in run("list", team).stdout
    assert records("list", team)[0]["recordings"] == 2


def test_bad_files_change_nothing_unless_skipped(tmp_path):
    write_wav(tmp_path / "dee/good.wav", speak("dee", 3))
    write_wav(tmp_path / "dee/short.wav", speak("dee", 3)[:100])
    (tmp_path / "dee/text\x1b.wav").write_text("junk")
    errors = run("enroll", tmp_path / "new", tmp_path / "dee", status=1).stderr.splitlines()
    assert len(errors) == 2 and "short.wav" in errors[0] and r"text\x1b.wav" in errors[1]
    assert [path.name for path in tmp_path.iterdir()] == ["dee"]
    assert "record about 18 s more" in run("enroll", tmp_path / "new", tmp_path / "dee", "--skip-bad").stdout


def test_a_recording_in_place_of_an_output_is_untouched(corpus, tmp_path):
    recording = write_wav(tmp_path / "a.wav", speak("ann", 3))
    before = recording.read_bytes()
    assert "not a jaxgmm roster" in run("enroll", recording, corpus / "train/ann", status=1).stderr
    assert "not a jaxgmm background" in run("background", recording, corpus / "train", status=1).stderr
    assert "another kind of file" in run("diarize", "--rttm", recording, recording, status=2).stderr
    assert "another kind of file" in run("evaluate", "--scores", recording, status=2).stderr
    assert recording.read_bytes() == before


def test_a_folder_of_folders_is_refused_with_both_commands(team, corpus):
    message = run("enroll", team, corpus / "train", status=2).stderr
    assert "train/*/" in message and "--name train" in message


def test_a_background_and_a_scorer_of_ones_own(team, corpus, tmp_path):
    run("background", tmp_path / "own", corpus / "train", "--trainer", "em", "--components", 8)
    settings = ["--background", tmp_path / "own", "--scorer", "ratio:top=2"]
    run("enroll", tmp_path / "new", *(corpus / "train").iterdir(), *settings)
    assert [row["speaker"] for row in records("identify", tmp_path / "new", corpus / "test")[::2]] == ENROLLED
    for change in (settings, ["--telephone"]):
        assert "cannot change" in run("enroll", team, corpus / "test/ann", *change, status=2).stderr


def test_evaluate(corpus, tmp_path):
    rows = records(
        "evaluate", corpus, "--trainer", "em", "--trainer", "em:accelerate=false", "--components", 2
    )
    assert [(row["recipe"], row["trainer"], row["error_percent"]) for row in rows] == [
        ("classic", "em", 0),
        ("classic", "em:accelerate=false", 0),
    ]
    assert {"components", "eer_percent", "train_log_likelihood"} <= set(rows[0])
    printed = run("evaluate", corpus, "--plot", tmp_path / "a.png", "--scores", tmp_path / "a.csv").stdout
    assert "adapted recipe" in printed and "minDCF" in printed
    assert len((tmp_path / "a.csv").read_text().splitlines()) == 1 + 7 * 3
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_evaluate_reports_what_it_leaves_out(corpus, tmp_path):
    shutil.copytree(corpus, tmp_path, dirs_exist_ok=True)
    short = write_wav(tmp_path / "train/ann/short.wav", speak("ann", 3)[:1120])
    reason = "has 0.07 s of sound, and at least 0.1 s is needed"
    assert records("evaluate", tmp_path)[0]["skipped"] == [{"file": str(short), "error": reason}]
    result = run("evaluate", tmp_path)
    assert result.stderr == f"skipped: {short}: {reason}\n" and "Left out" in result.stdout


def test_evaluate_asks_which_folders_are_speakers(corpus, tmp_path):
    for part in ("train", "test"):
        shutil.copytree(corpus / part, tmp_path / part / "north")
    assert "--speaker-depth" in run("evaluate", tmp_path, status=1).stderr
    assert records("evaluate", tmp_path, "--speaker-depth", 2)[0]["speakers"] == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--trainer", "nope"], "the known ones are"),
        (["--trainer", "genetic:size=3"], "its options are population"),
        (["--trainer", "genetic:3"], "NAME:option=value"),
        (["--false-accept", "5"], "0.05 or 5%"),
        (["--plot", "a.wav"], "must name a picture"),
    ],
)
def test_wrong_usage(words, message):
    assert message in run("evaluate", *words, status=2).stderr


def test_plugins_are_listed_with_their_options():
    listed = {(row["kind"], row["name"]): row for row in records("plugins")}
    assert "top=5" in listed["scorer", "cohort"]["options"]
    assert "trainer genetic" in run("plugins").stdout


def test_a_full_disk_leaves_an_old_rttm_file_whole(corpus, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (out := tmp_path / "out.rttm").write_text("SPEAKER old\n")
    monkeypatch.setattr(os, "fsync", full)
    assert "No space" in run("diarize", corpus / "test/bob/0.wav", "--rttm", out, status=1).stderr
    assert out.read_text() == "SPEAKER old\n"
