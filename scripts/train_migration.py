"""Trains the session models that the migration gives the packaged UBMs of format 2.

python scripts/train_migration.py BACKGROUND SPEECH... --sounds SOUNDS

BACKGROUND is the file that 0.2.0 packaged.
"""

from pathlib import Path
from typing import Annotated

import typer

from jaxgmm import storage
from jaxgmm.display import progress_bar
from jaxgmm.speakers import Background
from jaxgmm.speakers.backend.quantisation import Quantised
from jaxgmm.speakers.backend.training import train_bands
from jaxgmm.speakers.backend.training_corpus import TrainingCorpus
from jaxgmm.speakers.migration import SESSION_MODELS


def arrays_of(band):
    # The other rows are directions in which speakers differ, and have little weight.
    whitening = band.sessions.whitening.values[len(band.sessions.mean) // 2 :]
    return {
        "weights": band.ubm.mixtures.weights,
        "supervector_mean": band.nap.mean,
        "occupancy_mean": band.sessions.mean,
        **Quantised.of(whitening).arrays("occupancy_whitening"),
        "session_axes": band.sessions.axes,
    }


def main(background: Path, folders: list[Path], sounds: Annotated[Path, typer.Option()]) -> None:
    with progress_bar() as progress:
        corpus = TrainingCorpus.of(folders, sounds, None, 0, progress)
        bands = train_bands(corpus, list(range(len(corpus.speakers))), Background.load(background).ubms)
    arrays = {}
    for name, band in bands.items():
        arrays |= {f"{name}.{key}": array for key, array in arrays_of(band).items()}
    storage.write_file(SESSION_MODELS, "migration", 1, arrays, {})


if __name__ == "__main__":
    typer.run(main)
