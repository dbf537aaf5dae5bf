"""From a recording to the clusters of each few minutes of each channel."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise

import numpy as np

from jaxgmm.display import Progress, quiet
from jaxgmm.speakers import audio
from jaxgmm.speakers.backend.speech import Speech, why_too_little
from jaxgmm.speakers.diarization.clustering import cluster_segments
from jaxgmm.speakers.diarization.segmentation import Segment, Span, Track, tracks_of
from jaxgmm.speakers.diarization.space import SpeakerSpace
from jaxgmm.speakers.enrolment_set import EnrolmentSet
from jaxgmm.speakers.extraction import Extractor
from jaxgmm.speakers.features.voicing import is_voiced
from jaxgmm.speakers.work import MOST_THREADS, require_each

SEGMENTS_A_PART = 300  # about five minutes
SCORED_SEGMENTS = 30  # of a cluster, which is enough to verify it by
CLEAR_LOG_ODDS = 3.0  # by the VAD; barks and rustles that pass it mostly have less
# In seconds.
PAUSE = 0.06  # the shortest
LONGEST_PAUSE_IN_A_TURN = 1.0
ISOLATING_PAUSE = 5.0
SUSTAINED_SPEECH = 2.0


@dataclass(frozen=True)
class Cluster:
    """The summary of some segments of one speaker. Adding two gives that of both.

    Attributes:
        spans: of its segments.
        seconds: of speech in them.
        wide_seconds: of those, how many are wideband.
        sums: for each band, of its segments' coordinates, each times its seconds.
        speech: under the background that it was clustered by.
        roster_speech: under the roster's, which may be another; empty without a roster.
    """

    spans: list[Span]
    seconds: float
    wide_seconds: float
    sums: dict[str, np.ndarray]
    speech: Speech
    roster_speech: Speech

    def __add__(self, other: "Cluster") -> "Cluster":
        return Cluster(
            self.spans + other.spans,
            self.seconds + other.seconds,
            self.wide_seconds + other.wide_seconds,
            {band: own + other.sums[band] for band, own in self.sums.items()},
            self.speech + other.speech,
            self.roster_speech + other.roster_speech,
        )


def clusters_of(
    stream: audio.Stream, space: SpeakerSpace, enrolled: EnrolmentSet, fewest: int, progress: Progress
) -> Iterator[Cluster]:
    """Each part has ``fewest`` clusters or more, if its speech allows."""
    for part in _parts(_segments(tracks_of(stream), space, progress)):
        groups = _clustered(part, space, fewest)
        clusters = require_each(lambda own: _summary(own, space, enrolled), groups, "Scoring", quiet)
        yield from (cluster for cluster in clusters if not why_too_little(cluster.speech.seconds))


def _segments(tracks: Iterator[Track], space: SpeakerSpace, progress: Progress) -> Iterator[Segment]:
    while batch := list(islice(tracks, 2 * MOST_THREADS)):
        progress(f"Segmenting, minute {int(batch[0].start // 60) + 1}", 0, 1)
        yield from chain.from_iterable(require_each(space.segments, batch, "Segmenting", quiet))


def _parts(segments: Iterator[Segment]) -> Iterator[list[Segment]]:
    by_channel: dict[int, list[Segment]] = {}
    for each in segments:
        waiting = by_channel.setdefault(each.span.channel, [])
        waiting.append(each)
        if len(waiting) == 1.5 * SEGMENTS_A_PART:  # so that no part is left very short
            yield waiting[:SEGMENTS_A_PART]
            del waiting[:SEGMENTS_A_PART]
    yield from by_channel.values()


def _clustered(part: list[Segment], space: SpeakerSpace, fewest: int) -> list[list[Segment]]:
    """Those of speech, without any passage that lies by itself and is not speech."""
    seconds = np.array([each.seconds for each in part])
    band = space.best_band(np.average([each.is_wideband for each in part], weights=seconds))
    x = np.stack([each.coordinates[band] for each in part])
    labels = cluster_segments(x, seconds, space.variances(band), _pauses_before(part) > PAUSE, fewest)
    clusters = [[part[index] for index in np.flatnonzero(labels == label)] for label in np.unique(labels)]
    sustained = min(SUSTAINED_SPEECH, part[-1].span.end / 10)  # a recording may be only a word
    clusters = [cluster for cluster in clusters if _is_speech(cluster, sustained)]
    if not clusters:
        return []

    passages = _runs(sorted(chain(*clusters), key=lambda each: each.span), ISOLATING_PAUSE)
    spoken = {each.span for passage in passages if _is_speech(passage, sustained) for each in passage}
    return [kept for cluster in clusters if (kept := [each for each in cluster if each.span in spoken])]


def _summary(segments: list[Segment], space: SpeakerSpace, enrolled: EnrolmentSet) -> Cluster:
    seconds = np.array([segment.seconds for segment in segments])
    clip = [segment.samples for segment in segments[:: math.ceil(len(segments) / SCORED_SEGMENTS)]]
    speech = roster_speech = Extractor.of(space.background).of_chunks(clip)
    if not enrolled.people:
        roster_speech = Speech()
    elif enrolled.background is not space.background or enrolled.scorer.takes_frames:
        roster_speech = enrolled.extractor.of_chunks(clip)
    return Cluster(
        spans=[segment.span for segment in segments],
        seconds=seconds.sum(),
        wide_seconds=seconds @ [segment.is_wideband for segment in segments],
        sums={band: seconds @ [own.coordinates[band] for own in segments] for band in space.pldas},
        speech=speech,
        roster_speech=roster_speech,
    )


def _is_speech(group: Sequence[Segment], sustained: float) -> bool:
    """Speech is clear to the VAD, sustained and voiced. Noise, brevity or a whisper may take away one."""
    seconds, log_odds = np.array([(each.seconds, each.log_odds) for each in group]).T
    is_clear = bool(np.average(log_odds, weights=seconds) >= CLEAR_LOG_ODDS)
    runs = _runs(group, LONGEST_PAUSE_IN_A_TURN)
    is_sustained = any(sum(each.seconds for each in run) >= sustained for run in runs)
    if is_clear == is_sustained:
        return is_clear
    return is_voiced(np.concatenate([each.samples for each in group]))


def _runs(group: Sequence[Segment], longest_pause: float) -> list[Sequence[Segment]]:
    begins = np.flatnonzero(_pauses_before(group) > longest_pause)
    return [group[begin:end] for begin, end in pairwise([*begins, len(group)])]


def _pauses_before(group: Sequence[Segment]) -> np.ndarray:
    _, starts, ends = np.array([each.span for each in group]).T
    return starts - np.append(-np.inf, ends[:-1])
