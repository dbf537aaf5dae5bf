"""Fits the weights in diarization/linking.py, on conversations cut from speakers 1, 3, 5, ... of corpora.

python benchmarks/speakers_linking.py SOUNDS CORPUS... [--embedder NAME] [--conversations COUNT]
"""

from collections import Counter
from itertools import cycle, islice
from pathlib import Path

import conditions
import numpy as np
import typer
from sklearn.linear_model import LogisticRegression
from speakers_turns import HEAD_COUNTS, conversation

from jaxgmm.display import quiet
from jaxgmm.speakers import Roster, audio
from jaxgmm.speakers.audio import RATE
from jaxgmm.speakers.audio.corpus import find_corpus
from jaxgmm.speakers.diarization.clusters import clusters_of
from jaxgmm.speakers.diarization.linking import regressors
from jaxgmm.speakers.diarization.space import SpeakerSpace
from jaxgmm.speakers.roster import enrolment_set

CLIP_SECONDS, MOST_CLIPS = 4, 14
LEAST_PURITY = 0.8  # a cluster with less of its main speaker is nobody's


def clips_of(files, random):
    """Some of a person's speech, from any of their sessions."""
    recordings = [audio.read(file, RATE) for file in files]
    clips = [x for own in recordings for x in np.array_split(own, max(1, len(own) // (CLIP_SECONDS * RATE)))]
    return [clips[index] for index in random.permutation(len(clips))[: random.integers(3, MOST_CLIPS + 1)]]


def speaker_of(cluster, turns):
    middles = [(span.start + span.end) / 2 for span in cluster.spans]
    counts = Counter(turn.speaker for turn in turns for time in middles if turn.start <= time <= turn.end)
    return next((name for name, count in counts.items() if count >= LEAST_PURITY * len(middles)), None)


def pairs_in(samples, turns, roster):
    """The regressors of each pair of clusters, and whether it is of one speaker."""
    space, stream = SpeakerSpace(roster.background), audio.Stream(audio.Samples(samples, RATE), RATE)
    clusters = clusters_of(stream, space, enrolment_set(roster), 1, quiet)
    clusters = [own for own in clusters if speaker_of(own, turns)]
    if len(clusters) < 2:
        return []
    names, design = [speaker_of(own, turns) for own in clusters], regressors(clusters, space)
    return [(design[i, j], names[i] == names[j]) for i in range(len(names)) for j in range(i)]


def main(sounds: Path, corpora: list[Path], embedder: str | None = None, conversations: int = 96) -> None:
    roster, random, pairs = Roster(embedder=embedder), np.random.default_rng(0), []
    kinds = [
        conditions.clean,
        conditions.line,
        conditions.clean,
        conditions.noisy(conditions.read_all(sounds)),
    ]
    for corpus in map(find_corpus, corpora):
        for count in islice(cycle(HEAD_COUNTS), conversations):
            names = random.choice(list(corpus.train)[::2], count, replace=False).tolist()
            people = {name: clips_of(corpus.train[name] + corpus.test[name], random) for name in names}
            samples, turns = conversation(people, random)
            pairs += pairs_in(kinds[random.integers(len(kinds))](samples, random), turns, roster)
    design, is_same = map(np.array, zip(*pairs, strict=True))
    model = LogisticRegression(C=100, fit_intercept=False, max_iter=1000).fit(design, is_same)
    print(
        f"{is_same.sum()} of {len(pairs)} pairs are one speaker. Weights: {model.coef_[0].round(3).tolist()}"
    )


if __name__ == "__main__":
    typer.run(main)
