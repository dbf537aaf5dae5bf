"""Files that were cut, padded, joined or spoilt, and the less usual containers."""

import os
import struct
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import pytest
from speakers.synthesis import RATE, encode, speak, write_wav

from jaxgmm.speakers import BadRecording, audio
from jaxgmm.speakers.audio import decoding
from jaxgmm.speakers.audio.corpus import AUDIO_SUFFIXES, files_in

CLIP = speak("bob", 8)
COMPRESSED = {
    "mp3": ("mp3", 44_100),
    "aac": ("aac", 44_100),
    "flac": ("flac", RATE),
    "opus": ("libopus", 48_000),
    "ogg": ("vorbis", 44_100),
    "wma": ("wmav2", 44_100),
    "ac3": ("ac3", 48_000),
    "ts": ("mp2", 48_000),
    "flv": ("mp3", 44_100),
}
CODECS = COMPRESSED | {
    "wav": ("pcm_s16le", RATE),
    "aiff": ("pcm_s16be", RATE),
    "caf": ("pcm_s16le", RATE),
    "wv": ("wavpack", RATE),
    "voc": ("pcm_s16le", RATE),
    "m4a": ("aac", RATE),
    "3g2": ("aac", RATE),
    "webm": ("libopus", 48_000),
    "wmv": ("wmav2", 44_100),
    "avi": ("mp3", 44_100),
    "mts": ("ac3", 48_000),
    "mpg": ("mp2", 44_100),
}


def noise(size):
    return np.random.default_rng(0).bytes(size)


def tag(content):
    """ID3 around these bytes, as around a cover picture."""
    return b"ID3\4\0\0" + bytes(len(content) >> shift & 127 for shift in (21, 14, 7, 0)) + content


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return {
        suffix: encode(
            folder / f"a.{suffix}", CLIP, *codec, video=suffix in ("wmv", "avi", "mts")
        ).read_bytes()
        for suffix, codec in CODECS.items()
    }


@pytest.fixture
def read(tmp_path):
    def samples(suffix, content):
        (tmp_path / f"b.{suffix}").write_bytes(content)
        return audio.read(tmp_path / f"b.{suffix}", RATE)

    return samples


@pytest.mark.parametrize("suffix", CODECS)
def test_every_container_is_found_and_gives_the_name(enrolled, whole, tmp_path, suffix):
    (tmp_path / f"a.{suffix.upper()}").write_bytes(whole[suffix])
    assert [found.speaker for found in enrolled.identify_many(tmp_path)] == ["bob"]


@pytest.mark.parametrize("suffix", CODECS)
def test_padding_changes_nothing(whole, read, suffix):
    samples = read(suffix, whole[suffix])
    padded = read(suffix, whole[suffix] + bytes(3 * len(whole[suffix])))
    assert len(padded) / RATE == pytest.approx(8, abs=0.2)
    np.testing.assert_allclose(padded[: 7 * RATE], samples[: 7 * RATE], atol=1e-3)


@pytest.mark.parametrize("suffix", ["mp3", "aac"])
def test_joined_files_may_differ_in_format(whole, read, tmp_path, suffix):
    other = encode(tmp_path / f"other.{suffix}", speak("ann", 3), CODECS[suffix][0], 24_000)
    expected = np.concatenate([read(suffix, whole[suffix]), audio.read(other, RATE)])
    joined = read(suffix, whole[suffix] + other.read_bytes())
    assert len(joined) == pytest.approx(len(expected), abs=2000)
    assert np.std(joined[-2 * RATE :]) == pytest.approx(np.std(expected[-2 * RATE :]), rel=0.05)


def test_tagged_mp3s_that_are_joined_give_all_their_sound(whole, read):
    covered = tag(bytes(5000)) + whole["mp3"]
    assert len(read("mp3", whole["mp3"] + 2 * covered)) == pytest.approx(3 * len(CLIP), abs=RATE // 4)


@pytest.mark.parametrize("suffix", COMPRESSED)
def test_a_file_cut_short_gives_what_is_there(whole, read, suffix):
    samples = read(suffix, whole[suffix][: len(whole[suffix]) * 3 // 10])
    assert 1 <= len(samples) / RATE < 3
    np.testing.assert_allclose(samples[: RATE // 2], read(suffix, whole[suffix])[: RATE // 2], atol=1e-3)


@pytest.mark.parametrize("suffix", COMPRESSED)
@pytest.mark.parametrize("filling", [noise, bytes])
def test_a_hole_is_passed(enrolled, whole, read, suffix, filling):
    def spoilt(begin, end):
        begin, end = (int(share * len(whole[suffix])) for share in (begin, end))
        return whole[suffix][:begin] + filling(end - begin) + whole[suffix][end:]

    samples = read(suffix, spoilt(0.4, 0.45))
    assert 5.5 < len(samples) / RATE < 8 and enrolled.identify(samples, RATE).speaker == "bob"


def test_a_stray_frame_of_another_format_ends_nothing(whole, tmp_path):
    with av.open(encode(tmp_path / "narrow.aac", CLIP, "aac", 8000)) as container:
        stray = bytes(next(container.demux()))
    (tmp_path / "a.aac").write_bytes(whole["aac"] + stray + whole["aac"])
    stream = audio.Stream(tmp_path / "a.aac", RATE)
    assert sum(map(len, stream)) > 16 * RATE


@pytest.mark.parametrize(("code", "dtype", "scale"), [(1, ">i2", 2**15), (1, ">i4", 2**31), (3, ">f4", 1)])
def test_big_endian_wav_is_refused_by_name(read, code, dtype, scale):
    def rifx(extension):
        data, width = (CLIP * scale).astype(dtype).tobytes(), np.dtype(dtype).itemsize
        form = struct.pack(">HHIIHH", code, 1, RATE, RATE * width, width, 8 * width) + extension
        chunks = b"fmt " + struct.pack(">I", len(form)) + form + b"data" + struct.pack(">I", len(data)) + data
        return b"RIFX" + struct.pack(">I", 4 + len(chunks)) + b"WAVE" + chunks

    with pytest.raises(BadRecording, match="big-endian"):
        read("wav", rifx(b""))


def test_garbage_is_refused_under_any_suffix(read):
    for suffix in sorted(AUDIO_SUFFIXES - {".g722", ".g729", ".gsm"}):  # in those, any bytes are valid sound
        for content in (noise(9_000), b"not audio\n" * 300):
            with pytest.raises(BadRecording, match=r"is not audio|is damaged|has no audio"):
                read(suffix[1:], content)


def test_recordings_are_found_by_what_they_hold(whole, tmp_path):
    recordings = {"a": whole["mp3"], "b.2024-05-01": whole["wav"], "c.ts": whole["ts"], "d.wmv": b"broken"}
    others = {
        "e.ts": b"let a = 1;",
        "f.dat": noise(9_000),
        "g.m3u": b"#EXTM3U\na\n",
        "README": b"",
        "h.phn": b"0",
    }
    for name, content in (recordings | others).items():
        (tmp_path / name).write_bytes(content)
    with zipfile.ZipFile(tmp_path / "copy.zip", "w") as archive:
        archive.writestr("a.mp3", whole["mp3"])
    assert [path.name for path in files_in(tmp_path)] == list(recordings)


def test_every_permitted_format_is_one_that_ffmpeg_reads():
    names = decoding.CONTAINER_OPTIONS["format_whitelist"].split(",")
    assert all(av.ContainerFormat(name, "r").is_input for name in names)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_read(tmp_path):
    content = write_wav(tmp_path / "a.wav", CLIP).read_bytes()
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(Path.write_bytes, tmp_path / "pipe", content)
        np.testing.assert_allclose(audio.read(tmp_path / "pipe", RATE), CLIP, atol=1e-4)
