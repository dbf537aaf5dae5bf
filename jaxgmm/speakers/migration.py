"""The contents of older rosters and backgrounds, as those of today's format. Nothing else knows of them.

Formats 1 and 2 have UBMs and nuisance directions, but no session model and no calibration, and no audio to
fit those on. For the UBMs that 0.2.0 packaged, ``scripts/train_migration.py`` has trained session models and
mean supervectors. Any others get a session model that gives only a distance. Each calibration is a fixed one.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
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

SESSION_MODELS = PACKAGED.with_name("format-2-sessions.safetensors")
RENAMED = {"slopes": "deltas", "curves": "delta_deltas", "centring": "mean_subtraction"}
FORMAT_1_DEFAULT_SCORER = {"name": "cohort", "options": {"top": 1, "few": 3, "many": 50}}
# Each calibration is for a band's sample rate, and begins with the baseline. The terms for noise are about
# what ``impostor_trials`` fits under such UBMs. The others are from a numerical search, for rosters of the
# development speakers to accept as many targets as in the release that saved them, and no more impostors: see
# ``benchmarks/speakers_releases.py --half odd``. The first was also made to name the tests' telephone roster
# as 0.1.0 did.
_any_ubm = partial(Calibration, steady_noise=1.0, transients=4.5, noise_std=0.04)
CALIBRATIONS = {  # by format too
    (1, 8_000): _any_ubm(0.0623, channel=1.01, std=0.0107, channel_std=0.0014, saturation=0.025, skew=0.55),
    (1, 16_000): _any_ubm(-0.0015, channel=1.6, std=0.05, channel_std=0.004, saturation=0.04, skew=0.08),
    (2, 8_000): _any_ubm(-0.005, channel=4.1, std=0.021, channel_std=0.036, saturation=0.03, skew=0.1),
    (2, 16_000): _any_ubm(-0.013, channel=4.2, std=0.017, channel_std=0.036, saturation=0.03, skew=0.1),
}
_packaged_ubm = partial(
    Calibration, steady_noise=0.92, transients=4.2, noise_std=0.02, saturation=0.036, skew=0.1
)
PACKAGED_CALIBRATIONS = {
    8_000: _packaged_ubm(-0.0087, channel=3.65, std=0.02, channel_std=0.062),
    16_000: _packaged_ubm(-0.006, channel=4.77, std=0.021, channel_std=0.039),
}
# Impostors score higher, and vary more, under a smaller UBM. These are what one of an eighth the usual size
# adds to their mean and to their deviation.
USUAL_COMPONENTS = 128
SMALL_UBM_EFFECTS = {
    (1, 8_000): (0.015, 0.02),
    (1, 16_000): (0.03, 0.045),
    (2, 8_000): (0.03, 0.03),
    (2, 16_000): (0.045, 0.04),
}


def upgraded_background(arrays: Arrays, header: Header, version: int) -> tuple[Arrays, Header]:
    if version > 2:
        return arrays, header
    upgraded: Arrays = {}
    bands = {}
    session_models = storage.read_file(SESSION_MODELS, "migration", 1)[0]
    for name, settings in header.items():
        saved, session_model = (storage.with_prefix(own, f"{name}.") for own in (arrays, session_models))
        own, bands[name] = _band(saved, settings, version, session_model)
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


def _band(
    arrays: Arrays, settings: Mapping[str, Any], version: int, session_model: Arrays
) -> tuple[Arrays, Header]:
    """The packaged ``session_model`` is used if it was trained under this UBM, as its weights tell."""
    mixtures = jax.device_get(storage.model_from_arrays(arrays, "diag"))
    rate = settings["front_end"]["bandwidth_rate"]
    if np.array_equal(mixtures.weights, session_model.get("weights", [])):
        back_end = session_model | Quantised.restore(arrays, "nuisances").arrays("nuisances")
        calibration = PACKAGED_CALIBRATIONS[rate]
    else:
        back_end = (_back_end_of_format_1 if version == 1 else _back_end_of_format_2)(arrays, mixtures)
        back_end["session_axes"] = np.zeros_like(back_end["occupancy_mean"])[None]
        calibration = _calibration(version, rate, mixtures.num_components)

    streams = [
        {RENAMED.get(key, key): value for key, value in own.items()} for own in settings["front_end"]["views"]
    ]
    upgraded = {**back_end, **storage.model_to_arrays(mixtures), "transforms": arrays["rotation"]}
    front_end = {"streams": streams, "bandwidth_rate": rate}
    return upgraded, {"front_end": front_end, "calibration": asdict(calibration)}


def _calibration(version: int, rate: int, components: int) -> Calibration:
    calibration, (mean_effect, std_effect) = CALIBRATIONS[version, rate], SMALL_UBM_EFFECTS[version, rate]
    # From 0 at the usual size to 1 at an eighth of it, which is as far as the effects were fitted.
    weight = float(np.clip((USUAL_COMPONENTS / components) ** (1 / 3) - 1, 0, 1))
    return replace(
        calibration,
        baseline=calibration.baseline + weight * mean_effect,
        std=calibration.std + weight * std_effect,
    )


def _back_end_of_format_1(arrays: Arrays, mixtures: GMM) -> Arrays:
    """Its eigenchannels, (V, K, D, rank) offsets of the means in standard deviations, are projected out."""
    weights, means = np.asarray(mixtures.weights), np.asarray(mixtures.means)
    directions = arrays["directions"] * weights[..., None, None] ** (1 - DAMPING)
    basis = np.linalg.qr(directions.reshape(len(weights), -1, directions.shape[-1])).Q
    size = len(occupancy_vector(Stats.of_first_order(mixtures, weights, means)))
    return {
        "supervector_mean": np.zeros(means.size, np.float32),
        **Quantised.of(basis.mT).arrays("nuisances"),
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
