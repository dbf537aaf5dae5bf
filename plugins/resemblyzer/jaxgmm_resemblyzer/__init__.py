"""Resemblyzer's speaker encoder as an embedder for jaxgmm."""

import math
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

import jaxgmm
from jaxgmm.speakers import Embedder

# In the encoder's frames of 10 ms. It was trained on windows of this length, and errs more on longer ones.
WINDOW, LONGEST_HOP = 160, 100

_loading = Lock()


@cache
def _load() -> tuple[Any, Any, ThreadpoolController]:
    """PyTorch takes seconds to import, and jaxgmm loads this module whenever it looks up any plugin."""
    with warnings.catch_warnings(action="ignore"):  # of Resemblyzer's own outdated imports
        from resemblyzer import VoiceEncoder, wav_to_mel_spectrogram

    encoder = VoiceEncoder("cpu", verbose=False).requires_grad_(False)
    return encoder, wav_to_mel_spectrogram, ThreadpoolController()


@dataclass(frozen=True)
class Resemblyzer(Embedder):
    """Resemblyzer's LSTM speaker encoder (Wan and others, 2018), on the CPU."""

    background = Path(__file__).with_name("background.safetensors")

    def embed(self, samples: np.ndarray) -> np.ndarray:
        """The mean of the embeddings of overlapping windows. Unlike Resemblyzer's own, none is padded."""
        with _loading:
            encoder, mel_spectrogram, thread_pools = _load()
        import torch

        frames = mel_spectrogram(samples)
        last = max(len(frames) - WINDOW, 0)
        starts = np.linspace(0, last, math.ceil(last / LONGEST_HOP) + 1).astype(int)
        windows = np.stack([frames[start : start + WINDOW] for start in starts])

        # jaxgmm already makes a call on every core. OpenMP's limit is each thread's own, and PyTorch would
        # overwrite it on a thread's first use.
        torch.get_num_threads()
        with thread_pools.limit(limits=1, user_api="openmp"):
            return encoder(torch.from_numpy(windows)).numpy().mean(0)


@jaxgmm.hookimpl
def register_embedders(register: jaxgmm.Register) -> None:
    register("resemblyzer", Resemblyzer)
