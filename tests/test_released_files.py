"""Files that 0.2.0 saved open whole, and give the answers that it gave."""

import json
from pathlib import Path

import numpy as np
import pytest
from speakers.synthesis import RATE, speak

import jaxgmm
from jaxgmm.speakers import Background, Roster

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
