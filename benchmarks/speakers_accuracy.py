"""The adapted recipe on a corpus: each half of the speakers apart, rosters with strangers, and a filter.

python benchmarks/speakers_accuracy.py CORPUS [--telephone]
"""

import argparse

import numpy as np

from jaxgmm.speakers import Evaluation, Roster, audio
from jaxgmm.speakers.audio.corpus import find_corpus
from jaxgmm.speakers.listening import listen
from jaxgmm.speakers.work import quiet, require_each

ROSTER_SIZES, DRAWS = (1, 3, 10, 20), 20


def hear_all(roster, sources):
    return require_each(lambda source: listen(roster.band, source), sources, "Listening", quiet)


def filtered(path):
    samples = audio.read(path, 16_000)
    return audio.Samples(samples[1:] - 0.7 * samples[:-1], 16_000, str(path))


def report(title, roster, truth, clips, chosen=slice(None)):
    answers = [roster.judge(clip) for clip in clips[chosen]]
    scores = np.array([[found.scores.get(name, -np.inf) for name in roster.names] for found in answers])
    named = np.array([found.speaker is not None for found in answers])
    result = Evaluation("adapted", "", 0, None, None, roster.names, truth[chosen], scores, named=named)
    print(
        f"{title}: {len(answers)} clips, error {result.error_percent:.1f}%, EER {result.eer_percent:.1f}%, "
        f"named {result.enrolled_named_percent:.1f}%"
    )


def open_set(roster, truth, clips, size):
    """The mean shares of strangers' clips that get a name, and of enrolled clips that get the right one."""
    owners, shares = np.array(roster.names)[truth], []
    for seed in range(DRAWS):
        members = np.random.default_rng(seed).choice(roster.names, size, replace=False)
        small = roster.select(members.tolist())
        answers, enrolled = (
            np.array([small.judge(clip).speaker or "" for clip in clips]),
            np.isin(owners, members),
        )
        shares.append([np.mean(answers[~enrolled] != ""), np.mean(answers[enrolled] == owners[enrolled])])
    return 100 * np.mean(shares, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--telephone", action="store_true")
    options = parser.parse_args()
    corpus, roster = find_corpus(options.corpus), Roster(telephone=options.telephone or None)
    roster.enroll_many(corpus.train)
    files = [file for own in corpus.test.values() for file in own]
    truth = np.array([roster.names.index(name) for name, own in corpus.test.items() for _ in own])
    clips = np.array(hear_all(roster, files))
    report("All", roster, truth, clips)
    report("Speakers 1, 3, 5, ...", roster, truth, clips, truth % 2 == 0)
    report("Speakers 2, 4, 6, ...", roster, truth, clips, truth % 2 == 1)
    report("Through (1, -0.7)", roster, truth, hear_all(roster, [filtered(file) for file in files]))
    if strangers := hear_all(roster, [file for own in corpus.strangers.values() for file in own]):
        accepted = 100 * np.mean([bool(roster.judge(clip).speaker) for clip in strangers])
        print(f"Strangers accepted: {accepted:.1f}%")
    for size in (size for size in ROSTER_SIZES if size < len(roster)):
        accepted, named = open_set(roster, truth, clips, size)
        print(
            f"Rosters of {size}: strangers accepted {accepted:.1f}%, enrolled named {named:.1f}%", flush=True
        )


if __name__ == "__main__":
    main()
