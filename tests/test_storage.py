import errno
import os
import pickle
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
import reference
from reference import ALL_FAMILIES, clusters, random_model

import jaxgmm
from jaxgmm import storage


@pytest.fixture
def path(tmp_path):
    jaxgmm.save(tmp_path / "model.safetensors", random_model("full", k=2))
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_round_trip(path, family):
    model = random_model(family)
    for saved in (model, jaxgmm.stack([model, model]), jax.tree.map(np.asfortranarray, model)):
        jaxgmm.save(path, saved)
        chex.assert_trees_all_equal(jaxgmm.load(path), saved)


def test_a_file_of_format_1_opens():
    model = jaxgmm.load(Path(__file__).parent / "data" / "model-format-1.safetensors")
    expected = jaxgmm.GMM(
        [0.25, 0.75], [[0, 1], [2, 3]], [[1, 2], [3, 4]], [[0.6, -0.8], [0.8, 0.6]], "common-axes"
    )
    chex.assert_trees_all_equal(model, expected)


def test_a_float64_model_scores_the_same_without_x64(path):
    x = clusters(dtype=np.float64)
    with jax.enable_x64(True):
        model = random_model("full")
        jaxgmm.save(path, model)
        expected = reference.log_prob(model, x)
    loaded = jaxgmm.load(path)
    np.testing.assert_allclose(jaxgmm.log_prob(loaded, x), expected, rtol=1e-11)
    np.testing.assert_allclose(
        jaxgmm.score([random_model("diag"), loaded], x)[1], expected.mean(), rtol=1e-11
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-8], "cut short"),
        (lambda content: b"", "cut short"),
        (lambda content: content[:-1] + b"\x01", "checksum"),
        (lambda content: content.replace(b"[2,3]", b"[3,2]"), "shapes"),
        (lambda content: content.replace(b"full", b"tied"), "checksum"),
        (lambda content: content.replace(b'format\\": 1', b'format\\": 2'), "format version 2.*upgrade"),
        (lambda content: content.replace(b"jaxgmm", b"others"), "not a jaxgmm model"),
        (lambda content: pickle.dumps(print), "not a jaxgmm model"),
    ],
)
def test_a_damaged_file_names_the_cause(path, damage, message):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        jaxgmm.load(path)


def test_a_sound_file_with_an_unsound_model_is_refused(path):
    arrays = storage.model_to_arrays(random_model("diag"))
    for change, message in [
        ({"variances": -arrays["variances"]}, "positive"),
        ({"means": np.zeros((2, 3))}, "shape"),
    ]:
        storage.write_file(path, "model", 1, arrays | change, {"covariance": "diag"})
        with pytest.raises(ValueError, match=message):
            jaxgmm.load(path)


def test_a_full_disk_leaves_the_old_file_whole(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*model\.safetensors"):
        jaxgmm.save(path, random_model("diag"))
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_saving_keeps_a_link_and_the_file_s_mode(path):
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    jaxgmm.save(link, random_model("diag"))
    assert (
        link.is_symlink() and jaxgmm.load(path).covariance == "diag" and path.stat().st_mode & 0o777 == 0o640
    )


@pytest.mark.parametrize("kind", ["roster", "background", "foreign"])
def test_saving_replaces_another_kind_of_file_only_on_purpose(tmp_path, kind):
    path = tmp_path / "precious"
    storage.write_file(path, kind, 1, {"values": np.ones(3)}, {})
    if kind == "foreign":
        path.write_bytes(b"RIFF, as a recording begins")
    before = path.read_bytes()
    with pytest.raises(ValueError, match=r"precious is .*not a (jaxgmm )?model.*overwrite=True"):
        jaxgmm.save(path, random_model("diag"))
    assert path.read_bytes() == before
    jaxgmm.save(path, random_model("diag"), overwrite=True)
    assert jaxgmm.load(path).covariance == "diag"


def test_an_empty_file_may_be_replaced(tmp_path):
    (path := tmp_path / "from-mkstemp").touch()
    jaxgmm.save(path, random_model("diag"))
    assert jaxgmm.load(path).covariance == "diag"


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_read_only_file_a_folder_and_a_pipe_are_never_replaced(path, overwrite):
    path.chmod(0o444)
    os.mkfifo(pipe := path.with_name("pipe"))
    for target, message in [(path, "read-only"), (path.parent, "Is a directory"), (pipe, "not an ordinary")]:
        with pytest.raises((OSError, ValueError), match=message):
            jaxgmm.save(target, random_model("diag"), overwrite=overwrite)
    assert jaxgmm.load(path).covariance == "full" and pipe.is_fifo()


def test_a_float64_stack_of_format_1_opens():
    models = jaxgmm.load(Path(__file__).parent / "data" / "stack-format-1.safetensors")
    assert (models.covariance, models.dtype, models.columns) == ("full", np.float64, None)
    np.testing.assert_allclose(jaxgmm.log_prob(models, [[1.7e9 + 1, 2]]), [[-4.63324502], [-3.57074502]])
