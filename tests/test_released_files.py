"""Files that 0.2.0 saved open whole, and give the answers that it gave."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
from speakers.synthesis import RATE, speak

import jaxgmm
from jaxgmm import storage
from jaxgmm.speakers import Background, Roster, migration

FOLDER = Path(__file__).parent / "data" / "0.2.0"
ANSWERS = json.loads((FOLDER / "answers.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", ["VEV", "VEI", "float64"])
def test_a_model(name):
    model, expected = jaxgmm.load(FOLDER / f"model-{name}.safetensors"), ANSWERS[name]
    assert model.covariance == expected["covariance"]
    assert list(model.columns or []) == (expected["columns"] or [])
    np.testing.assert_allclose(jaxgmm.log_prob(model, expected["rows"]), expected["log_prob"], rtol=1e-5)


def assert_answers_as_released(roster, seconds_apart=0):
    expected, found = ANSWERS["roster"], roster.identify(speak("ann", 3, 10), RATE)
    assert found.speaker == expected["speaker"]
    assert sorted(found.scores, key=found.scores.get) == sorted(
        expected["scores"], key=expected["scores"].get
    )
    assert found.scores["ann"] > found.threshold > found.scores["bob"]
    assert {name: roster.speech_seconds(name) for name in roster.names} == pytest.approx(
        expected["seconds"], abs=seconds_apart
    )


def test_a_roster():
    assert_answers_as_released(Roster.load(FOLDER / "roster.safetensors"))


def test_a_background():
    roster = Roster(Background.load(FOLDER / "background.safetensors"))
    roster.enroll_many({name: speak(name, 8) for name in ("ann", "bob")}, RATE)
    assert_answers_as_released(roster, seconds_apart=0.2)  # the VAD has been trained again


def test_a_ubm_that_was_packaged_gets_its_trained_session_model(tmp_path, monkeypatch):
    """The test's background stands in for the packaged one, which takes 11 MB."""
    before = Background.load(FOLDER / "background.safetensors")
    axes = np.ones((2, len(before.wide.sessions.mean)), np.float32)
    arrays = {name: before.wide.arrays()[name] for name in ("weights", "supervector_mean", "occupancy_mean")}
    arrays |= {"session_axes": axes, **before.wide.sessions.whitening.arrays("occupancy_whitening")}
    packaged = storage.read_file(migration.SESSION_MODELS, "migration", 1)[0]
    assert storage.with_prefix(packaged, "wide.").keys() == arrays.keys()
    checksums = [zlib.crc32(packaged[f"{band}.weights"].tobytes()) for band in ("wide", "telephone")]
    assert checksums == [4008308942, 3163968899]  # of the UBMs that 0.2.0 packaged

    monkeypatch.setattr(migration, "SESSION_MODELS", tmp_path / "models")
    storage.write_file(tmp_path / "models", "migration", 1, {f"wide.{k}": v for k, v in arrays.items()}, {})
    after = Background.load(FOLDER / "background.safetensors")
    np.testing.assert_array_equal(after.wide.sessions.axes, axes)
    assert after.wide.calibration == migration.PACKAGED_CALIBRATIONS[RATE]
    assert after.telephone.calibration == before.telephone.calibration
