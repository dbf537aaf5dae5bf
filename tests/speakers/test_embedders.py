import json
import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest
from cli.test_commands import run
from speakers.synthesis import ENROLLED, RATE, VOICES, speak, write_wav

import jaxgmm
from jaxgmm.speakers import Background, Embedder, Roster, diarize, evaluate, train_background
from jaxgmm.speakers.audio import augmentation
from jaxgmm.speakers.backend.fusion_training import fusion_weight
from jaxgmm.speakers.embedders import LEVEL, embed_frames
from jaxgmm.speakers.roster import enrolment_set
from jaxgmm.testing import check_embedder

PEOPLE = {name: [speak(name, 8, 0), speak(name, 8, 1)] for name in ENROLLED}
TALK = np.concatenate([speak(name, 6, 10 + take) for take, name in enumerate(["ann", "bob", "ann", "bob"])])


@dataclass(frozen=True)
class Spectrum(Embedder):
    """The long-term average spectrum."""

    size: int = 128

    def embed(self, samples):
        frames = samples[: len(samples) // self.size * self.size].reshape(-1, self.size)
        logs = np.log(np.abs(np.fft.rfft(frames * np.hanning(self.size))).mean(0) + 1e-2)
        return logs - logs.mean()


@pytest.fixture(scope="module", autouse=True)
def registered():
    jaxgmm.speakers.register_embedder("spectrum", Spectrum)
    yield
    del jaxgmm.plugins().embedders["spectrum"]


@pytest.fixture(scope="module")
def fitted(registered, tmp_path_factory):
    """The file of a background that the command fitted."""
    folder = tmp_path_factory.mktemp("fitted")
    for name in VOICES:
        write_wav(folder / "people" / name / "a.wav", speak(name, 8, 50))
    assert (
        "fused with spectrum"
        in run("background", folder / "out", folder / "people", "--embedder", "spectrum").stdout
    )
    return folder / "out"


@pytest.fixture(scope="module")
def fused(fitted):
    roster = Roster(fitted, embedder="spectrum")
    roster.enroll_many(PEOPLE, RATE)
    return roster


def test_only_the_fusion_and_the_calibration_are_fitted(fitted):
    background, packaged = Background.load(fitted), Roster().background
    np.testing.assert_array_equal(background.wide.nap.mean, packaged.wide.nap.mean)
    assert background.wide.calibration != packaged.wide.calibration
    assert Roster(fitted).embedder == "spectrum" and Roster().embedder is None


@pytest.mark.parametrize("band", ["wide", "telephone"])
def test_the_score_is_the_mixtures_plus_the_weighted_cosine(fused, enrolled, band):
    clip = (
        speak("bob", 3, 10)
        if band == "wide"
        else augmentation.transmit(speak("bob", 3, 10), "pcm_mulaw", 8000, 64_000)
    )
    fusion = replace(fused.background.fusion, weights={"wide": 0.3, "telephone": 0.2})
    roster = Roster(replace(fused.background, fusion=fusion))
    roster.enroll_many(PEOPLE, RATE)
    people = enrolment_set(roster)
    sides = np.array(
        [people.extractor.of_chunks([clip]).embeddings[band], people.people["bob"].embeddings[band]]
    )
    one, other = sides / np.linalg.norm(sides, axis=1, keepdims=True) - fusion.means[band]
    cosine = one @ other / np.linalg.norm(one) / np.linalg.norm(other)
    expected = enrolled.identify(clip, RATE).scores["bob"] + fusion.weights[band] * cosine
    assert roster.identify(clip, RATE).scores["bob"] == pytest.approx(expected, abs=1e-5)


def test_a_saved_roster_answers_alike_and_takes_more_speech(fused, tmp_path):
    fused.save(tmp_path / "team")
    loaded = Roster.load(tmp_path / "team")
    for name in [*ENROLLED, "stranger"]:
        found = loaded.identify(speak(name, 3, 10), RATE)
        assert found == fused.identify(speak(name, 3, 10), RATE)
        assert found.speaker == (name if name in ENROLLED else None)
    assert loaded.enroll("ann", speak("ann", 4, 11), RATE).added_seconds > 2


@pytest.mark.parametrize("clusters", [False, True])
def test_diarize_uses_it(fused, enrolled, clusters, tmp_path, monkeypatch):
    fitted = tmp_path / "background"
    assert not fused.background.fusion.clusters
    replace(fused.background, fusion=replace(fused.background.fusion, clusters=clusters)).save(fitted)
    calls, embed = [], Spectrum.embed
    monkeypatch.setattr(Spectrum, "embed", lambda self, samples: calls.append(1) or embed(self, samples))
    monkeypatch.setattr(Spectrum, "background", fitted)
    for roster, embedder in [(fused, None), (enrolled, "spectrum"), (None, "spectrum")]:
        calls.clear()
        names = [turn.speaker for turn in diarize(TALK, roster, rate=RATE, embedder=embedder)]
        assert calls and names == (["ann", "bob"] if roster else ["unknown-1", "unknown-2"]) * 2


@pytest.mark.parametrize("call", [Roster, lambda embedder: diarize(TALK, rate=RATE, embedder=embedder)])
def test_one_without_a_fitted_fusion_is_refused(call):
    with pytest.raises(ValueError, match="jaxgmm background FILE FOLDER --embedder spectrum"):
        call(embedder="spectrum")


def test_other_options_need_their_own_fusion(fitted):
    with pytest.raises(ValueError, match=r"with Spectrum\(size=128\), and not with Spectrum\(size=64\)"):
        Roster(fitted, embedder=Spectrum(64))


def test_a_model_that_has_changed_is_refused_before_anyone_is_enrolled(fused, monkeypatch):
    monkeypatch.setattr(Spectrum, "embed", lambda self, samples: samples[:9])
    with pytest.raises(ValueError, match="now gives 9 numbers, but gave 65"):
        fused.enroll("dee", speak("dee", 4), RATE)
    assert "dee" not in fused


def test_options_that_no_file_can_hold_are_refused_before_training(tmp_path):
    with pytest.raises(ValueError, match="must be numbers or text"):
        train_background(tmp_path / "absent", embedder=Spectrum(tmp_path))


def test_too_few_speakers_to_fit_on_are_refused():
    with pytest.raises(ValueError, match="at least 3 speakers"):
        train_background({"ann": speak("ann", 4), "bob": speak("bob", 4)}, embedder="spectrum", rate=RATE)


def test_a_roster_whose_embedder_is_missing_says_so_and_loses_nothing(fused, tmp_path, monkeypatch):
    path, clip = tmp_path / "team", write_wav(tmp_path / "ann" / "clip.wav", speak("ann", 3, 10))
    fused.save(path)
    with monkeypatch.context() as uninstalled:
        uninstalled.delitem(jaxgmm.plugins().embedders, "spectrum")
        listed = run("list", path)
        assert "Embedder: spectrum" in listed.stdout and "'spectrum' is not installed" in listed.stderr
        for command in [
            ("identify", path, clip),
            ("enroll", path, clip.parent),
            ("diarize", clip, "--roster", path),
        ]:
            assert "'spectrum' is not installed" in run(*command, status=1).stderr
        run("remove", path, "cy")
    assert Roster.load(path).identify(clip) == fused.select(["ann", "bob"]).identify(clip)


def test_the_commands_take_it(fitted, corpus, tmp_path):
    people, options = sorted((corpus / "train").iterdir()), ["--embedder", "spectrum", "--background", fitted]
    assert "embedder spectrum, from this process" in run("plugins").stdout
    run("enroll", tmp_path / "team", people[0], *options)
    run("enroll", tmp_path / "team", people[1], *options[:2])
    assert Roster.load(tmp_path / "team").embedder == "spectrum"
    run("enroll", tmp_path / "plain", people[0])
    for given in (options[:2], options[2:]):
        assert "cannot change" in run("enroll", tmp_path / "plain", people[1], *given, status=2).stderr
    assert "unknown-2" in run("diarize", write_wav(tmp_path / "talk.wav", TALK), *options).stdout
    result = json.loads(run("evaluate", corpus, "--json", *options).stdout)
    assert (result["trainer"], result["error_percent"]) == ("given+spectrum", 0)


def test_the_classic_recipe_refuses_it(corpus):
    with pytest.raises(ValueError, match="adapted recipe"):
        evaluate(corpus, recipe="classic", embedder="spectrum")


@pytest.mark.parametrize(("gain", "weight"), [(0, 0), (-1, 0), (2, 2 / 3), (300, 1)])
def test_the_weight_is_the_likelihood_ratio_s(gain, weight):
    random, is_target = np.random.default_rng(0), np.arange(100_000) % 2 == 0
    scores, cosines = random.normal(size=(2, len(is_target))) + np.outer([3, gain], is_target)
    assert 10 * fusion_weight(scores, 10 * cosines, is_target) == pytest.approx(weight, abs=0.03)


@pytest.mark.parametrize(("frames", "length"), [([0], 1600), ([50, 51, 200], 35 * 160)])
def test_it_is_given_only_the_speech_at_one_level(frames, length, monkeypatch):
    given = []
    monkeypatch.setattr(Spectrum, "embed", lambda self, samples: given.append(samples) or [3, 4])
    np.testing.assert_allclose(embed_frames(Spectrum(), 1e4 * speak("ann", 3), np.array(frames)), [0.6, 0.8])
    assert (given[0].shape, given[0].dtype) == ((length,), np.float32)
    assert given[0].std() == pytest.approx(LEVEL)


@pytest.mark.parametrize(
    ("embed", "clause"),
    [
        (lambda x: x[::100], "one length"),
        (lambda x: x[None, :9], "one length"),
        (lambda x: [np.nan, 1], "finite"),
        (lambda x: np.multiply(x, 2, out=x)[:9], "unchanged"),
        (lambda x: np.random.default_rng().normal(size=9), "same vector again"),
        (lambda x: [1, 2], "different directions"),
    ],
)
def test_the_contract_check(embed, clause, monkeypatch):
    check_embedder("spectrum")
    monkeypatch.setattr(Spectrum, "embed", staticmethod(embed))
    with pytest.raises(AssertionError, match=clause):
        check_embedder("spectrum")


def test_the_resemblyzer_plugin_brings_its_fusion_and_imports_no_pytorch_until_it_embeds(request):
    script = """
import sys, jaxgmm, jaxgmm_resemblyzer
if 'resemblyzer' not in jaxgmm.plugins().embedders:
    jaxgmm_resemblyzer.register_embedders(jaxgmm.speakers.register_embedder)
print(jaxgmm.speakers.Roster(embedder="resemblyzer").embedder, "torch" in sys.modules)
"""
    folder = request.config.rootpath / "plugins" / "resemblyzer"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, capture_output=True, text=True, check=True
    )
    assert done.stdout.split() == ["resemblyzer", "False"]
