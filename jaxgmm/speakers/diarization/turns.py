"""Who spoke when: the clusters of a recording are linked into speakers, named, and joined into turns."""

from itertools import count, groupby, pairwise
from typing import Any

import numpy as np

from jaxgmm.display import Progress, quiet
from jaxgmm.speakers import audio
from jaxgmm.speakers.answers import Turn
from jaxgmm.speakers.audio import RATE
from jaxgmm.speakers.backend.background import background_for, telephone_only
from jaxgmm.speakers.backend.threshold import FALSE_ACCEPT, check_rate
from jaxgmm.speakers.diarization.clusters import LONGEST_PAUSE_IN_A_TURN, Cluster, clusters_of
from jaxgmm.speakers.diarization.linking import speakers_of
from jaxgmm.speakers.diarization.segmentation import Span
from jaxgmm.speakers.diarization.space import SpeakerSpace
from jaxgmm.speakers.embedders import Embedder
from jaxgmm.speakers.names import passes_for
from jaxgmm.speakers.roster import Roster, enrolment_set
from jaxgmm.speakers.work import one_blas_thread
from jaxgmm.storage import PathLike

MOST_SPEAKERS = 50
MARGIN = 0.2  # seconds; words begin and end too faintly to be found


def diarize(
    recording: Any,
    roster: Roster | PathLike | None = None,
    speakers: int | None = None,
    *,
    rate: float | None = None,
    channel: int | None = None,
    embedder: str | Embedder | None = None,
    false_accept: float = FALSE_ACCEPT,
    progress: Progress = quiet,
) -> list[Turn]:
    """The turns of a recording, in order of their starts.

    Args:
        recording: a path, a pair ``(samples, rate)``, or samples with ``rate``.
        roster: a ``Roster`` or its file. Its people get their names, and the others "unknown-1" and so on.
        speakers: how many people speak, if that is known.
        channel: use only this one, counting from 1. By default each is used where it has speech of its own.
        embedder: one to cluster with, beside the mixtures. By default it is the roster's, if that has one.
        false_accept: about the share of impostors who may get an enrolled name.
        rate: the sample rate of an array, in hertz.
        progress: called with the task, how much of it is done, and how much there is.

    Returns:
        The turns, at the times that a player shows. In one channel, overlapping speech goes to one person.

    Raises:
        BadRecording: if it cannot be read.

    Example:
        >>> [turn.speaker for turn in jaxgmm.speakers.diarize("call.wav", roster)]
        ['bob']
    """
    check_rate(false_accept)
    if speakers is not None and not (
        isinstance(speakers, int | np.integer) and 1 <= speakers <= MOST_SPEAKERS
    ):
        raise ValueError(
            f"speakers must be a whole number from 1 to {MOST_SPEAKERS}, or None; got {speakers!r}"
        )
    people = roster if isinstance(roster, Roster) else Roster() if roster is None else Roster.load(roster)
    enrolled, space = enrolment_set(people), _space(people, embedder)

    def names_of(clusters: list[Cluster]) -> list[str | None]:
        if not enrolled.people:
            return [None] * len(clusters)
        return [
            found.speaker
            for found in enrolled.identify([own.roster_speech for own in clusters], false_accept)
        ]

    stream = audio.Stream(audio.as_source(recording, rate), RATE, channel, timed=True)
    with one_blas_thread():
        clusters = clusters_of(stream, space, enrolled, speakers or 1, progress)
        linked = speakers_of(clusters, space, names_of, speakers)
    labels = (f"unknown-{number}" for number in count(1))
    strangers = (label for label in labels if not passes_for(label, people.names))
    names = [name or next(strangers) for name in names_of(linked)]
    spans = [(span, name) for cluster, name in zip(linked, names, strict=True) for span in cluster.spans]
    return _turns(spans, stream.seconds_read)


def _space(roster: Roster, embedder: str | Embedder | None) -> SpeakerSpace:
    """A roster that has no embedder can still name the speakers that one has told apart."""
    if embedder is None or roster.embedder:
        return SpeakerSpace(background_for(roster.background, embedder))
    brought = background_for(None, embedder)
    return SpeakerSpace(brought if roster.background.wide else telephone_only(brought))


def _turns(spans: list[tuple[Span, str]], seconds: float) -> list[Turn]:
    """A turn goes on through a short pause, unless someone else speaks in it on that channel."""
    turns: list[Turn] = []
    for _, own in groupby(sorted(spans), lambda item: item[0].channel):
        joined = _joined([Turn(span.start, span.end, name) for span, name in own], LONGEST_PAUSE_IN_A_TURN)
        bounds = [0, *((one.end + other.start) / 2 for one, other in pairwise(joined)), seconds]
        for turn, (earliest, latest) in zip(joined, pairwise(bounds), strict=True):
            start, end = max(turn.start - MARGIN, earliest), min(turn.end + MARGIN, latest)
            turns.append(Turn(round(float(start), 3), round(float(end), 3), turn.speaker))
    # One person may pass from channel to channel.
    return sorted(_joined(sorted(turns, key=lambda turn: (turn.speaker, turn.start)), 0))


def _joined(turns: list[Turn], gap: float) -> list[Turn]:
    joined = turns[:1]
    for turn in turns[1:]:
        if turn.speaker == joined[-1].speaker and turn.start - joined[-1].end <= gap:
            joined[-1] = joined[-1]._replace(end=max(turn.end, joined[-1].end))
        else:
            joined.append(turn)
    return joined
