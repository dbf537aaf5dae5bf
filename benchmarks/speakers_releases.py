"""What saved rosters accept, under the release that saves them and under a later one.

python benchmarks/speakers_releases.py CORPUS ROSTER [--half odd|even] [--background FILE] [--telephone]

It enrols that half of the speakers in ROSTER, by the options, unless the file exists. So run it with an old
release installed, and then with this one. It uses only names that every release has.
"""

from pathlib import Path

import numpy as np
import typer

from jaxgmm.speakers import BadRecording, Roster

HALVES = {"odd": slice(0, None, 2), "even": slice(1, None, 2)}
SIZES, IMPOSTOR_CLIPS = (1, 5), 100


def named(roster, files):
    answers = roster.identify_many(files)
    return [None if isinstance(found, BadRecording) else found.speaker for found in answers]


def accepted(everyone, clips, size):
    """The percentages of target clips that get the right name, and of impostors' that get any."""
    random, targets, impostors = np.random.default_rng(0), [], []
    for names in random.permutation(everyone.names)[len(everyone) % size :].reshape(-1, size).tolist():
        household = everyone.select(names)
        targets += [speaker == name for name in names for speaker in named(household, clips[name])]
        others = [file for name in clips if name not in names for file in clips[name]]
        chosen = random.permutation(len(others))[: IMPOSTOR_CLIPS * size]
        impostors += map(bool, named(household, [others[index] for index in chosen]))
    return 100 * np.mean(targets), 100 * np.mean(impostors)


def main(
    corpus: Path, roster: Path, half: str = "even", background: Path | None = None, telephone: bool = False
) -> None:
    if not roster.exists():
        folders = sorted((corpus / "train").iterdir())[HALVES[half]]
        new = Roster(background, telephone=telephone or None)
        new.enroll_many({folder.name: folder for folder in folders}, skip_bad=True)
        new.save(roster)
    everyone = Roster.load(roster)
    clips = {name: sorted((corpus / "test" / name).iterdir()) for name in everyone.names}
    print(f"Targets / impostors accepted among {SIZES}, of the {len(everyone)} people in {roster}")
    print(*("{:.0f} / {:.1f}".format(*accepted(everyone, clips, size)) for size in SIZES), sep=" | ")


if __name__ == "__main__":
    typer.run(main)
