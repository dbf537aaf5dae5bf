"""Diarization error, by pyannote.metrics from the RTTM: a collar of 0.25 s each side, overlap left out.

python benchmarks/speakers_turns.py FOLDER          recordings, each with the truth beside it as RTTM
python benchmarks/speakers_turns.py CORPUS --cut    conversations cut from speakers 2, 4, 6, ... of a corpus
"""

import tempfile
from pathlib import Path

import conditions
import numpy as np
import typer

from jaxgmm.speakers import Turn, audio, diarize, to_rttm
from jaxgmm.speakers.audio import RATE
from jaxgmm.speakers.audio.corpus import files_in, find_corpus
from jaxgmm.speakers.features.spectra import HOP, spectra_of
from jaxgmm.speakers.features.vad import energy_gate

COLLAR = 0.25
HEAD_COUNTS = (1, 2, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6)


def trimmed(samples):
    rows = energy_gate(spectra_of(samples))
    return samples[rows[0] * HOP : (rows[-1] + 2) * HOP]


def conversation(people, random):
    """Samples and true turns, from each person's clips: one or two a turn, until one person is left."""
    left, parts, turns, time, last = {name: list(clips) for name, clips in people.items()}, [], [], 0, None
    while choices := [name for name in left if left[name] and (name != last or len(left) == 1)]:
        last = choices[random.integers(len(choices))]
        said = np.concatenate([left[last].pop(0) for _ in range(min(random.integers(1, 3), len(left[last])))])
        parts += [
            said * np.float32(random.uniform(0.7, 1) / said.std()),
            np.zeros(int(random.uniform(0.05, 0.4) * RATE), np.float32),
        ]
        turns.append(Turn(time / RATE, (time + len(said)) / RATE, last))
        time += len(said) + len(parts[-1])
    return np.concatenate(parts), turns


def cut_from(folder, random):
    corpus = find_corpus(folder)
    for index, count in enumerate(HEAD_COUNTS * 2):
        names = random.choice(list(corpus.train)[1::2], count, replace=False).tolist()
        people = {
            name: [trimmed(audio.read(file, RATE)) for file in corpus.train[name][:10]] for name in names
        }
        samples, turns = conversation(people, random)
        yield f"talk{index}", samples, annotation({"truth": turns})


def found_in(folder):
    from pyannote.database.util import load_rttm

    for file in files_in(folder):
        yield file.stem, audio.read(file, RATE), load_rttm(file.with_suffix(".rttm"))[file.stem]


def annotation(recording):
    from pyannote.core import Annotation
    from pyannote.database.util import load_rttm

    with tempfile.NamedTemporaryFile("w", suffix=".rttm") as file:
        print(text := to_rttm(recording), end="", file=file, flush=True)
        return next(iter(load_rttm(file.name).values())) if text else Annotation()


def main(
    folder: Path,
    cut: bool = False,
    told: bool = False,
    line: bool = False,
    noise: Path | None = None,
    embedder: str | None = None,
) -> None:
    from pyannote.core import Segment, Timeline
    from pyannote.metrics.diarization import DiarizationErrorRate

    metric, random, right = (
        DiarizationErrorRate(collar=2 * COLLAR, skip_overlap=True),
        np.random.default_rng(0),
        [],
    )
    condition = (
        conditions.line
        if line
        else conditions.noisy(conditions.read_all(noise))
        if noise
        else conditions.clean
    )
    for name, samples, truth in cut_from(folder, random) if cut else found_in(folder):
        count = len(truth.labels())
        found = annotation(
            {
                name: diarize(
                    condition(samples, random), speakers=count if told else None, rate=RATE, embedder=embedder
                )
            }
        )
        error = metric(truth, found, uem=Timeline([Segment(0, len(samples) / RATE)]))
        right.append(len(found.labels()) == count)
        print(f"{name}: {len(found.labels())} speakers of {count}, error {100 * error:.1f}%")
    parts = ", ".join(
        f"{kind} {100 * metric[kind] / metric['total']:.1f}"
        for kind in ("missed detection", "false alarm", "confusion")
    )
    print(f"Error {100 * abs(metric):.1f}% ({parts}); count right in {sum(right)} of {len(right)}")


if __name__ == "__main__":
    typer.run(main)
