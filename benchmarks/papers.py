"""Both papers' experiments on a corpus, as Markdown tables and a picture.

    python benchmarks/papers.py [CORPUS] [--only axes|search] [--seeds N] [--plot FILE]

`axes` is Yuo and Wang's Tables 1 and 2 and their Figure 1. `search` is the genetic algorithm beside EM, and
beside as many restarts of EM as take the same number of passes over the data.
"""

import argparse
from collections import defaultdict

import numpy as np

import jaxgmm
from jaxgmm.display import quiet
from jaxgmm.speakers import evaluate
from jaxgmm.speakers.audio.corpus import find_corpus, japanese_vowels
from jaxgmm.speakers.evaluation.classic import load_frames, variance_floor
from jaxgmm.speakers.evaluation.experiments import beginnings

AXES_TRAINERS = ("em", "common-axes")
SEARCHES = ("em", "restarts", "genetic")


def spread(values, digits):
    return f"{np.mean(values):.{digits}f} ± {np.std(values, ddof=min(1, len(values) - 1)):.{digits}f}"


def print_table(header, rows):
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, cells)) + " |")
    print(flush=True)


def compare_axes(train, test, rate, options):
    """Prints error by size and test length; returns each trainer's likelihood curves at the largest size."""
    lengths, runs = [None, *options.test_seconds], defaultdict(list)
    settings = {"trainers": AXES_TRAINERS, "components": options.components, "test_seconds": lengths}
    for seed in range(options.seeds):
        for result in evaluate(train, test, frame_rate=rate, seed=seed, **settings):
            runs[result.components, result.trainer, result.test_seconds].append(result)
    rows = [
        [k, f"`{trainer}`", spread([run.train_log_likelihood for run in runs[k, trainer, None]], 3)]
        + [spread([run.error_percent for run in runs[k, trainer, length]], 1) for length in lengths]
        for k in options.components
        for trainer in AXES_TRAINERS
    ]
    tests = ["Error %, clips", *(f"{length:g} s" for length in lengths[1:])]
    print_table(["Components", "Trainer", "Log-likelihood", *tests], rows)
    return {trainer: runs[max(options.components), trainer, None][0].histories for trainer in AXES_TRAINERS}


def search_once(speakers, k, seed):
    """Each method's fits, and its mean number of models measured for a speaker."""

    def fit(trainer, restarts=1):
        settings = {"start": "lbg", "floor": variance_floor(speakers), "key": seed, "restarts": restarts}
        return jaxgmm.fit_many(speakers, k, trainer=trainer, **settings)

    fits = {"em": fit("em"), "genetic": fit("genetic")}
    passes = {
        name: np.mean([int(result.steps) for result in results]) * jaxgmm.trainer(name).num_starts
        for name, results in fits.items()
    }
    restarts = round(passes["genetic"] / passes["em"])
    return fits | {"restarts": fit("em", restarts)}, passes | {"restarts": restarts * passes["em"]}


def compare_searches(train, test, rate, options):
    """Prints fitness and error by size and by amount of speech; returns the last row's likelihood curves."""
    clips = [clip for own in test.values() for clip in own]
    truth = np.array([list(train).index(name) for name, own in test.items() for _ in own])
    middle = sorted(options.components)[len(options.components) // 2]
    cases = [(middle, seconds) for seconds in options.train_seconds] + [(k, None) for k in options.components]
    rows = []
    for k, seconds in cases:
        speakers = [np.concatenate(own) for own in beginnings(train, seconds, rate).values()]
        fitness, errors, costs = defaultdict(list), defaultdict(list), defaultdict(list)
        for seed in range(options.seeds):
            fits, passes = search_once(speakers, k, seed)
            for name, results in fits.items():
                scores = np.asarray(jaxgmm.score_many([result.model for result in results], clips))
                fitness[name].append(np.mean([float(result.log_likelihood) for result in results]))
                errors[name].append(100 * np.mean(scores.argmax(1) != truth))
                costs[name].append(passes[name])
        rows.append(
            [
                k,
                f"{seconds:g} s" if seconds else "all",
                " / ".join(f"{np.mean(costs[n]):.0f}" for n in SEARCHES),
            ]
            + [spread(np.subtract(fitness[name], fitness["em"]), 3) for name in SEARCHES[1:]]
            + [spread(errors[name], 1) for name in SEARCHES]
        )
    gains = [f"Gain, {name}" for name in SEARCHES[1:]]
    print_table(["Components", "Speech", "Passes", *gains, *(f"Error %, {name}" for name in SEARCHES)], rows)
    return {name: [np.maximum.accumulate(np.asarray(r.history)) for r in fits[name]] for name in SEARCHES}


def mean_curve(histories):
    """A speaker whose fit has ended keeps its last value."""
    longest = max(map(len, histories))
    return np.mean([np.pad(history, (0, longest - len(history)), "edge") for history in histories], axis=0)


def draw(panels, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6 * len(panels), 4), layout="constrained")
    for axes, (title, curves) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        for name, histories in curves.items():
            curve = mean_curve(histories)
            axes.plot(np.arange(1, len(curve) + 1), curve, label=name)
        axes.set(title=title, xlabel="Step", ylabel="Mean training log-likelihood", xscale="log")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", nargs="?", help="by default the Japanese Vowels data")
    parser.add_argument("--only", choices=["axes", "search"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--components", type=int, nargs="+", default=[8, 16, 32])
    parser.add_argument("--test-seconds", type=float, nargs="*", default=[1, 4, 7])
    parser.add_argument("--train-seconds", type=float, nargs="*", default=[5, 10])
    parser.add_argument("--plot")
    vowels = parser.parse_args().corpus is None
    if vowels:  # about 3 s of each speaker
        parser.set_defaults(components=[2, 4, 8], test_seconds=[0.05, 0.2], train_seconds=[1, 2])
    options = parser.parse_args()
    corpus = japanese_vowels() if vowels else find_corpus(options.corpus)
    (train, test, _), rate = load_frames(corpus, quiet)
    panels = {}
    if options.only != "search":
        title = f"Common axes, {max(options.components)} components"
        panels[title] = compare_axes(train, test, rate, options)
    if options.only != "axes":
        title = f"Best model so far, {options.components[-1]} components"
        panels[title] = compare_searches(train, test, rate, options)
    if options.plot:
        draw(panels, options.plot)


if __name__ == "__main__":
    main()
