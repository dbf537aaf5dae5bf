"""Comparing configurations on a corpus."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import jaxgmm
from jaxgmm.display import Progress, quiet
from jaxgmm.speakers.audio.corpus import Corpus, find_corpus, is_features, japanese_vowels, speakers_of
from jaxgmm.speakers.backend.threshold import FALSE_ACCEPT, check_rate
from jaxgmm.speakers.backend.training import COMPONENTS, TRAINER
from jaxgmm.speakers.embedders import Embedder
from jaxgmm.speakers.evaluation.adapted import evaluate_adapted
from jaxgmm.speakers.evaluation.classic import evaluate_classic
from jaxgmm.speakers.evaluation.experiments import Grid, label
from jaxgmm.speakers.evaluation.layout import check_speakers
from jaxgmm.speakers.evaluation.metrics import Evaluation

# The trainers and sizes to try where none are given.
DEFAULTS = {
    "vowels": (["em", "common-axes", "genetic"], [4]),
    "classic": (["em", "common-axes"], [16]),
    "adapted": ([TRAINER], [COMPONENTS]),
}


def evaluate(
    train: Any = None,
    test: Any = None,
    strangers: Any = None,
    *,
    recipe: str | None = None,
    trainers: Any = None,
    components: Any = None,
    train_seconds: Any = None,
    test_seconds: Any = None,
    scorer: str | jaxgmm.Scorer | None = None,
    start: str | None = None,
    background: Any = None,
    embedder: str | Embedder | None = None,
    false_accept: float = FALSE_ACCEPT,
    rate: float | None = None,
    frame_rate: float | None = None,
    speaker_depth: int | None = None,
    seed: int = 0,
    progress: Progress = quiet,
) -> list[Evaluation]:
    """An ``Evaluation`` for each combination of trainer, size, amount of training speech and test length.

    Args:
        train, test, strangers: folders with a sub-folder for each speaker, or ``{name: [recordings]}``.
            Alone, ``train`` is a whole corpus's folder; with none, the corpus is the Japanese Vowels.
        recipe: "classic" or "adapted". By default classic if given trainers, components, a start or features.
        trainers, components, train_seconds, test_seconds: one or a list of each; trainers may also be
            ``{label: trainer}``. Under the adapted recipe, trainers and components make a background from the
            training speech.
        scorer: a name or an instance; by default ``likelihood`` for classic, and the background's for
            adapted.
        start: for the classic recipe; "lbg" by default.
        background, embedder: for the adapted recipe, as in ``Roster``.
        false_accept: the share of impostors' clips that may get a name.
        rate: the sample rate of arrays of audio. Without it, a 2-D array is features.
        frame_rate: frames of features a second, for the lengths; 100 by default.
        speaker_depth: how many folders down the speakers are, such as 2 for ``train/region/speaker``. By
            default 1, and a layout that suggests otherwise is refused.
        seed: the same seed gives the same result.
        progress: called with the task, how much of it is done, and how much there is.

    Returns:
        The evaluations, in order. The classic recipe has no threshold of its own. Given ``strangers``, it
        takes the lowest that no more than ``false_accept`` of their clips pass.

    Example:
        >>> (result,) = jaxgmm.speakers.evaluate(trainers="common-axes")
        >>> result.error_percent < 5
        True
    """
    check_rate(false_accept)
    corpus = _corpus(train, test, strangers, rate, frame_rate, speaker_depth)
    has_features = any(is_features(item) for own in corpus.train.values() for item in own)
    chosen = dict(trainers) if isinstance(trainers, Mapping) else {label(t): t for t in _listed(trainers)}
    sizes = [int(k) for k in _listed(components)]
    is_classic = embedder is None and (chosen or sizes or start or has_features)
    recipe = recipe or ("classic" if is_classic else "adapted")
    if embedder is not None and recipe == "classic":
        raise ValueError("an embedder goes with the adapted recipe")
    _check_recipe(recipe, has_features, start, background, bool(chosen or sizes))
    if recipe == "classic" or chosen or sizes:
        usual_trainers, usual_sizes = DEFAULTS["vowels" if train is None else recipe]
        chosen, sizes = chosen or {name: name for name in usual_trainers}, sizes or usual_sizes
    grid = Grid(
        {name: jaxgmm.trainer(trainer) for name, trainer in chosen.items()},
        sizes,
        _listed(train_seconds) or [None],
        _listed(test_seconds) or [None],
        None if scorer is None else jaxgmm.scorer(scorer),
        start or "lbg",
        seed,
    )
    if speaker_depth is None and isinstance(train, str | os.PathLike):
        check_speakers(corpus, progress)
    if recipe == "classic":
        return list(evaluate_classic(corpus, grid, false_accept, progress))
    return list(evaluate_adapted(corpus, grid, background, embedder, false_accept, progress))


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(dict.fromkeys(value)) if isinstance(value, list | tuple | range | np.ndarray) else [value]


def _check_recipe(recipe: str, has_features: bool, start: str | None, background: Any, trains: bool) -> None:
    if recipe not in ("classic", "adapted"):
        raise ValueError(f"recipe must be classic or adapted; got {recipe!r}")
    if recipe == "adapted" and (has_features or start):
        raise ValueError(
            f"the adapted recipe takes no {'start' if start else 'features'}; use the classic one"
        )
    if background is not None and (recipe == "classic" or trains):
        raise ValueError("a background goes with the adapted recipe, and with no trainer or components")


def _corpus(
    train: Any, test: Any, strangers: Any, rate: float | None, frame_rate: float | None, depth: int | None
) -> Corpus:
    if depth is not None and not (isinstance(depth, int | np.integer) and depth >= 1):
        raise ValueError(f"the speaker depth must be a whole number, at least 1; got {depth}")
    if frame_rate is not None and not 0 < frame_rate < np.inf:
        raise ValueError(f"the frame rate must be positive; got {frame_rate}")
    if (train is None and test is not None) or (isinstance(train, Mapping) and test is None):
        raise ValueError("give both train and test, or one corpus's folder")
    find = partial(speakers_of, rate=rate, features=True, depth=depth or 1)
    if test is None:
        corpus = japanese_vowels() if train is None else find_corpus(train, depth)
    else:
        corpus = Corpus(find(train), find(test))
    if strangers is not None:
        corpus = replace(corpus, strangers=find(strangers, loose_files=True))
    if unknown := [name for name in corpus.test if name not in corpus.train]:
        raise ValueError(f"no training speech for the test speakers {', '.join(unknown)}")
    if enrolled := [name for name in corpus.strangers if name in corpus.train]:
        raise ValueError(f"the strangers {', '.join(enrolled)} also have training speech")
    return replace(corpus, frame_rate=frame_rate or corpus.frame_rate)
