from functools import cache

import numpy as np
import pytest
from speakers.synthesis import RATE, encode

from jaxgmm.speakers import Roster, audio, evaluate
from jaxgmm.speakers.classic import load_frames
from jaxgmm.speakers.corpus import find_corpus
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
