"""The contents of older rosters and backgrounds, as those of today's format. Nothing else knows of them.

Formats 1 and 2 have UBMs and nuisance directions, but no session model and no calibration, and no audio to
fit those on. So novelty is the plain distance of the occupancies from the UBM's weights, every trial is as
likely as not to share a session, and the calibration is one that was chosen for that format's packaged UBMs.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import jax
import numpy as np

from jaxgmm import Stats, storage
from jaxgmm.speakers.backend.calibration import Calibration
from jaxgmm.speakers.backend.quantisation import Quantised
from jaxgmm.speakers.backend.scorers import DEFAULT_SCORER
from jaxgmm.speakers.backend.sessions import occupancy_vector
from jaxgmm.speakers.backend.supervectors import DAMPING, supervector
from jaxgmm.speakers.backend.ubm import PACKAGED
from jaxgmm.speakers.features.streams import TELEPHONE

Arrays = dict[str, np.ndarray]
Header = dict[str, Any]

RENAMED = {"slopes": "deltas", "curves": "delta_deltas", "centring": "mean_subtraction"}
FORMAT_1_DEFAULT_SCORER = {"name": "cohort", "options": {"top": 1, "few": 3, "many": 50}}
# By format and by the band's sample rate, for UBMs of 128 components.
# They give the development speakers about the acceptance rates that each format's own release gave them.
CALIBRATIONS = {
    (1, 8_000): Calibration(0.004, 6.8, 0.046, 0.19, 0.05),
    (1, 16_000): Calibration(0.003, 12.3, 0.050, 0.03, 0.05),
    (2, 8_000): Calibration(0.005, 10.0, 0.037, 0.20, 0.05),
    (2, 16_000): Calibration(0.003, 11.2, 0.034, 0.155, 0.05),
}
TYPICAL_NOVELTIES = {1: 0.025, 2: 0.035}
OCCUPANCY_SCALE = 0.5  # which gives their distances about the range that a session model's have
SAMPLING_NOISE = 0.1  # of those, in one second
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
    return upgraded, background | {"scorer": header["scorer"], "people": header["people"]}


def _prefixed(arrays: Arrays, prefix: str) -> Arrays:
    return {prefix + name: array for name, array in arrays.items()}


def _statistics(sums: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both formats keep (V, K, 1 + D): a count, and then first-order statistics in standard deviations."""
    if sums.shape != (*variances.shape[:-1], 1 + variances.shape[-1]):
        raise ValueError("the shapes of its statistics do not fit its UBM")
    return np.maximum(sums[..., 0], 0), sums[..., 1:] * np.sqrt(variances)


def _in_bands(arrays: Arrays, header: Header) -> tuple[Arrays, Header]:
    """A roster of format 1 had one band, with no name."""
    is_narrowband = header["background"]["front_end"]["bandwidth_rate"] == TELEPHONE.bandwidth_rate
    band = "telephone" if is_narrowband else "wide"
    named, people = arrays | _prefixed(storage.with_prefix(arrays, "background."), f"{band}."), []
    for index, entry in enumerate(header["people"]):
        named[f"{index}.{band}"] = sums = arrays[f"{index}.sums"]
        people.append(entry | {"frames": round(float(sums[0, :, 0].sum(dtype=np.float64)))})
    scorer = asdict(DEFAULT_SCORER) if header["scorer"] == FORMAT_1_DEFAULT_SCORER else header["scorer"]
    return named, {"bands": {band: header["background"]}, "scorer": scorer, "people": people}


def _band(arrays: Arrays, settings: Mapping[str, Any], version: int) -> tuple[Arrays, Header]:
    mixtures = jax.device_get(storage.model_from_arrays(arrays, "diag"))
    weights, variances = np.asarray(mixtures.weights), np.asarray(mixtures.variances)
    if version == 1:
        mean, nuisances = (
            np.zeros(variances.size, np.float32),
            _from_eigenchannels(arrays["directions"], weights),
        )
    else:
        offsets = Quantised.restore(arrays, "cohort_offsets").values
        cohort = np.concatenate([arrays["cohort_counts"], offsets], axis=-1)
        vectors = [
            supervector(Stats.of_first_order(mixtures, *_statistics(own, variances))) for own in cohort
        ]
        mean, nuisances = np.mean(vectors, axis=0), Quantised.restore(arrays, "nuisances")

    size = len(occupancy_vector(Stats.of_first_order(mixtures, weights, variances)))
    upgraded = {
        **storage.model_to_arrays(mixtures),
        "transforms": arrays["rotation"],
        "supervector_mean": mean,
        **nuisances.arrays("nuisances"),
        "occupancy_mean": np.zeros(size, np.float32),
        **Quantised.of(OCCUPANCY_SCALE * np.eye(size)).arrays("occupancy_whitening"),
        "session_axes": np.zeros((1, size), np.float32),
    }

    # Chance cosines are larger in a smaller UBM, and chance occupancies nearer to its weights.
    relative_size, rate = mixtures.num_components / 128, settings["front_end"]["bandwidth_rate"]
    calibration = CALIBRATIONS[version, rate]
    streams = [
        {RENAMED.get(key, key): value for key, value in own.items()} for own in settings["front_end"]["views"]
    ]
    return upgraded, {
        "front_end": {"streams": streams, "bandwidth_rate": rate},
        "sampling_noise": SAMPLING_NOISE * relative_size**0.5,
        "typical_novelty": TYPICAL_NOVELTIES[version] * relative_size**0.5,
        "calibration": asdict(replace(calibration, std=calibration.std * relative_size**-0.35)),
    }


def _from_eigenchannels(directions: np.ndarray, weights: np.ndarray) -> Quantised:
    """From (V, K, D, rank) offsets of the means, in standard deviations."""
    in_supervectors = directions * weights[..., None, None] ** (1 - DAMPING)
    basis = np.linalg.qr(in_supervectors.reshape(len(directions), -1, directions.shape[-1])).Q
    return Quantised.of(EIGENCHANNEL_SHARE**0.5 * basis.mT)
