"""From samples to frames: spectra, voice activity detection (VAD), bandwidth, noise level and MFCCs."""
