"""Who spoke when.

Each channel's segments are clustered into voices a few minutes at a time, and then those are linked. So
memory hardly grows with the recording's length.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from jaxgmm.display import Progress, quiet
from jaxgmm.speakers import audio
from jaxgmm.speakers.answers import Turn
from jaxgmm.speakers.audio import RATE
from jaxgmm.speakers.backend.background import Background
from jaxgmm.speakers.backend.calibration import FALSE_ACCEPT, check_rate
from jaxgmm.speakers.backend.speech import Speech
from jaxgmm.speakers.backend.supervectors import unit
from jaxgmm.speakers.diarization.clustering import Clusters, label_segments, link_clusters, reliability
from jaxgmm.speakers.diarization.segmentation import tracks_of
from jaxgmm.speakers.enrolment_set import EnrolmentSet
from jaxgmm.speakers.extraction import LEAST_SECONDS, Extractor
from jaxgmm.speakers.features.bandwidth import is_wideband
from jaxgmm.speakers.features.spectra import FRAME_RATE, HOP, WINDOW
from jaxgmm.speakers.names import passes_for
from jaxgmm.speakers.roster import Roster, enrolment_set
from jaxgmm.speakers.work import one_blas_thread
from jaxgmm.storage import PathLike

SEGMENTS_A_PART = 300  # about five minutes
MOST_SPEAKERS = 50
LEAST_WIDE_SHARE = 0.7  # of speech that is in wideband blocks
# The similarity that two clusters lose for being on different channels, and a voice between parts.
OTHER_CHANNEL, DRIFT = 0.25, 0.1
# In seconds.
PAUSE = 0.08  # the shortest
LONGEST_PAUSE_IN_A_TURN = 1.0
MARGIN = 0.1  # words begin and end too faintly to be found


class Span(NamedTuple):
    channel: int
    start: float
    end: float


class Segment(NamedTuple):
    span: Span
    speech: Speech
    is_wideband: bool


@dataclass(frozen=True)
class Voice:
    """One speaker, in one part of one channel.

    Attributes:
        part: the part's first segment.
        embeddings: for each band, the sum of the segments' embeddings, each times its reliability.
        weights: the square of each segment's reliability.
    """

    part: Span
    spans: list[Span]
    speech: Speech
    embeddings: dict[str, np.ndarray]
    weights: np.ndarray


def diarize(
    recording: Any,
    roster: Roster | PathLike | None = None,
    speakers: int | None = None,
    *,
    rate: float | None = None,
    channel: int | None = None,
    false_accept: float = FALSE_ACCEPT,
    progress: Progress = quiet,
) -> list[Turn]:
    """The turns of a recording, in order of their starts.

    Args:
        recording: a path, a pair ``(samples, rate)``, or samples with ``rate``.
        roster: a ``Roster`` or its file. Its people get their names, and the others "unknown-1" and so on.
        speakers: how many people speak, if that is known.
        channel: use only this one, counting from 1. By default each is used where it has speech of its own.
        false_accept: about the share of impostors who may get an enrolled name.
        rate: the sample rate of an array, in hertz.
        progress: called with the task, how much of it is done, and how much there is.

    Returns:
        The turns. Within one channel, overlapping speech goes to one person.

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
    enrolled = enrolment_set(people if len(people) else Roster())
    stream = audio.Stream(audio.as_source(recording, rate), RATE, channel)
    with one_blas_thread():
        voices, seconds = _voices(stream, enrolled, speakers, progress)
        if not voices:
            return []
        labels = _link(voices, speakers)
    names = _names(voices, labels, people, false_accept)
    return _turns(
        [(span, names[label]) for voice, label in zip(voices, labels, strict=True) for span in voice.spans],
        seconds,
    )


def _voices(
    stream: audio.Stream, enrolled: EnrolmentSet, speakers: int | None, progress: Progress
) -> tuple[list[Voice], float]:
    """The voices of every part, and the recording's length."""
    voices, waiting, done = [], dict[int, list[Segment]](), 0
    for channels, chunks in groupby(stream.by_channel(), lambda chunk: chunk.shape[1]):
        highest = np.zeros(channels)
        for samples in audio.blocks(chunks):
            progress(f"Segmenting, minute {done // RATE // 60 + 1}", 0, 1)
            for segment in _segments(enrolled.extractor, tracks_of(samples, highest), done / RATE):
                (own := waiting.setdefault(segment.span.channel, [])).append(segment)
                if len(own) == 1.5 * SEGMENTS_A_PART:  # so that no part is left very short
                    voices += _clustered(enrolled.background, own[:SEGMENTS_A_PART], speakers)
                    del own[:SEGMENTS_A_PART]
            done += len(samples)
    for own in waiting.values():
        voices += _clustered(enrolled.background, own, speakers)
    return voices, done / RATE


def _segments(extractor: Extractor, tracks: Iterable[Any], offset: float) -> Iterator[Segment]:
    for channel, spectra, segments in tracks:
        is_wide = bool(segments) and is_wideband(spectra[np.concatenate(segments)])
        for rows in segments:
            if len(rows) >= LEAST_SECONDS * FRAME_RATE:
                speech = extractor.of_segments(spectra, [rows], extractor.ubms)
                span = Span(channel, offset + rows[0] * HOP / RATE, offset + (rows[-1] * HOP + WINDOW) / RATE)
                yield Segment(span, speech, is_wide)


def _is_wide(segments: Sequence[Segment]) -> bool:
    share = np.average(
        [segment.is_wideband for segment in segments], weights=[segment.speech.frames for segment in segments]
    )
    return "wide" in segments[0].speech.stats and bool(share >= LEAST_WIDE_SHARE)


def _clustered(background: Background, segments: list[Segment], speakers: int | None) -> list[Voice]:
    embeddings = {
        name: unit(band.embeddings([segment.speech.stats[name] for segment in segments]))
        for name, band in background.bands.items()
    }
    best = embeddings["wide" if _is_wide(segments) else "telephone"]
    seconds = np.array([segment.speech.seconds for segment in segments])
    _, starts, ends = np.array([segment.span for segment in segments]).T
    labels = label_segments(
        best @ best.T, seconds, starts - np.roll(ends, 1) > PAUSE - WINDOW / RATE, speakers
    )

    def voice(members: np.ndarray) -> Voice:
        own, weights = (
            [segments[index] for index in members],
            reliability(seconds[members]).astype(np.float32),
        )
        speech = sum((segment.speech for segment in own), Speech())
        bands = list(embeddings) if _is_wide(own) else ["telephone"]
        speech = replace(speech, stats={band: speech.stats[band] for band in bands})
        summed = {band: weights @ embeddings[band][members] for band in bands}
        return Voice(segments[0].span, [segment.span for segment in own], speech, summed, weights**2)

    return [voice(np.flatnonzero(labels == label)) for label in range(labels.max() + 1)]


def _link(voices: list[Voice], speakers: int | None) -> np.ndarray:
    band = "wide" if all("wide" in voice.embeddings for voice in voices) else "telephone"
    embeddings = np.stack([voice.embeddings[band] for voice in voices])
    channels, parts, _ = np.array([voice.part for voice in voices]).T
    masses = np.array([voice.weights.sum() for voice in voices], float)
    squares = np.array([voice.weights @ voice.weights for voice in voices], float)
    clusters = Clusters(
        embeddings @ embeddings.T - np.diag(masses), np.outer(masses, masses) - np.diag(squares)
    )
    apart = np.where(channels[:, None] != channels, OTHER_CHANNEL, -DRIFT * (parts[:, None] != parts))
    return link_clusters(clusters, apart, speakers)


def _names(voices: list[Voice], labels: np.ndarray, roster: Roster, false_accept: float) -> dict[int, str]:
    """Strangers are numbered in the order in which they first speak."""
    members = {
        int(label): [v for v, own in zip(voices, labels, strict=True) if own == label]
        for label in set(labels)
    }
    order = sorted(members, key=lambda label: min(voice.spans[0].start for voice in members[label]))
    speech = [sum((voice.speech for voice in members[label]), Speech()) for label in order]
    found = (
        [answer.speaker for answer in enrolment_set(roster).identify(speech, false_accept)]
        if len(roster)
        else [None] * len(order)
    )
    strangers = (name for number in count(1) if not passes_for(name := f"unknown-{number}", roster.names))
    return {label: name or next(strangers) for label, name in zip(order, found, strict=True)}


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
