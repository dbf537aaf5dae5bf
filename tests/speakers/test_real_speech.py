from collections import Counter
from contextlib import suppress
from functools import cache
from itertools import cycle, permutations, zip_longest
from pathlib import Path

import numpy as np
import pytest
import scipy.signal
from speakers.synthesis import RATE, answers, encode, extracted, write_wav

from jaxgmm.display import quiet
from jaxgmm.speakers import BadRecordings, Roster, audio, diarize, enrolment_check, evaluate, train_background
from jaxgmm.speakers.audio import augmentation
from jaxgmm.speakers.audio.corpus import files_in, find_corpus
from jaxgmm.speakers.backend.speech import why_too_little
from jaxgmm.speakers.backend.supervectors import unit
from jaxgmm.speakers.enrolment_set import EnrolmentSet
from jaxgmm.speakers.evaluation.classic import load_frames
from jaxgmm.speakers.extraction import Extractor
from jaxgmm.speakers.roster import enrolment_set


@cache
def prepared(folder):
    """Everyone enrolled, and arrays of each test clip's speaker, file and speech."""
    corpus, roster = find_corpus(folder), Roster()
    roster.enroll_many(corpus.train)
    clips = [(name, file, extracted(roster, file)) for name, own in corpus.test.items() for file in own]
    return roster, *map(np.array, zip(*clips, strict=True))


@pytest.mark.parametrize(("corpus", "most_errors"), [("an4", 0.035), ("librispeech", 0.065)])
def test_error_and_unknown(speech, corpus, most_errors):
    roster, owners, _, speeches = prepared(speech / corpus)
    assert np.mean([found.best for found in answers(roster, speeches)] != owners) <= most_errors
    for size in (1, 3, 10, 20):
        accepted, named = [], []
        for seed in range(8):  # benchmarks/speakers_accuracy.py runs more, with every stranger
            small = roster.select(
                np.random.default_rng(seed).choice(roster.names, size, replace=False).tolist()
            )
            own = np.isin(owners, small.names)
            accepted += [bool(found.speaker) for found in answers(small, speeches[~own][seed % 4 :: 4])]
            named += list([found.speaker for found in answers(small, speeches[own][::2])] == owners[own][::2])
        assert np.mean(accepted) <= 0.1 and np.mean(named) >= 0.7, size


def test_a_filter_costs_at_most_5_points(speech):
    roster, owners, files, speeches = prepared(speech / "an4")
    filtered = [np.convolve(audio.read(file, RATE), [1, -0.7]) for file in files[::3]]
    both = (answers(roster, speeches[::3]), roster.identify_many(filtered, RATE))
    before, after = (np.mean([found.best for found in each] == owners[::3]) for each in both)
    assert after >= before - 0.05


@pytest.mark.parametrize(
    ("suffix", "codec", "rate"),
    [("wav", "pcm_u8", RATE), ("m4a", "aac", 44_100), ("opus", "libopus", 48_000)],
)
def test_lossy_formats_keep_the_name(speech, tmp_path, suffix, codec, rate):
    roster, owners, files, speeches = prepared(speech / "librispeech")
    trials = zip(owners[::20], files[::20], answers(roster, speeches[::20]), strict=True)
    sure = [(name, file) for name, file, found in trials if found.speaker == name]
    kept = [
        roster.identify(encode(tmp_path / f"a.{suffix}", audio.read(file, RATE), codec, rate)).best == name
        for name, file in sure
    ]
    assert len(kept) > 10 and np.mean(kept) >= 0.9


def test_the_papers_claims_on_an4(speech):
    (train, test, _), _ = load_frames(find_corpus(speech / "an4"), quiet)
    runs = [
        evaluate(train, test, trainers=["em", "common-axes"], components=8, seed=seed) for seed in range(5)
    ]
    plain, turned = np.mean([[result.error_percent for result in run] for run in runs], axis=0)
    assert turned <= 0.85 * plain
    assert all(axes.train_log_likelihood > em.train_log_likelihood for em, axes in runs)
    (genetic,) = evaluate(train, test, trainers="genetic", components=8)
    assert genetic.train_log_likelihood > runs[0][0].train_log_likelihood + 0.015


@pytest.fixture(scope="module")
def household(speech):
    """Five people's first 10 s, and how many of some people's clips from another chapter a roster names."""
    everyone, owners, _, speeches = prepared(speech / "librispeech")
    train = find_corpus(speech / "librispeech").train
    takes = {name: audio.read(train[name][0], RATE, 10 * RATE) for name in everyone.names[:10:2]}

    def named(roster, names=takes):
        own = np.isin(owners, list(names))
        return sum([found.speaker for found in answers(roster, speeches[own])] == owners[own])

    (roster := Roster()).enroll_many(takes, RATE)
    return roster, takes, named


def test_takes_enrolled_as_both_wav_and_mp3_answer_as_the_wavs_alone(household, tmp_path):
    _, takes, named = household
    for name, take in takes.items():
        encode(write_wav(tmp_path / name / "a.wav", take).with_suffix(".mp3"), take, "libmp3lame")
    (alone := Roster()).enroll_many({name: tmp_path / name / "a.wav" for name in takes})
    (roster := Roster()).enroll_many({name: tmp_path / name for name in takes})
    assert [roster.recordings(name) for name in takes] == [1] * 5
    assert named(roster) == named(alone) >= 30


def test_a_second_name_or_a_mixed_folder_leaves_the_others_named(household, speech):
    alone, takes, named = household
    (first, *others), test = takes, find_corpus(speech / "librispeech").test
    stranger = next(name for name in test if name not in takes)
    for slip, most_lost in [
        ({"again": takes[first], "once more": takes[first]}, 0),
        ({"another day": test[first][:4]}, 2),
        ({"mixed": test[first][:4] + test[stranger][:4]}, 2),
    ]:
        (roster := alone.select(alone.names)).enroll_many(slip, RATE)
        assert named(roster, others) >= named(alone, others) - most_lost, list(slip)


@pytest.mark.parametrize("size", [1, 5])
def test_more_speech_is_taken_from_another_sitting_and_refused_from_a_stranger(speech, size):
    everyone, test = prepared(speech / "librispeech")[0], find_corpus(speech / "librispeech").test
    names, own, strangers = everyone.names[1::4], [], []
    for index, name in enumerate(names):
        roster = everyone.select((names * 2)[index : index + size])
        for speaker, taken in [(names[index - 1], strangers), (name, own)]:
            with suppress(BadRecordings):
                taken.append(roster.enroll(name, test[speaker][:3]))
    assert len(names) == 15 and len(own) >= 13 and len(strangers) <= 2


@pytest.fixture(scope="module")
def sounds(speech):
    return [audio.read(file, RATE) for file in files_in(speech / "sounds/test")]


def shares(rosters, owners, speeches):
    """Of own clips that get the right name, and of strangers' that get any."""
    own, strangers = [], []
    for index, roster in enumerate(rosters):
        enrolled = np.isin(owners, roster.names)
        own += list([found.speaker for found in answers(roster, speeches[enrolled])] == owners[enrolled])
        strangers += [bool(found.speaker) for found in answers(roster, speeches[~enrolled][index % 2 :: 2])]
    return np.mean(own), np.mean(strangers)


CONDITIONS = {
    "20 dB": (lambda x, noise, random: augmentation.add_noise(x[: 3 * RATE // 2], noise, 20, random), 0.7),
    "10 dB": (lambda x, noise, random: augmentation.add_noise(x[: 3 * RATE // 2], noise, 10, random), 0.55),
    "echo": (lambda x, noise, random: augmentation.reverberate(x[: 3 * RATE // 2], random, 0.5, 0), 0.55),
    "mu-law": (lambda x, noise, random: augmentation.transmit(x, "pcm_mulaw", 8000, 64_000), 0.65),
    "Opus": (lambda x, noise, random: augmentation.transmit(x, "libopus", 48_000, 8000), 0.55),
}


@pytest.mark.parametrize("kind", CONDITIONS)
def test_households_enrolled_in_quiet_are_named_in_other_conditions(speech, sounds, kind):
    (everyone, owners, files, _), random = prepared(speech / "librispeech"), np.random.default_rng(0)
    spoil, least = CONDITIONS[kind]
    clips = [
        spoil(audio.read(file, RATE), sounds[random.integers(len(sounds))], random) for file in files[::5]
    ]
    speeches = np.array([extracted(everyone, clip) for clip in clips])
    own, strangers = shares(
        [everyone.select(everyone.names[n::12]) for n in range(12)], owners[::5], speeches
    )
    assert own >= least and 0.01 <= strangers <= 0.08


def test_a_corpus_from_mixed_phones_is_evaluated(speech):
    corpus, parts = find_corpus(speech / "an4"), []
    for part in (corpus.train, corpus.test):
        rates = dict(zip(list(part)[::7], [8000, RATE, RATE] * 4, strict=True))
        parts.append(
            {name: [(audio.read(file, rate), rate) for file in part[name]] for name, rate in rates.items()}
        )
    (result,) = evaluate(*parts)
    assert result.error_percent <= 10 and result.enrolled_named_percent >= 70


def test_other_sounds_are_seldom_speech_and_speech_nearly_always_is(speech, sounds):
    everyone, _, _, speeches = prepared(speech / "librispeech")
    results = list(everyone.select(everyone.names[:5]).identify_many(sounds, RATE))
    assert np.mean([found.score is not None for found in results]) <= 0.15
    assert sum(found.speaker is not None for found in results) <= 1
    assert np.mean([clip.seconds >= 1 for clip in speeches]) >= 0.98


def test_enrolling_beside_a_machine_names_neither_it_nor_many_strangers_beside_it(speech):
    corpus, random, named = find_corpus(speech / "librispeech"), np.random.default_rng(0), []
    for index, kind in enumerate(["chainsaw", "helicopter", "rain"]):
        machine, names = (
            audio.read(files_in(speech / "sounds/test" / kind)[0], RATE),
            list(corpus.train)[index::6],
        )
        train, test = (
            {
                name: augmentation.add_noise(audio.read(part[name][0], RATE, 15 * RATE), machine, 10, random)
                for name in names
            }
            for part in (corpus.train, corpus.test)
        )
        (everyone := Roster()).enroll_many(train, RATE)
        speeches = np.array([extracted(everyone, clip) for clip in test.values()])
        for name in names:
            roster = everyone.select([name])
            assert roster.identify(machine, RATE).speaker is None
            named += [bool(found.speaker) for found in answers(roster, speeches[np.array(names) != name])]
    assert np.mean(named) <= 0.1


def test_an_enrolment_serves_alike_as_words_and_joined(speech):
    corpus, apart, joined = find_corpus(speech / "an4"), [], []
    train, test = (
        {name: [word for file in own for word in words_of(file)] for name, own in part.items()}
        for part in (corpus.train, corpus.test)
    )
    for named, enrolment in [(apart, train), (joined, {n: np.concatenate(own) for n, own in train.items()})]:
        (everyone := Roster()).enroll_many(enrolment, RATE, skip_bad=True)
        for roster in (everyone.select(everyone.names[first::9]) for first in range(9)):
            named += [
                f.speaker == name for name in roster.names for f in roster.identify_many(test[name], RATE)
            ]
    apart, joined = np.mean(apart), np.mean(joined)
    assert abs(apart - joined) <= 0.05 and joined >= 0.45


def words_of(file):
    samples = audio.read(file, RATE)
    pieces = np.array_split(samples, max(1, round(len(samples) / RATE / 0.7)))
    return [piece for piece in pieces if piece.std() > 0.5 * samples.std()]


@pytest.mark.parametrize(("bleed", "gain"), [(0, 1), (0.2, 0.15)])
def test_each_side_of_a_call_or_an_interview_is_found(speech, bleed, gain):
    (everyone, owners, files, _), found = prepared(speech / "librispeech"), []
    for pair in np.reshape(everyone.names[:12:2], (3, 2)).tolist():
        sides = np.zeros((6, 3 * RATE, 2), np.float32)
        for side, name in enumerate(pair):
            sides[side::2, :, side] = [
                (x := audio.read(file, RATE)) / x.std() for file in files[owners == name][:3]
            ]
        call, roster = (
            sides.reshape(-1, 2) @ np.float32([[1, bleed * gain], [bleed, gain]]),
            everyone.select(pair),
        )
        assert len({turn.speaker for turn in diarize(call, rate=RATE)}) == 2
        turns = diarize(call, roster, rate=RATE)
        found += [
            [t.speaker for t in turns if t.start < 3 * n + 1.5 < t.end] == [pair[n % 2]] for n in range(6)
        ]
        if not bleed:
            assert [roster.identify(call, RATE, channel=n).speaker for n in (1, 2)] == pair
    assert np.mean(found) >= 0.88  # a reader may pause at that moment


def test_conversations_are_diarized(speech):
    counts, wrong = [], []
    for file in files_in(speech / "conversations")[::3]:
        truth = [line.split() for line in file.with_suffix(".rttm").read_text().splitlines()]
        turns, middles = diarize(file), [(float(f[3]) + float(f[4]) / 2, f[7]) for f in truth]
        pairs = Counter(
            (name, *(t.speaker for t in turns if t.start < time < t.end)) for time, name in middles
        )
        people = len({name for _, name in middles})
        counts.append(len({turn.speaker for turn in turns}) == people)
        wrong.append(1 - sum(count for _, count in pairs.most_common(people)) / len(middles))
    assert sum(counts) >= 3 and np.mean(wrong) <= 0.05


@pytest.mark.parametrize(
    ("corpus", "most_errors"),
    [("librispeech", 0.055), ("common-voice", 0.11), ("words", 0.03), ("an4", 0.033), ("learners", 0.007)],
)
def test_closed_set_error_and_impostors_accepted(speech, corpus, most_errors):
    roster, owners, _, speeches = prepared(speech / corpus)
    assert np.mean([found.best for found in answers(roster, speeches)] != owners) <= most_errors
    for size in (1, 5):
        assert impostors_accepted(roster, owners, speeches, size) <= 0.08, size


def impostors_accepted(roster, owners, speeches, size):
    """By households of this size, into which everyone is put once."""
    everyone, accepted = enrolment_set(roster), []
    comparison = everyone.compare(speeches.tolist())
    for columns in np.random.default_rng(0).permutation(len(roster))[len(roster) % size :].reshape(-1, size):
        house = enrolment_set(roster.select(np.array(roster.names)[columns].tolist()))
        accepted += [
            house.decide(comparison[row, np.sort(columns)], speech.seconds, 0.05).speaker is not None
            for row, (speech, owner) in enumerate(zip(speeches, owners, strict=True))
            if owner not in house.people and not why_too_little(speech.seconds)
        ]
    return np.mean(accepted)


@pytest.mark.parametrize("corpus", ["librispeech", "an4", "learners"])
def test_long_clips_let_in_no_more_impostors_than_short_ones(speech, corpus):
    roster, owners, _, speeches = prepared(speech / corpus)
    joined = np.array([speeches[owners == name].sum() for name in roster.names])
    for size in (1, 5):
        assert impostors_accepted(roster, np.array(roster.names), joined, size) <= 0.08, size


def test_one_person_s_recordings_are_refused_under_the_name_of_another_who_is_alike(speech):
    everyone, train = prepared(speech / "librispeech")[0], find_corpus(speech / "librispeech").train
    for name, speaker in permutations(["84", "1088", "1462"], 2):
        with pytest.raises(BadRecordings, match=f"sounds like {speaker}"):
            everyone.select([name, speaker]).enroll(name, train[speaker])


def test_speech_is_found_in_single_words(speech):
    words = prepared(speech / "words")[3]
    assert np.mean([word.seconds >= 0.1 for word in words]) >= 0.99
    assert np.mean([word.is_wideband for word in words if word.seconds]) >= 0.97


@pytest.mark.parametrize(
    ("folder", "speakers", "clips", "sounds_part"),
    [("librispeech", slice(1, None, 2), 4, "test"), ("words", slice(0, 28, 2), 12, "train")],
)
def test_a_roster_of_one_beside_a_ticking_clock_accepts_few_impostors(
    speech, folder, speakers, clips, sounds_part
):
    corpus, random = find_corpus(speech / folder), np.random.default_rng(0)
    clock = audio.read(files_in(speech / "sounds" / sounds_part / "clock-tick")[0], RATE)
    names = list(corpus.train)[speakers]

    def beside_it(files):
        return [augmentation.add_noise(audio.read(file, RATE), clock, 10, random) for file in files]

    (roster := Roster()).enroll_many({name: beside_it(corpus.train[name]) for name in names}, RATE)
    speeches = np.array(
        [extracted(roster, clip) for name in names for clip in beside_it(corpus.test[name][:clips])]
    )
    assert impostors_accepted(roster, np.repeat(names, clips), speeches, 1) <= 0.08


@pytest.mark.parametrize(("kind", "least_named"), [("", (0.51, 0.56)), ("helicopter", (0.67, 0.75))])
def test_people_enrolled_in_noise_are_named_in_it(speech, kind, least_named):
    """Two rows of the conditions table, with its draws. The bounds are 2 points below 0.2.0's figures."""
    corpus, sounds = find_corpus(speech / "librispeech"), files_in(speech / "sounds/test" / kind)
    noises = [audio.read(file, RATE) for file in (sounds[:1] if kind else sounds)]
    names = list(corpus.train)[1::2]

    def noisy(files, seed):
        for index, file in enumerate(files):
            random = np.random.default_rng([seed, index])
            noise = noises[random.integers(len(noises))]
            yield augmentation.add_noise(audio.read(file, RATE), noise, 10, random)

    people = {name: list(noisy(corpus.train[name], seed)) for seed, name in enumerate(names, 1)}
    (everyone := Roster()).enroll_many(people, RATE)
    clips = noisy([file for name in names for file in corpus.test[name]], 0)
    speeches = np.array([extracted(everyone, clip) for clip in clips])
    for size, shuffles, least in zip((1, 5), (1, 4), least_named, strict=True):
        orders = [np.random.default_rng(seed).permutation(names) for seed in range(shuffles)]
        rosters = [everyone.select(own) for own in np.reshape(orders, (-1, size)).tolist()]
        own, strangers = shares(rosters, np.repeat(names, 10), speeches)
        assert own >= least and strangers <= 0.08, size


def test_people_enrolled_in_quiet_do_not_let_in_impostors_beside_a_machine(speech):
    (everyone, owners, files, _), random = prepared(speech / "librispeech"), np.random.default_rng(0)
    train, accepted = find_corpus(speech / "librispeech").train, []
    for index, kind in enumerate(["chainsaw", "helicopter", "rain"]):
        machine = audio.read(files_in(speech / "sounds/test" / kind)[0], RATE)
        name, *others = everyone.names[index::12]
        roster = everyone.select(others)
        take, *clips = (
            augmentation.add_noise(audio.read(file, RATE), machine, 10, random)
            for file in [train[name][0], *files[~np.isin(owners, [name, *others])][::10]]
        )
        roster.enroll(name, take, RATE)
        accepted += [found.speaker is not None for found in roster.identify_many(clips, RATE)]
    assert np.mean(accepted) <= 0.1  # twice the rate asked for


def test_a_clip_from_another_session_is_enrolled_and_an_impostor_s_is_not(speech):
    everyone, owners, files, _ = prepared(speech / "librispeech")
    background, people, refused = everyone.background, enrolment_set(everyone).people, []
    clips = [Extractor(background.ubms, keeps_pauses=False).of_source(file) for file in files[::2]]
    for person in people.values():
        alone = EnrolmentSet(background, {"": person})
        refused.append(alone.margins(clips, enrolment_check.WHOLE_RATE)[:, 0] < 0)
    is_own = np.array(list(people))[:, None] == owners[::2]
    assert np.mean(np.array(refused)[is_own]) <= 0.04 and np.mean(np.array(refused)[~is_own]) >= 0.9


def test_a_telephone_roster_of_format_1_gives_the_names_that_it_gave(speech):
    """0.1.0 saved it. It has no audio, only statistics of three speakers of Carnegie Mellon's AN4."""
    roster = Roster.load(Path(__file__).with_name("roster-format-1-telephone.safetensors"))
    corpus = find_corpus(speech / "an4")
    named = [
        found.speaker == name for name in roster.names for found in roster.identify_many(corpus.test[name])
    ]
    assert len(named) == 11 and sum(named) >= 10


def head_count(samples):
    return len({turn.speaker for turn in diarize(samples, rate=RATE)})


def in_turns(people):
    """Each person's clips in rotation, at one level."""
    clips = [clip for turn in zip_longest(*people) for clip in turn if clip is not None]
    return np.concatenate([np.pad(clip / clip.std(), (0, RATE // 4)) for clip in clips])


def test_a_reader_stays_one_speaker_when_rain_starts(speech):
    corpus, random = find_corpus(speech / "librispeech"), np.random.default_rng(0)
    rains, counts = files_in(speech / "sounds" / "test" / "rain"), []
    for name, rain in zip(list(corpus.train)[1:20:2], cycle(rains)):
        before, during, after = np.array_split(
            max((audio.read(file, RATE) for file in corpus.train[name]), key=len), 3
        )
        during = augmentation.add_noise(during, audio.read(rain, RATE), 15, random)
        counts.append(head_count(np.concatenate([before, during, after])))
    assert counts == [1] * 10


def test_readers_cut_from_several_chapters_are_far_fewer_speakers_than_chapters(speech):
    """The aim is four. A chapter that sounds unlike the reader's others is still taken for another person."""
    corpus = find_corpus(speech / "librispeech")
    readers = [files for files in list(corpus.train.values())[1::2] if len(files) > 1]

    def clips(files):
        chapters = [audio.read(file, RATE) for file in files]
        return [clip for own in chapters for clip in np.array_split(own, max(1, len(own) // (4 * RATE)))]

    groups = [readers[begin : begin + 4] for begin in range(0, len(readers) - 3, 4)]
    counts = [head_count(in_turns(map(clips, group))) for group in groups]
    assert min(counts) >= 4 and np.mean(counts) <= 6 < np.mean([sum(map(len, group)) for group in groups])


def test_five_minutes_of_other_sounds_are_no_speaker(speech):
    corpus = find_corpus(speech / "librispeech")
    sounds = np.concatenate([audio.read(file, RATE) for file in files_in(speech / "sounds" / "test")])
    talk = in_turns(
        [audio.read(file, RATE) for file in corpus.test[name]] for name in list(corpus.test)[1:4:2]
    )
    for ambience in (sounds[: 300 * RATE], sounds[-300 * RATE :]):
        turns = diarize(np.concatenate([ambience, 0.05 * talk]), rate=RATE)
        assert len({turn.speaker for turn in turns}) == 2 and turns[0].start > 299.5


def test_a_recording_of_one_word_has_a_turn(speech):
    assert np.mean([len(diarize(file)) == 1 for file in files_in(speech / "words" / "test")[::4]]) >= 0.95


def test_a_background_of_a_dozen_speakers_still_names_people(speech):
    files, corpus = files_in(speech / "librispeech/background"), find_corpus(speech / "librispeech")
    roster = Roster(train_background({file.name: file for file in files[:12]}, components=12))
    roster.enroll_many({name: corpus.train[name] for name in list(corpus.train)[:10:2]})
    named = [f.speaker == name for name in roster.names for f in roster.identify_many(corpus.test[name])]
    strangers = [found.speaker for found in roster.identify_many(files[-40:])]
    assert np.mean(named) >= 0.5 and np.mean(list(map(bool, strangers))) <= 0.1


def test_most_short_clips_of_strangers_are_refused_beside_the_person_s_own(speech):
    (everyone, owners, files, speeches), refused = prepared(speech / "librispeech"), []
    short = [index for index, clip in enumerate(speeches) if 1 <= clip.seconds < 2][::5]
    for index, name in zip(short, everyone.names[::-1], strict=False):
        with suppress(BadRecordings):
            refused.append(True)
            everyone.select([name]).enroll(name, [*files[owners == name][:3], files[index]])
            refused[-1] = False
    assert len(refused) >= 10 and np.mean(refused) >= 0.5


def test_a_word_is_taken_for_a_copy_only_if_it_is_one(speech):
    """The corpus holds some recordings twice. Their waveforms tell which."""
    words = dict(list(find_corpus(speech / "words").train.items())[:12])
    for report in Roster().enroll_many(words):
        waves = {str(file): unit(audio.read(file, RATE)) for file in words[report.name]}
        for name in report.repeated:
            peaks = sorted(scipy.signal.correlate(waves[name], other).max() for other in waves.values())
            assert peaks[-2] > 0.95, name
