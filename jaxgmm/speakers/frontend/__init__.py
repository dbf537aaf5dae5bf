"""From samples to frames: spectra, speech detection, bandwidth and features."""
