import csv
import io
import shutil
from statistics import NormalDist

import numpy as np
import pytest
from speakers.synthesis import ENROLLED, RATE, speak, write_wav

from jaxgmm.speakers import BadRecordings, Evaluation, Roster, evaluate, write_trials
from jaxgmm.speakers.audio.corpus import find_corpus, japanese_vowels
from jaxgmm.speakers.evaluation.charts import plot_evaluations
from jaxgmm.speakers.evaluation.metrics import equal_error_rate, least_detection_cost


def clusters(seed):
    random = np.random.default_rng(seed)
    return {
        name: [random.normal(3 * index, 1, (100, 2)) for _ in range(2)] for index, name in enumerate("ab")
    }


def test_the_bundled_vowels_are_whole():
    vowels = japanese_vowels()
    parts = [[clip for own in part.values() for clip in own] for part in (vowels.train, vowels.test)]
    assert [(len(clips), *np.concatenate(clips).shape) for clips in parts] == [
        (270, 4274, 12),
        (370, 5687, 12),
    ]


def test_each_paper_errs_on_at_most_3_percent_of_the_vowels():
    runs = [evaluate(seed=seed) for seed in range(5)]
    assert [(r.trainer, r.components) for r in runs[0]] == [("em", 4), ("common-axes", 4), ("genetic", 4)]
    assert np.mean([[result.error_percent for result in run] for run in runs], axis=0).max() <= 3


def test_the_adapted_recipe_measures_what_a_roster_does(corpus):
    (result,), roster = evaluate(corpus), Roster()
    roster.enroll_many({name: corpus / "train" / name for name in ENROLLED})
    expected = list(roster.identify(corpus / "test/ann/0.wav").scores.values())
    np.testing.assert_allclose(result.scores[0], expected, atol=1e-5)
    figures = [result.error_percent, result.enrolled_named_percent, result.strangers_accepted_percent]
    assert (result.recipe, figures) == ("adapted", [0, 100, 0])


@pytest.mark.parametrize("options", [{"trainers": "em", "components": 2}, {}])
def test_lengths_cut_the_speech(corpus, options):
    results = evaluate(corpus, train_seconds=[3, None], test_seconds=[1.4, None], **options)
    assert [(r.train_seconds, len(r.truth)) for r in results] == [(3, 12), (3, 6), (None, 12), (None, 6)]
    assert not np.allclose(results[0].scores, results[2].scores)
    with pytest.raises(ValueError, match="no speaker has 60 s"):
        evaluate(corpus, test_seconds=60, **options)


def test_feature_files_equal_arrays_and_bad_ones_are_named(tmp_path):
    for seed, part in enumerate(("train", "test")):
        for name, arrays in clusters(seed).items():
            (tmp_path / part / name).mkdir(parents=True)
            for index, array in enumerate(arrays):
                np.save(tmp_path / part / name / f"{index}.npy", array)
    options = {"trainers": "em", "components": 1}
    np.testing.assert_array_equal(
        evaluate(tmp_path, **options)[0].scores, evaluate(clusters(0), clusters(1), **options)[0].scores
    )
    bad = {
        "row 1 is NaN": [[0, 0], [np.nan, 0]],
        "has 3 columns": np.ones((4, 3)),
        "must be": np.ones(4),
        "is not": [{}],
    }
    for message, array in bad.items():
        np.save(tmp_path / "test/b/bad.npy", array)
        with pytest.raises(ValueError, match=rf"bad\.npy: {message}"):
            evaluate(tmp_path, **options)


def test_speakers_without_enough_training_are_named():
    with pytest.raises(ValueError, match="no training speech for the test speakers c"):
        evaluate(clusters(0), {"c": clusters(1)["a"]})
    with pytest.raises(ValueError, match="speaker a has 200 training frames, too few for 256"):
        evaluate(clusters(0), clusters(1), components=256)


def test_a_corpus_with_no_split_is_split_by_file(corpus, tmp_path):
    shutil.copytree(corpus / "train", tmp_path, dirs_exist_ok=True)
    found = find_corpus(tmp_path)
    assert (found.train["ann"], found.test["ann"]) == ([tmp_path / "ann/0.wav"], [tmp_path / "ann/1.wav"])


RECIPES = [{"trainers": "em", "components": 2}, {}]


def write_nested(root, folders, parts=("train", "test")):
    """``folders`` gives the voice in each."""
    for take, (folder, voice) in enumerate(folders.items()):
        for part, seconds in zip(parts, (8, 3), strict=True):
            write_wav(root / part / folder / "0.wav", speak(voice, seconds, take + 10 * (seconds == 3)))
    return root


@pytest.mark.parametrize("options", RECIPES)
@pytest.mark.parametrize(
    "folders",
    [
        {"north/ann": "ann", "north/bob": "bob", "south/cy": "cy", "south/dee": "dee"},
        {"f/1": "ann", "f/2": "dee", "m/3": "bob", "m/4": "cy"},
        {"wav/a/take": "ann", "wav/b/take": "bob"},
    ],
)
def test_groups_are_not_taken_for_speakers(tmp_path, folders, options):
    write_nested(tmp_path, folders)
    for given in ([tmp_path], [tmp_path / "train", tmp_path / "test"]):
        with pytest.raises(ValueError, match=r"one speaker or a group.*sound like different people"):
            evaluate(*given, **options)


def test_a_speaker_depth_settles_it(tmp_path):
    write_nested(tmp_path, {"north/1": "ann", "north/2": "bob", "south/1": "cy"})
    (result,) = evaluate(tmp_path, speaker_depth=2)
    assert (result.names, result.error_percent) == (["north/1", "north/2", "south/1"], 0)
    assert evaluate(tmp_path, speaker_depth=1)[0].names == ["north", "south"]
    with pytest.raises(ValueError, match=r"belongs to no speaker.*3 folders down"):
        evaluate(tmp_path, speaker_depth=3)


def test_chapters_are_one_speaker(tmp_path):
    write_nested(tmp_path, {"ann/12": "ann", "ann/34": "ann", "bob/56": "bob", "bob/78": "bob"})
    (result,) = evaluate(tmp_path)
    assert (result.names, len(result.truth), result.error_percent) == (["ann", "bob"], 4, 0)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (("training", "testing"), "testing and training might be speakers or parts"),
        (("Enrol", "eval_set"), "might be speakers or parts"),
        (("Lernen", "Probe"), "one speaker or a group"),
    ],
)
def test_parts_are_not_taken_for_speakers(tmp_path, parts, message):
    with pytest.raises(ValueError, match=message):
        evaluate(write_nested(tmp_path, {name: name for name in ENROLLED}, parts))


def test_groups_of_features_are_told_by_their_names(tmp_path):
    for seed, part in enumerate(("train", "test")):
        for name, arrays in clusters(seed).items():
            (tmp_path / part / "north" / name).mkdir(parents=True)
            np.save(tmp_path / part / "north" / name / "0.npy", arrays[0])
    with pytest.raises(ValueError, match="north might be one speaker or a group"):
        evaluate(tmp_path, components=1)


@pytest.mark.parametrize("options", RECIPES)
@pytest.mark.parametrize("lengths", [{}, {"train_seconds": 3, "test_seconds": 1.4}])
def test_short_clips_are_reported_and_change_no_figure(corpus, tmp_path, options, lengths):
    shutil.copytree(corpus, tmp_path, dirs_exist_ok=True)
    samples = {"train/ann/-.wav": 1120, "train/bob/-.wav": 0, "test/cy/-.wav": 1120}
    short = [str(write_wav(tmp_path / name, speak("ann", 3)[:count])) for name, count in samples.items()]
    (clean,), (result,) = (evaluate(folder, **options, **lengths) for folder in (corpus, tmp_path))
    np.testing.assert_array_equal(result.scores, clean.scores)
    assert [entry["file"] for entry in result.summary()["skipped"]] == short
    assert result.skipped[0].reason.startswith("has 0.07 s of sound") and not clean.skipped


def test_silence_is_left_out_of_training_but_is_an_error_as_a_test(corpus, tmp_path):
    shutil.copytree(corpus, tmp_path, dirs_exist_ok=True)
    silent = [write_wav(tmp_path / part / "ann/silent.wav", np.zeros(16_000)) for part in ("train", "test")]
    (result,) = evaluate(tmp_path)
    assert [error.name for error in result.skipped] == [str(silent[0])]
    assert result.error_percent == pytest.approx(100 / 7)


@pytest.mark.parametrize("options", RECIPES)
def test_no_speaker_and_no_unreadable_file_is_left_out(corpus, tmp_path, options):
    shutil.copytree(corpus, tmp_path, dirs_exist_ok=True)
    write_wav(tmp_path / "train/dee/0.wav", speak("dee", 3)[:1120])
    with pytest.raises(ValueError, match="dee"):
        evaluate(tmp_path, **options)
    (tmp_path / "train/dee/0.wav").write_text("not audio")
    with pytest.raises(BadRecordings, match=r"0\.wav: is not audio"):
        evaluate(tmp_path, **options)


def test_the_equal_error_rate_of_two_gaussians():
    scores = np.array([NormalDist().inv_cdf(p) for p in np.linspace(0.0005, 0.9995, 1000)])
    assert equal_error_rate(scores + 2, scores) == pytest.approx(NormalDist().cdf(-1), abs=2e-3)
    assert (equal_error_rate(scores + 9, scores), equal_error_rate(np.ones(3), np.ones(5))) == (0, 0.5)


def test_an_unscored_clip_is_an_error_and_names_stay_text(tmp_path):
    scores = np.array([[1, 0], [1, 0], [-np.inf, -np.inf]])
    result = Evaluation("adapted", "$\\x$", 1, None, None, ["$\\a$", "b"], np.array([0, 1, 0]), scores)
    assert (round(result.error_percent), result.most_confused()) == (67, [("b", "$\\a$", 1)])
    figure = plot_evaluations([result])
    figure.savefig(tmp_path / "plot.png")  # would raise on taking the names for mathematics
    assert figure.axes[1].get_yticklabels()[0].get_text() == "$\\a$"


def test_the_least_detection_cost_is_the_least_over_every_threshold():
    random = np.random.default_rng(0)
    targets, impostors = random.normal(3, 1, 200).round(1), random.normal(size=3000).round(1)
    costs = [0.01 * np.mean(targets < t) + 0.99 * np.mean(impostors >= t) for t in [*targets, np.inf]]
    assert least_detection_cost(targets, impostors) == pytest.approx(min(costs) / 0.01)
    assert least_detection_cost(impostors, targets + 9) == 1


@pytest.mark.parametrize("options", [{}, {"components": 2, "trainers": "em"}])
def test_the_trials_give_the_figures_and_names_stay_text(options):
    names = {"=ann,1": "ann", 'b"ob': "bob"}
    train, test = (
        {name: [speak(voice, 3, take) for take in takes] for name, voice in names.items()}
        for takes in ([0], [10, 11])
    )
    (result,) = evaluate(train, test, {"eve": [speak("stranger", 3)]}, rate=RATE, **options)
    write_trials([result], file := io.StringIO(newline=""))
    rows = list(csv.DictReader(io.StringIO(file.getvalue(), newline="")))
    assert {row["model"] for row in rows} == {"'=ann,1", 'b"ob'}
    assert len({row["clip"] for row in rows}) == len(rows) / 2 == 5
    scores = [
        np.array([float(r["score"]) for r in rows if (r["target"], r["stranger"]) == (t, "0")]) for t in "10"
    ]
    np.testing.assert_array_equal(np.concatenate(scores), np.concatenate(result.trials))


@pytest.mark.parametrize("speakers", [1, 2, 5])
def test_the_classic_recipe_sets_its_threshold_on_the_strangers(speakers):
    vowels = japanese_vowels()
    names = list(vowels.train)
    train, test = ({name: part[name] for name in names[:speakers]} for part in (vowels.train, vowels.test))
    (closed,) = evaluate(train, test, trainers="em", components=4)
    (result,) = evaluate(
        train, test, {name: vowels.test[name] for name in names[5:]}, trainers="em", components=4
    )
    assert closed.enrolled_named_percent is None and closed.error_percent == result.error_percent
    assert 4 < result.strangers_accepted_percent <= 5 and result.enrolled_named_percent > 60
