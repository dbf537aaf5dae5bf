"""Trains again the session models and mean supervectors that the migration gives 0.2.0's packaged UBMs.

python scripts/train_migration.py BACKGROUND SPEECH... --sounds SOUNDS

BACKGROUND is the file that 0.2.0 packaged. The migration knows those UBMs by their weights.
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
from jaxgmm.speakers.migration import PACKAGED_CALIBRATIONS, SESSION_MODELS


def arrays_of(band):
    # The other rows are directions in which speakers differ, and have little weight.
    whitening = band.sessions.whitening.values[len(band.sessions.mean) // 2 :]
    return {
        "weights": band.ubm.mixtures.weights,
        "supervector_mean": band.nap.mean,  # the file's own directions serve better than new ones
        "occupancy_mean": band.sessions.mean,
        **Quantised.of(whitening).arrays("occupancy_whitening"),
        "session_axes": band.sessions.axes,
    }


def main(background: Path, folders: list[Path], sounds: Annotated[Path, typer.Option()]) -> None:
    old = Background.load(background)
    if any(band.calibration not in PACKAGED_CALIBRATIONS.values() for band in old.bands.values()):
        raise typer.BadParameter(f"{background} is not the background that 0.2.0 packaged")
    with progress_bar() as progress:
        corpus = TrainingCorpus.of(folders, sounds, None, 0, progress)
        bands = train_bands(corpus, list(range(len(corpus.speakers))), old.ubms)
    arrays = {}
    for name, band in bands.items():
        arrays |= {f"{name}.{key}": array for key, array in arrays_of(band).items()}
    storage.write_file(SESSION_MODELS, "migration", 1, arrays, {})


if __name__ == "__main__":
    typer.run(main)
