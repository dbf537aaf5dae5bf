import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from reference import TRAINERS, clusters, random_model

import jaxgmm
from jaxgmm.data import sources

EXAMPLE = Path(__file__).parents[2] / "examples" / "several_hosts.py"


@pytest.fixture(scope="module")
def mesh():
    return jax.sharding.Mesh(np.array(jax.devices("cpu")).reshape(2, 2), ("a", "b"))


@pytest.mark.parametrize(
    "options", [*({"trainer": t} for t in TRAINERS), {"covariance": "full", "restarts": 2}], ids=str
)
def test_four_devices_give_the_one_device_result(mesh, options):
    x, weights = clusters(rows=901), np.arange(901) % 3
    shared = jaxgmm.fit(x, 3, weights=weights, mesh=mesh, **options)
    alone = jaxgmm.fit(x, 3, weights=weights, **options)
    assert shared.log_likelihood == pytest.approx(alone.log_likelihood, abs=1e-4)


def test_fewer_rows_than_devices(mesh):
    np.testing.assert_allclose(
        np.sort(jaxgmm.fit(clusters()[:3], 3, mesh=mesh).model.means, 0), np.sort(clusters()[:3], 0)
    )


def test_a_stream_on_four_devices(mesh, monkeypatch):
    monkeypatch.setattr(sources, "STREAM_BLOCK_NUMBERS", 1024)
    x, options = clusters(rows=3001), {"max_steps": 8, "tolerance": 0}
    streamed = jaxgmm.fit_stream(lambda: np.array_split(x, 5), 3, mesh=mesh, **options)
    np.testing.assert_allclose(streamed.model.means, jaxgmm.fit(x, 3, **options).model.means, atol=1e-4)


def test_fit_many_shares_the_fits_among_devices(mesh):
    arrays = [clusters(seed) for seed in range(5)]
    results = jaxgmm.fit_many(arrays, 3, mesh=mesh)
    assert {device for result in results for device in result.model.means.devices()} == set(mesh.devices.flat)
    expected = [result.log_likelihood for result in jaxgmm.fit_many(arrays, 3)]
    np.testing.assert_allclose([result.log_likelihood for result in results], expected, atol=1e-4)
    assert jaxgmm.score([result.model for result in results], arrays[2]).argmax() == 2


@pytest.mark.parametrize("length", [400, 40_000], ids=["one block", "several"])
def test_e_step_under_the_caller_s_own_shard_map(mesh, length):
    model, x, rows = random_model("tied"), clusters(rows=length), jax.P(("a", "b"))

    def counts(x):
        return jax.lax.psum(jaxgmm.e_step(model, x).counts, ("a", "b"))

    found = jax.jit(jax.shard_map(counts, mesh=mesh, in_specs=rows, out_specs=jax.P()))(x)
    np.testing.assert_allclose(found, jaxgmm.e_step(model, x).counts, rtol=1e-5)


def test_start_under_the_caller_s_own_shard_map(mesh):
    x, rows = clusters(rows=800), jax.P(("a", "b"))
    start = jax.shard_map(lambda x: jaxgmm.start(0, x, 3).means, mesh=mesh, in_specs=rows, out_specs=rows)
    np.testing.assert_allclose(jax.jit(start)(x)[:3], jaxgmm.start(0, x[:200], 3).means, atol=1e-4)


# Gloo listens on whatever the host's name resolves to, so the processes get a network with only loopback.
ISOLATED = """
import fcntl, os, socket, struct, subprocess, sys
socket.sethostname("localhost")
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # bring loopback up
assert [name for _, name in socket.if_nameindex() if name.startswith("e")] == []
example, *paths = sys.argv[1:] or [None]
command = [sys.executable, example, "127.0.0.1:7531", "2"]
output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
hosts = [os.environ | {"JAX_NUM_CPU_DEVICES": count} for count in ("1", "3")]  # they need not be alike
runs = [subprocess.Popen([*command, str(i), path], env=hosts[i], **output) for i, path in enumerate(paths)]
try:
    print(*(run.communicate(timeout=100)[0] for run in runs))
finally:
    for run in runs:
        run.kill()
"""


def on_two_hosts(folder, first, second):
    command = ["unshare", "--map-root-user", "--net", "--uts", sys.executable, "-c", ISOLATED]
    if not shutil.which("unshare") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("no network namespace can be made here")
    paths = [folder / "first.npy", folder / "second.npy"]
    np.save(paths[0], first), np.save(paths[1], second)
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "0"}
    return subprocess.run([*command, EXAMPLE, *paths], env=environment, capture_output=True, text=True).stdout


def test_two_processes_give_the_one_device_result(tmp_path):
    x = clusters(rows=9001, k=5)
    x = x[np.argsort(x[:, 0])]  # neither host's rows are like the whole
    printed = on_two_hosts(tmp_path, x[:2500], x[2500:])
    found = [float(value) for value in re.findall(r"log-likelihood (\S+)", printed)]
    assert found == pytest.approx([jaxgmm.fit(x, 3).log_likelihood] * 2, abs=1e-4), printed


def test_bad_rows_in_one_process_stop_both(tmp_path):
    printed = on_two_hosts(tmp_path, clusters(), np.nan * clusters())
    assert "process 1 could not use its rows" in printed and "NaN in row 0" in printed


def test_a_mesh_with_explicit_axes():
    mesh, x = jax.make_mesh((4,), ("d",), devices=jax.devices("cpu")), clusters(rows=80_000)
    model, sharded = random_model("diag"), jax.device_put(x, jax.NamedSharding(mesh, jax.P("d")))
    np.testing.assert_allclose(jaxgmm.log_prob(model, sharded), jaxgmm.log_prob(model, x))
    with jax.set_mesh(mesh):
        shared = jaxgmm.fit(x[:900], 3, mesh=mesh)
    assert shared.log_likelihood == pytest.approx(jaxgmm.fit(x[:900], 3).log_likelihood, abs=1e-4)
