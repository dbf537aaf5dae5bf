"""Rosters on a corpus, with clips and enrolments in several conditions, and on sounds that are not speech.

python benchmarks/speakers_accuracy.py CORPUS SOUNDS [--half odd|even|all] [--quick]

Errors are of that half's clips, with everyone enrolled. Households are drawn from that half, and the rest
of it are their strangers. A score does not depend on the roster, so each clip is measured only once.
"""

from pathlib import Path

import conditions
import numpy as np
import typer

from jaxgmm.display import quiet
from jaxgmm.speakers import audio
from jaxgmm.speakers.audio import RATE
from jaxgmm.speakers.audio.corpus import find_corpus
from jaxgmm.speakers.evaluation.metrics import equal_error_rate, least_detection_cost
from jaxgmm.speakers.gallery import Gallery, Person
from jaxgmm.speakers.listening import Listener, shortfall
from jaxgmm.speakers.model.background import packaged_background
from jaxgmm.speakers.model.calibration import FALSE_ACCEPT
from jaxgmm.speakers.model.scoring import DEFAULT_SCORER
from jaxgmm.speakers.model.speech import Speech
from jaxgmm.speakers.work import require_each

HALVES = {"odd": slice(0, None, 2), "even": slice(1, None, 2), "all": slice(None)}
SIZES, SHUFFLES = (1, 5, 20), 4
MACHINES = ("chainsaw", "helicopter", "rain", "clock-tick")


def hear(listener, clips, condition, seed):
    def one(index):
        return listener.hear([condition(clips[index], np.random.default_rng([seed, index]))])

    return require_each(one, range(len(clips)), "Listening", quiet)


def enrolled(train, condition):
    listener = Listener(packaged_background())
    people = {
        n: Person(sum(hear(listener, own, condition, i + 1), Speech()))
        for i, (n, own) in enumerate(train.items())
    }
    return Gallery(listener.background, DEFAULT_SCORER, people)


def measured(gallery, clips, condition):
    """Each clip's speech, and its row of measures; None if it has too little."""
    heard = hear(gallery.listener, clips, condition, 0)
    rows = iter(gallery.measure([speech for speech in heard if not shortfall(speech.seconds)]))
    return [(speech, None if shortfall(speech.seconds) else next(rows)) for speech in heard]


def households(gallery, names, size):
    """Each shuffle puts everyone, but a remainder, in one household."""
    for seed in range(SHUFFLES if size > 1 else 1):
        order = np.random.default_rng(seed).permutation(names).tolist()
        for begin in range(0, len(order) - size + 1, size):
            yield gallery.holding({name: gallery.people[name] for name in order[begin : begin + size]})


def naming(gallery, names, size, clips, owners):
    """The percentages of own clips that get the right name, and of other clips that get any."""
    own, others = [], []
    for house in households(gallery, names, size):
        columns = [list(gallery.people).index(name) for name in house.people]
        for (speech, row), owner in zip(clips, owners, strict=True):
            name = None if row is None else house.answer(speech, row[columns], FALSE_ACCEPT).speaker
            own.append(name == owner) if owner in house.people else others.append(name is not None)
    return 100 * np.mean(own or np.nan), 100 * np.mean(others)


def report(title, gallery, names, clips, owners):
    scores = np.array(
        [np.full(len(gallery.people), -np.inf) if row is None else row[:, 0] for _, row in clips]
    )
    own = np.array(owners)[:, None] == np.array(list(gallery.people))
    error = 100 * np.mean(~own[np.arange(len(own)), scores.argmax(1)] | np.isinf(scores).all(1))
    trials, speech = (scores[own], scores[~own]), 100 * np.mean([row is not None for _, row in clips])
    named = " | ".join(
        "{:.0f} / {:.1f}".format(*naming(gallery, names, size, clips, owners)) for size in SIZES
    )
    equal, cost = 100 * equal_error_rate(*trials), least_detection_cost(*trials)
    figures = f"{speech:.1f} | {error:.1f} | {equal:.1f} | {cost:.2f}"
    print(f"| {title} | {figures} | {named} |", flush=True)


def report_sounds(title, gallery, names, sounds):
    clips = measured(gallery, sounds, conditions.clean)
    named = ", ".join(f"{naming(gallery, names, size, clips, [None] * len(clips))[1]:.2f}%" for size in SIZES)
    speech = 100 * np.mean([row is not None for _, row in clips])
    print(f"Sounds, {title}: speech found in {speech:.1f}%; named {named}")


def main(folder: Path, sounds: Path, half: str = "even", quick: bool = False) -> None:
    corpus, noises = find_corpus(folder), conditions.read_all(sounds)
    names, noisy = list(corpus.train)[HALVES[half]], conditions.noisy(noises)
    train = {name: [audio.read(file, RATE) for file in own] for name, own in corpus.train.items()}
    owners, clips = zip(
        *[(name, audio.read(file, RATE)) for name in names for file in corpus.test[name]], strict=True
    )
    print(f"| Clips | Speech found | Error | EER | minDCF | Own / strangers named among {SIZES} |")
    gallery = enrolled(train, conditions.clean)
    tests = {"Clean": conditions.clean, "Noise": noisy, "Echo": conditions.echo, "Line": conditions.line}
    tests |= {"Opus": conditions.opus, "1.5 s": conditions.loudest(1.5), "0.5 s": conditions.loudest(0.5)}
    for title, condition in list(tests.items())[: 1 if quick else None]:
        report(title, gallery, names, measured(gallery, clips, condition), owners)
    report_sounds("enrolled in quiet", gallery, names, noises)
    machines = {kind: conditions.noisy(conditions.read_all(sounds / kind)[:1]) for kind in MACHINES}
    for title, condition in {} if quick else ({"any noise": noisy} | machines).items():
        gallery = enrolled({name: train[name] for name in names}, condition)
        report(f"Both in {title}", gallery, names, measured(gallery, clips, condition), owners)
        report_sounds(f"enrolled in {title}", gallery, names, noises)


if __name__ == "__main__":
    typer.run(main)
