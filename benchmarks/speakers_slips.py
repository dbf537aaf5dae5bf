"""What a slip in enrolling one person costs the others, and how often more speech for a name is refused.

python benchmarks/speakers_slips.py CORPUS [--half odd|even] [--sizes 1 2 5 20]
"""

import argparse
from copy import copy
from functools import cache

import numpy as np

from jaxgmm.speakers import BadRecordings, Roster, audio
from jaxgmm.speakers.audio.corpus import find_corpus
from jaxgmm.speakers.extraction import Extractor
from jaxgmm.speakers.roster import enrolment_set

RATE, CLIPS = 16_000, 4
HALVES = {"odd": slice(0, None, 2), "even": slice(1, None, 2), "all": slice(None)}


@cache
def samples(file):
    return audio.read(file, RATE)


@cache
def extracted(background, file):
    return Extractor(background.ubms).of_source(file)


def slips(corpus, name, impostor):
    """What each slip enrols, in addition to the roster."""
    train, test, others = (
        [samples(file) for file in files]
        for files in (corpus.train[name], corpus.test[name][:CLIPS], corpus.test[impostor][:CLIPS])
    )
    return {
        "no slip": {},
        "trimmed copies": {name: [0.5 * take[len(take) // 10 :] for take in train]},
        "two more names, same speech": {"second": train, "third": train},
        "second name, test speech": {"second": test},
        "folder mixed with an impostor": {"second": test + others},
    }


def named(roster, corpus, names):
    owners, clips = zip(
        *[(name, extracted(roster.background, file)) for name in names for file in corpus.test[name]],
        strict=True,
    )
    return np.mean(
        [
            found.speaker == name
            for found, name in zip(enrolment_set(roster).identify(clips, 0.05), owners, strict=True)
        ]
    )


def refused(roster, name, files):
    try:
        copy(roster).enroll(name, [samples(file) for file in files], RATE)
    except BadRecordings:
        return True
    return False


def trial(roster, corpus, name, others, impostors):
    results = {}
    for count in (1, CLIPS):
        results[f"own {count} clips refused"] = refused(roster, name, corpus.test[name][-count:])
        results[f"an impostor's {count} clips refused"] = np.mean(
            [refused(roster, name, corpus.test[impostor][-count:]) for impostor in impostors]
        )
    for title, people in slips(corpus, name, impostors[0]).items() if others else []:
        (spoilt := copy(roster)).enroll_many(people, RATE, force=True)
        results[f"others named, {title}"] = named(spoilt, corpus, others)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--half", choices=HALVES, default="all")
    parser.add_argument("--sizes", type=int, nargs="+", default=[5])
    options = parser.parse_args()
    corpus, everyone, random = find_corpus(options.corpus), Roster(), np.random.default_rng(0)
    everyone.enroll_many({name: corpus.train[name] for name in list(corpus.train)[HALVES[options.half]]})
    for size in options.sizes:
        trials = []
        for name in everyone.names:
            rest = random.permutation([other for other in everyone.names if other != name]).tolist()
            roster = everyone.select([name, *rest[: size - 1]])
            trials.append(trial(roster, corpus, name, rest[: size - 1], rest[-3:]))
        print(f"Rosters of {size}, {len(trials)} draws:")
        for title in trials[0]:
            print(f"  {title}: {100 * np.mean([each[title] for each in trials]):.1f}%", flush=True)


if __name__ == "__main__":
    main()
