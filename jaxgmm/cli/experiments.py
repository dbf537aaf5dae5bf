"""The commands that train and compare models."""

import inspect
import warnings
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxgmm
from jaxgmm import speakers
from jaxgmm.cli import options
from jaxgmm.cli.output import Json, emit, say, table, warn
from jaxgmm.display import progress_bar
from jaxgmm.speakers import Evaluation
from jaxgmm.speakers.backend.threshold import FALSE_ACCEPT
from jaxgmm.speakers.backend.training import COMPONENTS, TRAINER
from jaxgmm.speakers.evaluation.metrics import SETTINGS
from jaxgmm.summary import counted

COLUMNS = {
    "Trainer": ("trainer", "{}"),
    "Components": ("components", "{}"),
    "Train (s)": ("train_seconds", "{:g}"),
    "Test (s)": ("test_seconds", "{:g}"),
    "Clips": ("clips", "{}"),
    "Error %": ("error_percent", "{:.1f}"),
    "EER %": ("eer_percent", "{:.1f}"),
    "minDCF": ("min_dcf", "{:.3f}"),
    "Log-likelihood": ("train_log_likelihood", "{:.3f}"),
    "Named %": ("enrolled_named_percent", "{:.1f}"),
    "Strangers %": ("strangers_accepted_percent", "{:.1f}"),
}


class Recipe(StrEnum):
    classic = "classic"
    adapted = "adapted"


def evaluate(
    corpus: Annotated[
        Path | None, typer.Argument(help="A folder; by default the Japanese Vowels data.")
    ] = None,
    recipe: Annotated[
        Recipe | None, typer.Option(help="Classic if given a trainer, a size or features.")
    ] = None,
    trainer: Annotated[
        list[str] | None, typer.Option(metavar=options.SPEC, help="Repeat to compare several.")
    ] = None,
    components: Annotated[list[int] | None, typer.Option(min=1, help="The size; repeatable.")] = None,
    test_seconds: Annotated[
        list[float] | None, typer.Option(min=0.001, help="A test's length; repeatable.")
    ] = None,
    train_seconds: Annotated[
        list[float] | None, typer.Option(min=0.001, help="For each speaker; repeatable.")
    ] = None,
    scorer: options.Scorer = None,
    start: Annotated[
        str | None, typer.Option(metavar="lbg|k-means++", help="For classic; lbg by default.")
    ] = None,
    background: Annotated[Path | None, typer.Option(help="For adapted; the packaged one by default.")] = None,
    embedder: options.Embedder = None,
    false_accept: options.FalseAccept = FALSE_ACCEPT,
    frame_rate: Annotated[
        float | None, typer.Option(help="Of .npy features; 100 a second by default.")
    ] = None,
    speaker_depth: Annotated[
        int | None, typer.Option(min=1, help="How many folders down the speakers are: 2 for region/speaker.")
    ] = None,
    seed: options.Seed = 0,
    plot: Annotated[
        Path | None, typer.Option(help="Draw DET curves and a confusion matrix to this file.")
    ] = None,
    scores: Annotated[
        Path | None, typer.Option(metavar="OUT.csv", help="Write every trial to this file.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Train on a corpus, identify its test clips, and compare configurations."""
    if plot:
        options.check_picture(plot)
    if scores:
        options.check_output(scores, "--scores", ",".join(SETTINGS))
    with progress_bar() as progress:
        results = speakers.evaluate(
            corpus,
            recipe=recipe and recipe.value,
            trainers={text: options.plugin(jaxgmm.trainer, text) for text in trainer or []},
            components=components,
            train_seconds=train_seconds,
            test_seconds=test_seconds,
            scorer=options.plugin(jaxgmm.scorer, scorer) if scorer else None,
            start=start,
            background=background,
            embedder=options.embedder(embedder),
            false_accept=false_accept,
            frame_rate=frame_rate,
            speaker_depth=speaker_depth,
            seed=seed,
            progress=progress,
        )
    for line in dict.fromkeys(str(error) for result in results for error in result.skipped):
        warn(line, "skipped")
    if as_json:
        for result in results:
            emit(result.summary())
    else:
        _print_results(str(corpus or "Japanese Vowels (Kudo, Toyama and Shimbo, 1999)"), results)
    if scores:
        with options.output_file(scores) as file:
            speakers.write_trials(results, file)
    if plot:
        from jaxgmm.speakers.evaluation.charts import plot_evaluations

        plot_evaluations(results).savefig(plot)


def _print_results(corpus: str, results: list[Evaluation]) -> None:
    rows = [result.summary() for result in results]
    say(f"{corpus}: {counted(rows[0]['speakers'], 'speaker')}, {rows[0]['recipe']} recipe")
    columns = {
        title: [None if row[key] is None else form.format(row[key]) for row in rows]
        for title, (key, form) in COLUMNS.items()
    }
    table(columns, left=["Trainer"])
    best = min(results, key=lambda result: result.error_percent)
    if confused := best.most_confused():
        where = " in the best row" if len(rows) > 1 else ""
        say(
            f"Most confused{where}: "
            + ", ".join(f"{own} taken for {other} ({n})" for own, other, n in confused)
        )
    if unscored := max(row["unscored_clips"] for row in rows):
        say(f"{unscored} clips had too little speech to score, and count as errors.")
    if skipped := {error.name for result in results for error in result.skipped}:
        say(f"Left out of these figures, for holding too little speech: {len(skipped)} of the recordings.")


def background(
    out: Annotated[Path, typer.Argument(help="The file to write.")],
    folders: Annotated[
        list[Path], typer.Argument(help="Many people's speech: a sub-folder or a file for each.")
    ],
    trainer: Annotated[str | None, typer.Option(metavar=options.SPEC, help=f"{TRAINER} by default.")] = None,
    components: Annotated[int | None, typer.Option(min=1, help=f"{COMPONENTS} by default.")] = None,
    noise: Annotated[
        Path | None, typer.Option(help="A folder of other sounds, to mix into the speech.")
    ] = None,
    scorer: options.Scorer = None,
    embedder: options.Embedder = None,
    seed: options.Seed = 0,
    as_json: Json = False,
) -> None:
    """Train and calibrate a background model, for `enroll --background`.

    With --embedder and no --trainer or --components, it keeps the packaged mixtures and fits only the fusion.
    """
    chosen = trainer and options.plugin(jaxgmm.trainer, trainer)
    calibrated, fused = scorer and options.plugin(jaxgmm.scorer, scorer), options.embedder(embedder)
    out.parent.stat()
    if out.exists():
        speakers.Background.load(out)  # nothing but another background may be replaced
    with progress_bar() as progress:
        model = speakers.train_background(
            folders,
            chosen,
            components,
            noise=noise,
            scorer=calibrated,
            embedder=fused,
            seed=seed,
            progress=progress,
        )
    model.save(out)
    rates = [band.ubm.front_end.bandwidth_rate for band in model.bands.values()]
    size = model.telephone.ubm.mixtures.num_components
    if as_json:
        summary = {"file": str(out), "trainer": trainer or TRAINER, "components": size, "rates": rates}
        emit(summary | ({"embedder": embedder} if embedder else {}))
    else:
        fusion = f", fused with {embedder}" if embedder else ""
        say(f"Wrote {out}: {size} components{fusion}, for speech at {' and '.join(map(str, rates))} Hz.")
    if model.fusion and not model.fusion.clusters:
        warn(
            "a fusion that is fitted on so few speakers may do worse than none; "
            "compare `jaxgmm evaluate` with this --background and without",
            "warning",
        )


def plugins(as_json: Json = False) -> None:
    """List the installed trainers, scorers and embedders, and any plugin that failed to load."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # the problems are printed below
        registry = jaxgmm.plugins()
    kinds = {"trainer": registry.trainers, "scorer": registry.scorers, "embedder": registry.embedders}
    rows = [
        {"kind": kind, "name": name, "options": _options(entry.factory), "origin": entry.origin}
        | {"summary": (inspect.getdoc(entry.factory) or "").partition("\n")[0]}
        for kind, entries in kinds.items()
        for name, entry in sorted(entries.items())
    ]
    for row in rows:
        if as_json:
            emit(row)
            continue
        say(f"{row['kind']} {row['name']}, from {row['origin']}")
        say(f"    {row['summary']}")
        if row["options"]:
            say(f"    Options: {', '.join(row['options'])}")
    for problem in registry.problems:
        warn(problem, "warning")


def _options(factory: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(factory).parameters.values()
    return [
        p.name if p.default is p.empty else f"{p.name}={getattr(p.default, '__name__', p.default)}"
        for p in parameters
    ]
