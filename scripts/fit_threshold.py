"""Fits the constants of ``jaxgmm.speakers.model.calibration``, on speakers 1, 3, 5, ... of each corpus.

PYTHONPATH=benchmarks python scripts/fit_threshold.py SOUNDS CORPUS...

It seeks the most own clips named, with strangers named at about the rate asked for, in every pairing of
conditions below and for rosters of several sizes. Too many strangers cost more than too few.
"""

from functools import cache
from itertools import product
from pathlib import Path

import conditions
import numpy as np
import typer
from scipy.optimize import minimize
from scipy.special import expit

from jaxgmm.speakers import audio
from jaxgmm.speakers.audio import RATE, simulation
from jaxgmm.speakers.audio.corpus import find_corpus
from jaxgmm.speakers.gallery import Gallery, Person
from jaxgmm.speakers.listening import LEAST_SECONDS, Listener
from jaxgmm.speakers.model.background import packaged_background
from jaxgmm.speakers.model.calibration import Constants, Evidence, threshold
from jaxgmm.speakers.model.scoring import DEFAULT_SCORER
from jaxgmm.speakers.model.speech import Speech

SIZES, RATES = {1: 1, 2: 0.4, 5: 1, 20: 0.4}, {0.01: 0.2, 0.05: 1, 0.2: 0.15}  # and the weight of each
MOST_PEOPLE, MOST_CLIPS, MACHINES, DRAWS = 30, 8, 8, 1000
TOO_MANY, TOO_FEW, MISSED = 7, 0.35, 18
SOFTNESS = 0.2  # of the step at the threshold, so that the loss has a slope


def pairings(sounds):
    """For each: how people are enrolled, how clips are heard, and the weight of its errors."""
    clean, noisy, line = conditions.clean, conditions.noisy(sounds), conditions.line
    short, word = conditions.loudest(1.5), conditions.loudest(0.5)
    found = {
        name: (clean, heard, 5)
        for name, heard in {"clean": clean, "noise": noisy, "echo": conditions.echo, "line": line}.items()
    }
    found |= {
        "1.5 s": (clean, short, 2),
        "word": (clean, word, 1),
        "both in noise": (noisy, noisy, 2),
        "both by line": (line, line, 1),
    }
    found["one room"] = (*[lambda x, _: simulation.reverberate(x, np.random.default_rng(0), 0.5, 0)] * 2, 1)
    for index, sound in enumerate(sounds[3 :: len(sounds) // MACHINES][:MACHINES]):
        found[f"machine {index}"] = (*[conditions.noisy([sound])] * 2, 0.7)
    return found


def measure(folder, sounds):
    """For each pairing: its weight, (clips, people, evidence), and whose each clip is."""
    corpus, background, random = find_corpus(folder), packaged_background(), np.random.default_rng(0)
    names = list(corpus.train)[::2][:MOST_PEOPLE]
    train, test = (
        [[audio.read(file, RATE) for file in part[name]] for name in names]
        for part in (corpus.train, corpus.test)
    )

    @cache
    def enrolled(condition, seconds=None):
        people = [[np.concatenate(own)[: seconds * RATE]] for own in train] if seconds else train
        heard = (
            sum((Listener(background).hear([condition(x, random)]) for x in own), Speech()) for own in people
        )
        return Gallery(background, DEFAULT_SCORER, dict(zip(names, map(Person, heard), strict=True)))

    def trial(gallery, condition, weight, test=test):
        clips = [
            (i, gallery.listener.hear([condition(x, random)]))
            for i, own in enumerate(test)
            for x in own[:MOST_CLIPS]
        ]
        truth, speech = zip(
            *[(index, clip) for index, clip in clips if clip.seconds >= LEAST_SECONDS], strict=True
        )
        return weight, gallery.measure(speech)[..., 1:], np.array(truth)

    found = {name: trial(enrolled(how), *rest) for name, (how, *rest) in pairings(sounds).items()}
    joined = [
        [np.concatenate(own[:half]), np.concatenate(own[half:])] for own in test for half in [len(own) // 2]
    ]
    found["long clips"] = trial(enrolled(conditions.clean), conditions.clean, 2, joined)
    return found | {
        f"{s} s enrolled": trial(enrolled(conditions.clean, s), conditions.clean, 1) for s in (4, 12)
    }


def households(measured, truth, size, own, random):
    """Random clips against random rosters, with or without their speaker; and if the closest is right."""
    clips, keys = random.integers(len(truth), size=DRAWS), random.random((DRAWS, measured.shape[1]))
    keys[np.arange(DRAWS), truth[clips]] = -1 if own else 2
    drawn = measured[clips[:, None], keys.argsort(1)[:, :size]]
    order = (-drawn[..., 0]).argsort(1)
    return np.take_along_axis(drawn, order[..., None], axis=1), order[:, 0] == 0


def fit(trials):
    random, weights = np.random.default_rng(0), np.array([weight for weight, *_ in trials.values()])
    drawn = {}
    for size, own in product(SIZES, (False, True)):
        rows, right = zip(
            *(households(*trial[1:], size, own, random) for trial in trials.values()), strict=True
        )
        drawn[size, own] = Evidence(*np.moveaxis(np.float32(rows), -1, 0).copy()), np.array(right) | (not own)

    def named(constants, size, own, rate, softness=SOFTNESS):
        evidence, counts = drawn[size, own]
        return (
            expit((evidence.scores[..., 0] - threshold(evidence, rate, constants)) / softness) * counts
        ).mean(1)

    def loss(values):
        total, constants = 0, Constants(*np.abs(values).tolist())
        for size, rate in product(SIZES, RATES):
            excess = np.log((named(constants, size, False, rate) + 0.1 * rate) / (1.1 * rate))
            cost = np.where(excess > 0, TOO_MANY, TOO_FEW) * excess**2 + MISSED * (
                1 - named(constants, size, True, rate)
            )
            total += SIZES[size] * RATES[rate] * np.average(cost, weights=weights)
        return total

    best = minimize(loss, Constants(), method="BFGS", options={"maxiter": 10, "eps": 1e-2})
    constants = Constants(*np.abs(best.x).round(2).tolist())
    figures = [[named(constants, size, own, 0.05, 1e-6) for size in SIZES] for own in (False, True)]
    for name, (strangers, own) in zip(
        trials, np.moveaxis(100 * np.array(figures), -1, 0).round(), strict=True
    ):
        print(f"{name:32} strangers named {strangers}, own clips {own}")
    return constants


def main(sounds: Path, corpora: list[Path]) -> None:
    noises = conditions.read_all(sounds)
    print(
        fit(
            {
                f"{folder.name}, {name}": trial
                for folder in corpora
                for name, trial in measure(folder, noises).items()
            }
        )
    )


if __name__ == "__main__":
    typer.run(main)
