"""Rosters on a corpus, with clips and enrolments in several conditions, and on sounds that are not speech.

python benchmarks/speakers_accuracy.py CORPUS SOUNDS [--half odd|even|all] [--quick] [--embedder NAME]
    [--enrolment-seconds SECONDS]

Errors are of that half's clips, with everyone enrolled. Households are drawn from that half, and the rest
of it are their impostors. A score does not depend on the roster, so each clip is compared only once.
"""

from dataclasses import replace
from pathlib import Path

import conditions
import numpy as np
import typer

from jaxgmm.display import quiet
from jaxgmm.speakers import Roster, audio
from jaxgmm.speakers.audio import RATE
from jaxgmm.speakers.audio.corpus import find_corpus
from jaxgmm.speakers.backend.speech import Speech, why_too_little
from jaxgmm.speakers.backend.threshold import FALSE_ACCEPT
from jaxgmm.speakers.enrolment_set import EnrolmentSet
from jaxgmm.speakers.evaluation.experiments import beginnings
from jaxgmm.speakers.evaluation.metrics import equal_error_rate, least_detection_cost
from jaxgmm.speakers.extraction import Extractor
from jaxgmm.speakers.work import require_each

HALVES = {"odd": slice(0, None, 2), "even": slice(1, None, 2), "all": slice(None)}
SIZES, SHUFFLES = (1, 5, 20), 4
MACHINES = ("chainsaw", "helicopter", "rain", "clock-tick")


def extracted(extractor, clips, condition, seed):
    def one(index):
        return extractor.of_chunks([condition(clips[index], np.random.default_rng([seed, index]))])

    return require_each(one, range(len(clips)), "Extracting", quiet)


def enrolled(background, train, condition):
    extractor = replace(Extractor.of(background), keeps_pauses=False)
    people = {
        name: sum(extracted(extractor, own, condition, index + 1), Speech())
        for index, (name, own) in enumerate(train.items())
    }
    return EnrolmentSet(background, people)


def compared(everyone, clips, condition):
    """Each clip's comparison with everyone; None if it has too little speech."""
    speech = extracted(everyone.extractor, clips, condition, 0)
    comparison = everyone.compare(speech, everyone.scorer)
    return [None if why_too_little(own.seconds) else comparison[row] for row, own in enumerate(speech)]


def households(everyone, names, size):
    """Each shuffle puts everyone, but a remainder, in one household."""
    for seed in range(SHUFFLES if size > 1 else 1):
        order = np.random.default_rng(seed).permutation(names).tolist()
        for begin in range(0, len(order) - size + 1, size):
            yield everyone.holding({name: everyone.people[name] for name in order[begin : begin + size]})


def accepted(everyone, names, size, comparisons, owners):
    """The percentages of target clips that get the right name, and of impostors' that get any."""
    targets, impostors = [], []
    for house in households(everyone, names, size):
        columns = np.array([list(everyone.people).index(name) for name in house.people])
        for comparison, owner in zip(comparisons, owners, strict=True):
            name = comparison and house.decide(comparison[columns], np.inf, FALSE_ACCEPT).speaker
            targets.append(name == owner) if owner in house.people else impostors.append(name is not None)
    return 100 * np.mean(targets or np.nan), 100 * np.mean(impostors or np.nan)


def report(title, everyone, names, comparisons, owners):
    unscored = np.full(len(everyone.people), -np.inf)
    scores = np.array([unscored if own is None else np.fmax(own.ranking, unscored) for own in comparisons])
    is_target = np.array(owners)[:, None] == np.array(list(everyone.people))
    error = 100 * np.mean(~is_target[np.arange(len(scores)), scores.argmax(1)] | np.isinf(scores).all(1))
    trials, found = (scores[is_target], scores[~is_target]), 100 * np.mean([bool(own) for own in comparisons])
    rates = [
        "{:.0f} / {:.1f}".format(*accepted(everyone, names, size, comparisons, owners)) for size in SIZES
    ]
    equal, cost = 100 * equal_error_rate(*trials), least_detection_cost(*trials)
    figures = f"{found:.1f} | {error:.1f} | {equal:.1f} | {cost:.2f}"
    print(f"| {title} | {figures} | {' | '.join(rates)} |", flush=True)


def report_sounds(title, everyone, names, sounds):
    comparisons = compared(everyone, sounds, conditions.clean)
    named = [
        f"{accepted(everyone, names, size, comparisons, [None] * len(sounds))[1]:.2f}%" for size in SIZES
    ]
    found = 100 * np.mean([bool(own) for own in comparisons])
    print(f"Sounds, {title}: speech found in {found:.1f}%; named {', '.join(named)}")


def main(
    folder: Path,
    sounds: Path,
    half: str = "even",
    quick: bool = False,
    background: Path | None = None,
    embedder: str | None = None,
    enrolment_seconds: float | None = None,
) -> None:
    corpus, noises, model = (
        find_corpus(folder),
        conditions.read_all(sounds),
        Roster(background, embedder=embedder).background,
    )
    names, noisy = list(corpus.train)[HALVES[half]], conditions.noisy(noises)
    train = {name: [audio.read(file, RATE) for file in own] for name, own in corpus.train.items()}
    train = beginnings(train, enrolment_seconds, RATE)
    owners, clips = zip(
        *[(name, audio.read(file, RATE)) for name in names for file in corpus.test[name]], strict=True
    )
    print(f"| Clips | Speech found | Error | EER | minDCF | Targets / impostors accepted among {SIZES} |")
    everyone = enrolled(model, train, conditions.clean)
    tests = {"Clean": conditions.clean, "Noise": noisy, "Echo": conditions.echo, "Line": conditions.line}
    tests |= {"Opus": conditions.opus, "1.5 s": conditions.loudest(1.5), "0.5 s": conditions.loudest(0.5)}
    for title, condition in list(tests.items())[: 1 if quick else None]:
        report(title, everyone, names, compared(everyone, clips, condition), owners)
    report_sounds("enrolled in quiet", everyone, names, noises)
    machines = {kind: conditions.noisy(conditions.read_all(sounds / kind)[:1]) for kind in MACHINES}
    for title, condition in {} if quick else ({"any noise": noisy} | machines).items():
        everyone = enrolled(model, {name: train[name] for name in names}, condition)
        report(f"Both in {title}", everyone, names, compared(everyone, clips, condition), owners)
        report_sounds(f"enrolled in {title}", everyone, names, noises)


if __name__ == "__main__":
    typer.run(main)
