"""Real speech for the other benchmarks: 12 MFCCs and four orders of their deltas, 60 columns in all.

python benchmarks/frames.py FOLDER frames.npy
"""

from pathlib import Path

import numpy as np
import typer

from jaxgmm.speakers import features


def main(folder: Path, out: Path, pattern: str = "*.mp3") -> None:
    recordings = []
    for path in sorted(folder.rglob(pattern)):
        orders = [features(path)]
        for _ in range(4):
            orders.append(np.gradient(orders[-1], axis=0))
        recordings.append(np.concatenate(orders, axis=1))
    if not recordings:
        raise typer.BadParameter(f"{folder} holds no {pattern}")
    np.save(out, np.concatenate(recordings))


if __name__ == "__main__":
    typer.run(main)
