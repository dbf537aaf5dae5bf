import struct

import numpy as np
import pytest
import scipy.fft
import scipy.signal
from speakers.synthesis import RATE, encode, speak, write_sphere, write_wav

from jaxgmm.speakers import BadRecording, audio, features

CLIP = speak("bob", 3, 10)


@pytest.mark.parametrize(
    ("suffix", "codec", "rate"),
    [
        *[("wav", "pcm_s16le", rate) for rate in (22_050, 44_100, 48_000)],
        *[("wav", codec, RATE) for codec in ("pcm_u8", "pcm_s24le", "pcm_s32le", "pcm_f32le")],
        ("flac", "flac", RATE),
        ("aiff", "pcm_s16be", RATE),
        ("mp3", "mp3", 44_100),
        ("ogg", "vorbis", 44_100),
        ("opus", "libopus", 48_000),
        ("webm", "libopus", 48_000),
        *[(suffix, "aac", 44_100) for suffix in ("m4a", "mp4", "mov")],
    ],
)
def test_every_format_gives_the_same_name(enrolled, tmp_path, suffix, codec, rate):
    path = encode(tmp_path / f"clip.{suffix}", CLIP, codec, rate, video=suffix in ("mp4", "mov"))
    assert enrolled.identify(path).speaker == "bob"


def test_sphere_holds_the_same_samples(tmp_path):
    np.testing.assert_allclose(audio.read(write_sphere(tmp_path / "a.sph", CLIP), RATE), CLIP, atol=1e-4)


@pytest.mark.parametrize("gains", [(1, 1), (1, 0), (0, 1), (0, 0, 1, 0, 0, 0), (1,) * 8])
def test_channels_are_mixed(enrolled, tmp_path, gains):
    found = enrolled.identify(write_wav(tmp_path / "a.wav", np.outer(CLIP, gains)))
    assert found.speaker == "bob"
    assert found.score == pytest.approx(enrolled.identify(CLIP, RATE).score, abs=0.02)


def test_tags_need_not_be_utf8(tmp_path):
    content = write_wav(tmp_path / "a.wav", CLIP).read_bytes()
    tag = b"LIST" + struct.pack("<I", 18) + b"INFOINAM" + struct.pack("<I", 6) + b"caf\xe9\0\0"
    (tmp_path / "a.wav").write_bytes(content[:36] + tag + content[36:])
    assert len(audio.read(tmp_path / "a.wav", RATE)) == len(CLIP)


def test_a_rate_that_changes_midway_is_followed(tmp_path):
    parts = [encode(tmp_path / f"{rate}.aac", CLIP, "aac", rate).read_bytes() for rate in (16_000, 44_100)]
    (tmp_path / "joined.aac").write_bytes(b"".join(parts))
    assert len(audio.read(tmp_path / "joined.aac", RATE)) / RATE == pytest.approx(6, abs=0.3)


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile real.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{folder}/real.wav\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch, playlist):
    monkeypatch.chdir(tmp_path)
    write_wav(tmp_path / "real.wav", CLIP)
    (tmp_path / "list.wav").write_text(playlist.format(folder=tmp_path))
    with pytest.raises(BadRecording, match=r"list\.wav: is not audio"):
        audio.read(tmp_path / "list.wav", RATE)


@pytest.mark.parametrize(
    ("samples", "rate", "message"),
    [
        (np.zeros(100), 4_000, "4000 Hz; the limits"),
        (np.zeros(100), 10**6, "1000000 Hz; the limits"),
        (np.zeros((100, 33)), RATE, "33 channels"),
        (np.zeros((2, 100)), RATE, "transpose"),
        (np.full(100, np.nan), RATE, "NaN"),
        (np.broadcast_to(0.0, 13 * 3600 * RATE), RATE, "limit of 12 hours"),
    ],
)
def test_arrays_past_the_limits_are_refused(samples, rate, message):
    with pytest.raises(BadRecording, match=message):
        features(samples, rate)


def test_a_long_file_is_refused_before_any_of_it_is_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr(audio, "MOST_HOURS", 7 / 3600)
    with pytest.raises(BadRecording, match="longer than the limit"):
        next(iter(audio.Stream(write_wav(tmp_path / "a.wav", speak("ann", 8)), RATE)))


def test_a_false_length_in_the_header_does_no_harm(tmp_path):
    content = bytearray(encode(tmp_path / "a.flac", CLIP, "flac").read_bytes())
    content[22:26] = b"\xff" * 4  # the sample count
    (tmp_path / "a.flac").write_bytes(content)
    assert len(audio.read(tmp_path / "a.flac", RATE)) == len(CLIP)


def test_unreadable_files_are_named(tmp_path):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "text.mp3").write_text("not audio")
    for name, message in {
        "empty.wav": "is an empty",
        "text.mp3": "is not audio",
        "no.wav": "cannot be",
    }.items():
        with pytest.raises(BadRecording, match=f"{name}: {message}"):
            features(tmp_path / name)


def test_regrouping_keeps_every_sample():
    pieces = list(audio.regroup(np.array_split(np.arange(104), 7), 20, 5))
    assert [len(piece) for piece in pieces] == [20, 20, 20, 20, 24]
    np.testing.assert_array_equal(np.concatenate(pieces), np.arange(104))


def test_classic_features_agree_with_scipy():
    samples = speak("ann", 8).astype(np.float64)  # taken as 10 kHz, and longer than one chunk
    window = scipy.signal.get_window("hamming", 256, fftbins=False)
    frames = np.array([samples[begin : begin + 256] * window for begin in range(0, len(samples) - 255, 128)])
    edges = 700 * (10 ** (np.linspace(0, 2595 * np.log10(1 + 5000 / 700), 22) / 2595) - 1)
    filters = np.array(
        [np.interp(np.arange(129) * 10_000 / 256, edges[b : b + 3], [0, 1, 0]) for b in range(20)]
    )
    expected = scipy.fft.dct(np.log(np.abs(scipy.fft.rfft(frames)) ** 2 @ filters.T), norm="ortho")[:, 1:13]
    np.testing.assert_allclose(features(samples, 10_000), expected, atol=2e-3)
