"""The contents of older rosters and backgrounds, as those of today's format. Nothing else knows of them.

Formats 1 and 2 have UBMs and nuisance directions, but no session model and no calibration, and no audio to
fit those on. So their session model gives only a distance, and their calibration is a fixed one.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import jax
import numpy as np

from jaxgmm import GMM, Stats, storage
from jaxgmm.speakers.backend.calibration import Calibration
from jaxgmm.speakers.backend.choices import DEFAULT_SCORER
from jaxgmm.speakers.backend.quantisation import Quantised
from jaxgmm.speakers.backend.sessions import occupancy_vector
from jaxgmm.speakers.backend.supervectors import DAMPING, supervector
from jaxgmm.speakers.backend.ubm import PACKAGED
from jaxgmm.speakers.features.noise import HIGHEST_SNR_DB

Arrays = dict[str, np.ndarray]
Header = dict[str, Any]

RENAMED = {"slopes": "deltas", "curves": "delta_deltas", "centring": "mean_subtraction"}
FORMAT_1_DEFAULT_SCORER = {"name": "cohort", "options": {"top": 1, "few": 3, "many": 50}}
_NOISE = {"steady_noise": 1.2, "transients": 6.3, "noise_std": 0.04}  # today's, at these scores' wider spread
# By format and by the band's sample rate, for the packaged UBMs. They were fitted so that rosters of the
# development speakers accept about as many targets and impostors as in the release that saved them.
CALIBRATIONS = {
    (1, 8_000): Calibration(0.016, 0.98, std=0.016, channel_std=0.021, saturation=0.02, skew=0.15, **_NOISE),
    (1, 16_000): Calibration(0.014, 1.22, std=0.045, channel_std=0.013, saturation=0.031, **_NOISE),
    (2, 8_000): Calibration(-0.006, 2.6, std=0.019, channel_std=0.033, saturation=0.02, skew=0.046, **_NOISE),
    (2, 16_000): Calibration(
        -0.008, 3.2, std=0.021, channel_std=0.022, saturation=0.02, skew=0.037, **_NOISE
    ),
}
PACKAGED_COMPONENTS = 128
# Impostors score higher, and vary more, under a smaller UBM. By format, these are what a UBM of an eighth the
# size adds to their mean and to their deviation, fitted likewise on backgrounds of 16 to 64 components.
SMALL_UBM_EFFECTS = {1: (0.055, 0.044), 2: (0.04, 0.035)}
EIGENCHANNEL_SHARE = 0.85  # taken out along each of format 1's directions


def upgraded_background(arrays: Arrays, header: Header, version: int) -> tuple[Arrays, Header]:
    if version > 2:
        return arrays, header
    upgraded: Arrays = {}
    bands = {}
    for name, settings in header.items():
        own, bands[name] = _band(storage.with_prefix(arrays, f"{name}."), settings, version)
        upgraded |= _prefixed(own, f"{name}.")
    return upgraded, {"bands": bands, "calibrated_scorer": asdict(DEFAULT_SCORER)}


def upgraded_roster(arrays: Arrays, header: Header, version: int) -> tuple[Arrays, Header]:
    if version > 2:
        return arrays, header
    if version == 1:
        arrays, header = _in_bands(arrays, header)
    upgraded, background = upgraded_background(arrays, header["bands"], version)
    if "telephone" not in background["bands"]:  # for speech that is added
        packaged, packaged_header = storage.read_file(PACKAGED, "background", 3)
        upgraded |= _prefixed(storage.with_prefix(packaged, "telephone."), "telephone.")
        background["bands"]["telephone"] = packaged_header["bands"]["telephone"]

    for index in range(len(header["people"])):
        own = storage.with_prefix(arrays, f"{index}.")
        upgraded |= {f"{index}.{name}": own[name] for name in ("excerpts", "extents") if name in own}
        for band in own.keys() & header["bands"].keys():
            counts, first = _statistics(own[band], arrays[f"{band}.variances"])
            upgraded |= {f"{index}.{band}.counts": counts, f"{index}.{band}.first": first}
    people = [entry | {"snr_db": -entry.get("noise_db", -HIGHEST_SNR_DB)} for entry in header["people"]]
    return upgraded, background | {"scorer": header["scorer"], "people": people}


def _prefixed(arrays: Arrays, prefix: str) -> Arrays:
    return {prefix + name: array for name, array in arrays.items()}


def _statistics(sums: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both formats keep (V, K, 1 + D): a count, and then first-order statistics in standard deviations."""
    if sums.shape != (*variances.shape[:-1], 1 + variances.shape[-1]):
        raise ValueError("the shapes of its statistics do not fit its UBM")
    return np.maximum(sums[..., 0], 0), sums[..., 1:] * np.sqrt(variances)


def _in_bands(arrays: Arrays, header: Header) -> tuple[Arrays, Header]:
    """A roster of format 1 had one band, with no name."""
    is_narrowband = header["background"]["front_end"]["bandwidth_rate"] == 8_000
    band = "telephone" if is_narrowband else "wide"
    named, people = arrays | _prefixed(storage.with_prefix(arrays, "background."), f"{band}."), []
    for index, entry in enumerate(header["people"]):
        named[f"{index}.{band}"] = sums = arrays[f"{index}.sums"]
        people.append(entry | {"frames": round(float(sums[0, :, 0].sum(dtype=np.float64)))})
    scorer = asdict(DEFAULT_SCORER) if header["scorer"] == FORMAT_1_DEFAULT_SCORER else header["scorer"]
    return named, {"bands": {band: header["background"]}, "scorer": scorer, "people": people}


def _band(arrays: Arrays, settings: Mapping[str, Any], version: int) -> tuple[Arrays, Header]:
    mixtures = jax.device_get(storage.model_from_arrays(arrays, "diag"))
    back_end = _back_end_of_format_1 if version == 1 else _back_end_of_format_2
    upgraded = {
        **storage.model_to_arrays(mixtures),
        "transforms": arrays["rotation"],
        **back_end(arrays, mixtures),
    }
    upgraded["session_axes"] = np.zeros_like(upgraded["occupancy_mean"])[None]

    rate = settings["front_end"]["bandwidth_rate"]
    streams = [
        {RENAMED.get(key, key): value for key, value in own.items()} for own in settings["front_end"]["views"]
    ]
    return upgraded, {
        "front_end": {"streams": streams, "bandwidth_rate": rate},
        "calibration": asdict(_calibration(version, rate, mixtures.num_components)),
    }


def _calibration(version: int, rate: int, components: int) -> Calibration:
    packaged, (mean_effect, std_effect) = CALIBRATIONS[version, rate], SMALL_UBM_EFFECTS[version]
    smallness = float(np.clip((PACKAGED_COMPONENTS / components) ** (1 / 3) - 1, 0, 1))  # as far as fitted
    return replace(
        packaged,
        baseline=packaged.baseline + smallness * mean_effect,
        std=packaged.std + smallness * std_effect,
    )


def _back_end_of_format_1(arrays: Arrays, mixtures: GMM) -> Arrays:
    """Its eigenchannels are (V, K, D, rank) offsets of the means, in standard deviations."""
    weights, means = np.asarray(mixtures.weights), np.asarray(mixtures.means)
    directions = arrays["directions"] * weights[..., None, None] ** (1 - DAMPING)
    basis = np.linalg.qr(directions.reshape(len(weights), -1, directions.shape[-1])).Q
    size = len(occupancy_vector(Stats.of_first_order(mixtures, weights, means)))
    return {
        "supervector_mean": np.zeros(means.size, np.float32),
        **Quantised.of(EIGENCHANNEL_SHARE**0.5 * basis.mT).arrays("nuisances"),
        "occupancy_mean": np.zeros(size, np.float32),
        **Quantised.of(np.eye(size)).arrays("occupancy_whitening"),
    }


def _back_end_of_format_2(arrays: Arrays, mixtures: GMM) -> Arrays:
    """Its T-norm cohort gives the means, and the directions in which speakers' occupancies differ most."""
    offsets = Quantised.restore(arrays, "cohort_offsets").values
    cohort = [
        Stats.of_first_order(mixtures, *_statistics(own, np.asarray(mixtures.variances)))
        for own in np.concatenate([arrays["cohort_counts"], offsets], axis=-1)
    ]
    occupancies = np.stack([occupancy_vector(own) for own in cohort])
    mean = occupancies.mean(0)
    axes = np.linalg.svd(occupancies - mean, full_matrices=False).Vh[: len(cohort) // 5]
    return {
        "supervector_mean": np.mean([supervector(own) for own in cohort], axis=0),
        **Quantised.restore(arrays, "nuisances").arrays("nuisances"),
        "occupancy_mean": mean,
        **Quantised.of(np.eye(len(mean)) - axes.T @ axes).arrays("occupancy_whitening"),
    }
