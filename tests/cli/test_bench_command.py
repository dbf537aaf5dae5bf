import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from jaxgmm import bench
from jaxgmm.cli import COMMANDS, app

RESULT = bench.Result("e_step", bench.Shape(64, 2, 2), 0.5, 0.004, 0.0001, 9, 16_000.0, 0.25)
REPORT = bench.Report("0.3.0", "0.10.2", True, (bench.Device("A laptop", "cpu", 2e11, (RESULT,)),))

# A stand-in accelerator that says when JAX starts it, on a machine without PyAV.
PRELUDE = """
import sys, jax, jax.extend.backend
sys.modules["av"] = None
def start():
    print("accelerator started", file=sys.stderr)
jax.extend.backend.register_backend_factory("standin", start, priority=-1, fail_quietly=True)
from jaxgmm import cli
"""
BENCH = """
import os, pathlib
from jaxgmm import bench
bench.runner.CPU_PLAN = {bench.Shape(64, 2, 2): ("e_step", "common-axes step")}
bench.machine.CPU_SIDE = 32
cached = lambda: list(pathlib.Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob("*-cache"))
try:
    cli.main()
finally:
    assert not cached()
    jax.jit(lambda x: x + 1)(1)
    assert cached()
"""
OTHER_COMMANDS = """
cli.app = lambda prog_name: print(jax.config.jax_platforms)
for command in sys.argv[1:]:
    jax.config.update("jax_platforms", None)
    sys.argv[1:] = [command]
    cli.main()
jax.devices()
"""


def in_a_process(program, home, *words, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    environment = inherited | {"XDG_CACHE_HOME": str(home)} | variables
    command = [sys.executable, "-c", PRELUDE + program, *words]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_bench_starts_accelerators_and_uses_neither_pyav_nor_the_cache(tmp_path):
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    done = in_a_process(BENCH, tmp_path, "bench", "--json", "--platform", "cpu", **cache)
    assert "accelerator started" in done.stderr
    (line,) = done.stdout.splitlines()
    (device,) = json.loads(line)["devices"]
    assert [result["case"] for result in device["results"]] == ["e_step", "common-axes step"]


def test_the_other_commands_leave_accelerators_alone(tmp_path):
    others = sorted(set(COMMANDS) - {"bench"})
    done = in_a_process(OTHER_COMMANDS, tmp_path, *others)
    assert done.stdout.split() == ["cpu"] * len(others) and "accelerator started" not in done.stderr


def test_the_users_choice_of_platforms_stands(tmp_path):
    assert (
        "accelerator started" in in_a_process(OTHER_COMMANDS, tmp_path, "identify", JAX_PLATFORMS="").stderr
    )


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """A folder with a report, in which nothing can be measured."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(bench.runner, "Workload")
    (tmp_path / "a.json").write_text(json.dumps(REPORT.to_dict()), "utf-16")
    (tmp_path / "foreign.json").write_text("[]")
    (tmp_path / "folder.png").mkdir()
    return tmp_path


def run(words, status=0):
    result = CliRunner().invoke(app, ["bench", *words.split()], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("--compare missing.json", 1, "missing.json"),
        (
            "--plot new.png --compare a.json --compare foreign.json",
            1,
            "foreign.json is not a benchmark report",
        ),
        ("--trainer nobody", 2, "nobody"),
        ("--platform abacus", 1, "abacus"),
        ("--plot nowhere/a.png", 1, "nowhere"),
        ("--plot folder.png", 1, "folder.png"),
        ("--plot a.json", 2, "must name a picture"),
        ("--saved-only", 2, "--compare"),
        ("--saved-only --compare a.json --trainer em", 2, "measures nothing"),
    ],
)
def test_mistakes_are_refused_before_measuring(words, status, message, saved):
    result = run(words, status)
    assert message in result.stderr and not result.stdout
    assert not (saved / "new.png").exists()


def test_a_plot_needs_matplotlib_before_measuring(saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    assert "`plots` extra" in run("--plot a.png", 2).stderr


def test_saved_reports_are_shown_and_drawn_without_measuring(saved):
    assert "A laptop: 200 GFLOP/s" in run("--saved-only --compare a.json --plot a.png").stdout
    assert (saved / "a.png").read_bytes().startswith(b"\x89PNG")


def test_this_run_comes_first_and_is_all_of_the_json(saved, monkeypatch):
    asked = {}
    monkeypatch.setattr(bench, "run", lambda **options: asked.update(options) or REPORT)
    assert "[1] this run: A laptop\n[2] a.json: A laptop" in run("--compare a.json").stdout
    assert list(asked["trainers"]) == ["common-axes", "genetic"]
    printed = run("--compare a.json --json --trainer genetic:population=4").stdout
    assert json.loads(printed)["devices"][0]["name"] == "A laptop"
    assert asked["trainers"]["genetic:population=4"].population == 4
