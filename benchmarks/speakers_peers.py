"""jaxgmm's speaker jobs written with other libraries, for speakers_speed.py to time. They import no JAX.

python benchmarks/speakers_peers.py sklearn CORPUS COMPONENTS TRAINER...
python benchmarks/speakers_peers.py resemblyzer CORPUS
"""

import sys
from pathlib import Path

import numpy as np


def recordings(folder):
    return {own.name: sorted(own.rglob("*.*")) for own in sorted(Path(folder).iterdir()) if own.is_dir()}


def mel_filters():
    edges = 700 * np.expm1(np.linspace(0, np.log1p(5000 / 700), 22))
    hertz = np.fft.rfftfreq(256, 1e-4)
    return np.stack([np.interp(hertz, edges[band : band + 3], [0, 1, 0]) for band in range(20)], axis=1)


def cepstra(path, filters):
    import av
    from scipy.fft import dct, rfft

    with av.open(str(path)) as container:
        resampler = av.AudioResampler("flt", "mono", 10_000, frame_size=2**16)
        frames = [out for frame in (*container.decode(audio=0), None) for out in resampler.resample(frame)]
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    windows = np.lib.stride_tricks.sliding_window_view(samples, 256)[::128] * np.hamming(256).astype(
        "float32"
    )
    return dct(np.log(np.abs(rfft(windows)) ** 2 @ filters + 1e-12), norm="ortho")[:, 1:13]


def fit_speaker(x, components, trainer):
    """scikit-learn has no common axes. The cheapest stand-in is to turn the axes once, and fit again."""
    from sklearn.mixture import GaussianMixture

    model, axes = (
        GaussianMixture(components, covariance_type="diag", random_state=0).fit(x),
        np.eye(12, dtype="float32"),
    )
    if trainer == "common-axes":
        axes = np.linalg.eigh(x.T @ x / len(x) - (model.weights_ * model.means_.T) @ model.means_)[1]
        model.fit(x @ axes)
    return model, axes


def with_sklearn(corpus, components, *trainers):
    filters = mel_filters().astype("float32")
    train, test = (
        {
            name: [cepstra(path, filters) for path in own]
            for name, own in recordings(f"{corpus}/{part}").items()
        }
        for part in ("train", "test")
    )
    clips = [clip for own in test.values() for clip in own]
    truth = [list(train).index(name) for name, own in test.items() for _ in own]
    frames, starts = np.concatenate(clips), np.cumsum([0, *map(len, clips[:-1])])
    for trainer in trainers:
        fits = [fit_speaker(np.concatenate(own), int(components), trainer) for own in train.values()]
        scores = [np.add.reduceat(model.score_samples(frames @ axes), starts) for model, axes in fits]
        print(f"{trainer}: {100 * np.mean(np.argmax(scores, axis=0) != truth):.1f}% errors")


def with_resemblyzer(corpus):
    from resemblyzer import VoiceEncoder, preprocess_wav

    encoder, train, test = (
        VoiceEncoder("cpu", verbose=False),
        recordings(f"{corpus}/train"),
        recordings(f"{corpus}/test"),
    )
    voices = np.array(
        [encoder.embed_speaker([preprocess_wav(path) for path in own]) for own in train.values()]
    )
    wrong = [
        list(train)[np.argmax(voices @ encoder.embed_utterance(preprocess_wav(path)))] != name
        for name, own in test.items()
        for path in own
    ]
    print(f"{100 * np.mean(wrong):.1f}% errors")


if __name__ == "__main__":
    {"sklearn": with_sklearn, "resemblyzer": with_resemblyzer}[sys.argv[1]](*sys.argv[2:])
