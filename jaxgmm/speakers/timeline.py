"""The picture of who spoke when. Needs the ``plots`` extra."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxgmm.display import printable
from jaxgmm.speakers.answers import Turn

INCHES_A_ROW, MOST_INCHES = 0.35, 60
LONGEST_LABEL = 60


def plot_turns(turns: Sequence[Turn] | Mapping[str, Sequence[Turn]]) -> Figure:
    """Draw a row of bars for each speaker.

    Args:
        turns: those of one recording; or ``{title: turns}``, for a panel each.

    Returns:
        A matplotlib figure.

    Example:
        >>> from jaxgmm.speakers.timeline import plot_turns
        >>> plot_turns(jaxgmm.speakers.diarize("call.wav")).savefig("call.png")
    """
    panels = turns if isinstance(turns, Mapping) else {"": turns}
    heights = [INCHES_A_ROW * (3 + len({turn.speaker for turn in own})) for own in panels.values()]
    figure = Figure(figsize=(12, min(sum(heights), MOST_INCHES)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for axes, (title, own) in zip(grid[:, 0], panels.items(), strict=True):
        _panel(axes, title, own)
    return figure


def _panel(axes: Axes, title: str, turns: Sequence[Turn]) -> None:
    names, end = (
        list(dict.fromkeys(turn.speaker for turn in turns)),
        max((turn.end for turn in turns), default=1),
    )
    unit, seconds = ("Minutes", 60) if end > 600 else ("Seconds", 1)
    for row, name in enumerate(names):
        bars = [
            (turn.start / seconds, (turn.end - turn.start) / seconds)
            for turn in turns
            if turn.speaker == name
        ]
        axes.broken_barh(bars, (row - 0.35, 0.7), color=f"C{row}", linewidth=0)
    axes.set_yticks(range(len(names)), [_label(name) for name in names], parse_math=False)
    axes.set(xlim=(0, end / seconds), ylim=(max(len(names), 1) - 0.5, -0.5), xlabel=unit)
    axes.set_title(_label(title), loc="left", parse_math=False)
    axes.grid(axis="x", alpha=0.3)


def _label(text: str) -> str:
    short = text if len(text) <= LONGEST_LABEL else f"...{text[-LONGEST_LABEL:]}"
    return printable(short)
