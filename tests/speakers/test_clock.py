"""Times are those that a player shows, whatever the container."""

from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
from speakers.synthesis import RATE, encode, speak

from jaxgmm.speakers import audio, diarize
from jaxgmm.speakers.audio.clock import with_silences

CONTAINERS = [("mp4", "aac"), ("mkv", "flac"), ("ts", "mp2"), ("mov", "aac")]


def write_video(path, codec, sounds):
    """A video that begins at 0, with each sound at its own time in seconds."""
    with av.open(str(path), "w") as container:
        picture = container.add_stream("mpeg4", rate=1, width=32, height=32)
        track = container.add_stream(codec, RATE, layout="mono")
        for second in range(3):
            frame = av.VideoFrame(32, 32, "yuv420p")
            frame.pts = second
            container.mux(picture.encode(frame))
        container.mux(picture.encode(None))
        frame = av.AudioFrame.from_ndarray(
            np.hstack(list(sounds.values()))[None], format="flt", layout="mono"
        )
        frame.sample_rate, frame.pts, frame.time_base = RATE, 0, Fraction(1, RATE)
        begins = np.cumsum([0, *(len(own) / RATE for own in sounds.values())])[:-1]
        delays = list(sounds) - begins
        for packet in track.encode(frame) + track.encode(None):
            sound = np.searchsorted(begins[1:], float(packet.pts * packet.time_base), "right")
            packet.pts = packet.dts = packet.pts + round(delays[sound] / float(packet.time_base))
            container.mux(packet)
    return path


@pytest.mark.parametrize(("suffix", "codec"), CONTAINERS)
@pytest.mark.parametrize(("first", "second"), [(4, 10), (0, 18), (4, 16)])
def test_late_audio_and_jumps_keep_the_player_s_times(enrolled, tmp_path, suffix, codec, first, second):
    sounds = {first: speak("ann", 6, 10), second: speak("bob", 6, 10)}
    path = write_video(tmp_path / f"talk.{suffix}", codec, sounds)
    turns = diarize(path, enrolled)
    assert [turn.speaker for turn in turns] == ["ann", "bob"]
    np.testing.assert_allclose([turn[:2] for turn in turns], [(own, own + 6) for own in sounds], atol=0.5)
    names = {round(found.start): found.speaker for found in enrolled.identify_every(path, 2)}
    assert [names[first + 2], names[second + 2]] == ["ann", "bob"]
    assert max(names) == second + 4


@pytest.mark.parametrize(
    ("suffix", "codec"), [*CONTAINERS, ("mp3", "libmp3lame"), ("ogg", "libopus"), ("wma", "wmav2")]
)
@pytest.mark.parametrize("copies", [1, 2])
def test_an_ordinary_file_gains_no_silence_and_nor_do_two_joined(tmp_path, suffix, codec, copies):
    path = encode(tmp_path / f"clip.{suffix}", speak("ann", 4), codec)
    path.write_bytes(path.read_bytes() * copies)
    timed, plain = (sum(map(len, audio.Stream(path, RATE, timed=timed))) for timed in (True, False))
    assert abs(timed - plain) < 0.1 * RATE


@pytest.mark.parametrize(
    ("times", "silence"),
    [
        ([0, 0.1, 0.2, 0.3], 0),
        ([0, 0.1, 900, 0.3, 0.4], 0),
        ([0, None, None, 0.3, 0.4], 0),
        ([0, 0.1, 0, 0.1, 0.5, 0.6], 0.1),
        ([0, 0.1, -7, -6.9, -4.8, -4.7], 2),
        ([0, 0.1, 1e6, 1e6 + 0.1], 0),
        ([0.1 * n + 0.04 * (n // 2 % 2) for n in range(100)], 0),
    ],
)
def test_only_true_gaps_become_silence(times, silence):
    frames = [SimpleNamespace(time=time, samples=100, sample_rate=1000) for time in times]
    found = list(with_silences(frames, 0, longest_gap=3600))
    assert [frame for frame, _ in found] == frames
    assert found[-1][1] == pytest.approx(silence)


def test_a_stretch_that_lacks_the_channel_counts_as_silence(tmp_path):
    def adts(layout, seconds):
        with av.open(str(tmp_path / "part.aac"), "w") as container:
            track = container.add_stream("aac", RATE, layout=layout)
            frame = av.AudioFrame.from_ndarray(
                speak("ann", seconds)[None].copy(), format="flt", layout="mono"
            )
            frame.sample_rate, frame.pts = RATE, 0
            container.mux(track.encode(frame) + track.encode(None))
        return (tmp_path / "part.aac").read_bytes()

    (path := tmp_path / "joined.aac").write_bytes(adts("stereo", 2) + adts("mono", 5) + adts("stereo", 2))
    left, right = (sum(map(len, audio.Stream(path, RATE, channel, timed=True))) for channel in (1, 2))
    assert left == right > 9 * RATE
