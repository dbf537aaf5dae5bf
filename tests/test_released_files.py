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


def assert_answers_as_released(roster):
    expected, found = ANSWERS["roster"], roster.identify(speak("ann", 3, 10), RATE)
    assert found.speaker == expected["speaker"]
    assert dict(found.scores) == pytest.approx(expected["scores"], rel=1e-2)
    assert found.threshold == pytest.approx(expected["threshold"], rel=1e-2)
    assert {name: roster.speech_seconds(name) for name in roster.names} == expected["seconds"]


def test_a_roster():
    assert_answers_as_released(Roster.load(FOLDER / "roster.safetensors"))


def test_a_background():
    roster = Roster(Background.load(FOLDER / "background.safetensors"))
    roster.enroll_many({name: speak(name, 8) for name in ("ann", "bob")}, RATE)
    assert_answers_as_released(roster)
