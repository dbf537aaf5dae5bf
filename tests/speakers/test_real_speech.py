from contextlib import suppress
from functools import cache

import numpy as np
import pytest
from speakers.synthesis import RATE, encode, write_wav

from jaxgmm import storage
from jaxgmm.speakers import BadRecordings, Roster, audio, evaluate
from jaxgmm.speakers.audio.corpus import find_corpus
from jaxgmm.speakers.evaluation.classic import load_frames
from jaxgmm.speakers.listening import listen
from jaxgmm.speakers.work import quiet


@cache
def prepared(folder):
    corpus, roster = find_corpus(folder), Roster()
    roster.enroll_many(corpus.train)
    return roster, [
        (name, file, listen(roster.band, file)) for name, own in corpus.test.items() for file in own
    ]


@pytest.mark.parametrize(("corpus", "most_errors"), [("an4", 0.035), ("librispeech", 0.065)])
def test_error_and_unknown(speech, corpus, most_errors):
    roster, clips = prepared(speech / corpus)
    assert np.mean([roster.judge(heard).best != name for name, _, heard in clips]) <= most_errors
    for size in (1, 3, 10, 20):
        accepted, named = [], []
        for seed in range(10):  # benchmarks/speakers_accuracy.py runs 20, with every stranger
            small = roster.select(
                np.random.default_rng(seed).choice(roster.names, size, replace=False).tolist()
            )
            accepted += [
                bool(small.judge(heard).speaker) for name, _, heard in clips[seed::10] if name not in small
            ]
            named += [small.judge(heard).speaker == name for name, _, heard in clips if name in small]
        assert np.mean(accepted) <= 0.1 and np.mean(named) >= 0.7, size


def test_a_filter_costs_at_most_5_points(speech):
    roster, clips = prepared(speech / "an4")
    filtered = [np.convolve(audio.read(file, RATE), [1, -0.7]) for _, file, _ in clips]
    answers = zip(roster.identify_many(filtered, RATE), clips, strict=True)
    assert (
        np.mean(
            [
                int(roster.judge(heard).best == name) - (found.best == name)
                for found, (name, _, heard) in answers
            ]
        )
        <= 0.05
    )


@pytest.mark.parametrize(
    ("suffix", "codec", "rate"),
    [("wav", "pcm_u8", RATE), ("m4a", "aac", 44_100), ("opus", "libopus", 48_000)],
)
def test_lossy_formats_keep_the_name(speech, tmp_path, suffix, codec, rate):
    roster, clips = prepared(speech / "librispeech")
    sure = [(name, file) for name, file, heard in clips[::20] if roster.judge(heard).speaker == name]
    kept = [
        roster.identify(encode(tmp_path / f"a.{suffix}", audio.read(file, RATE), codec, rate)).best == name
        for name, file in sure
    ]
    assert len(kept) > 10 and np.mean(kept) >= 0.9


def test_the_papers_claims_on_an4(speech):
    train, test, _ = load_frames(find_corpus(speech / "an4"), quiet)
    runs = [
        evaluate(train, test, trainers=["em", "common-axes"], components=8, seed=seed) for seed in range(5)
    ]
    plain, turned = np.mean([[result.error_percent for result in run] for run in runs], axis=0)
    assert turned <= 0.85 * plain
    assert all(axes.train_log_likelihood > em.train_log_likelihood for em, axes in runs)
    (genetic,) = evaluate(train, test, trainers="genetic", components=8)
    assert genetic.train_log_likelihood > runs[0][0].train_log_likelihood + 0.015


@pytest.fixture(scope="module")
def household(speech):
    """Five people's first 10 s, and how many of some people's clips from another chapter a roster names."""
    everyone, clips = prepared(speech / "librispeech")
    train = find_corpus(speech / "librispeech").train
    takes = {name: audio.read(train[name][0], RATE, 10 * RATE) for name in everyone.names[:10:2]}

    def named(roster, names=takes):
        return sum(roster.judge(heard).speaker == name for name, _, heard in clips if name in names)

    (roster := Roster()).enroll_many(takes, RATE)
    return roster, takes, named


def test_takes_enrolled_as_both_wav_and_mp3_answer_as_the_wavs_alone(household, tmp_path):
    alone, takes, named = household
    for name, take in takes.items():
        encode(write_wav(tmp_path / name / "a.wav", take).with_suffix(".mp3"), take, "libmp3lame")
    (roster := Roster()).enroll_many({name: tmp_path / name for name in takes})
    assert [roster.recordings(name) for name in takes] == [1] * 5
    assert named(roster) == named(alone) >= 30


def test_a_roster_of_format_1_that_holds_duplicates_works(household, tmp_path):
    alone, takes, named = household
    alone.save(path := tmp_path / "team")
    arrays, header = storage.read_file(path, "roster", 1)
    arrays = {key: array for key, array in arrays.items() if not key.endswith(("excerpts", "extents"))}
    for index, name in enumerate(alone.names):  # as 0.1.0 added a copy
        copy = listen(alone.band, encode(tmp_path / "a.mp3", takes[name], "libmp3lame"))
        arrays[f"{index}.sums"] = arrays[f"{index}.sums"] + copy.sums
    del header["voice_calibration"]
    storage.write_file(path, "roster", 1, arrays, header)
    assert Roster.load(path).names == alone.names
    assert named(Roster.load(path)) >= named(alone) - 5


def test_a_second_name_or_a_mixed_folder_leaves_the_others_named(household, speech):
    alone, takes, named = household
    (first, *others), test = takes, find_corpus(speech / "librispeech").test
    stranger = next(name for name in test if name not in takes)
    for slip, most_lost in [
        ({"again": takes[first], "once more": takes[first]}, 0),
        ({"another day": test[first][:4]}, 2),
        ({"mixed": test[first][:4] + test[stranger][:4]}, 2),
    ]:
        (roster := alone.select(alone.names)).enroll_many(slip, RATE)
        assert named(roster, others) >= named(alone, others) - most_lost, list(slip)


@pytest.mark.parametrize("size", [1, 5])
def test_more_speech_is_taken_from_another_sitting_and_refused_from_a_stranger(speech, size):
    everyone, test = prepared(speech / "librispeech")[0], find_corpus(speech / "librispeech").test
    names, own, strangers = everyone.names[1::4], [], []
    for index, name in enumerate(names):
        roster = everyone.select((names * 2)[index : index + size])
        for speaker, taken in [(names[index - 1], strangers), (name, own)]:
            with suppress(BadRecordings):
                taken.append(roster.enroll(name, test[speaker][:3]))
    assert len(names) == 15 and len(own) >= 13 and len(strangers) <= 2
