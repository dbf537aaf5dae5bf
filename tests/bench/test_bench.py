import json
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxgmm
from jaxgmm import bench
from jaxgmm.bench import runner, timing

TINY = bench.Shape(64, 2, 2)
RESULT = bench.Result("e_step", TINY, 0.5, 0.004, 0.0001, 9, 16_000.0, 0.25)


def report_of(*results, name="A laptop"):
    return bench.Report("0.3.0", "0.10.2", True, (bench.Device(name, "cpu", 2e11, results),))


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(timing, "USUAL_SECONDS", 0)
    monkeypatch.setattr(bench.machine, "CPU_SIDE", 32)


class TiedOnly(jaxgmm.Trainer):
    families = ("tied",)

    def update(self, key, stats):
        return jaxgmm.m_step(stats)


def test_a_run_times_every_case_and_reads_back(tmp_path):
    report = bench.run(platform="cpu", trainers={"mine": TiedOnly()}, shapes=[TINY])
    (device,) = report.devices
    results = {result.case: result for result in device.results}
    assert list(results) == ["e_step", "m_step", "principal_axes", "evaluate_population", "mine step", "fit"]
    assert results["mine step"].shape.covariance == "tied" and results["mine step"].product_share is None
    assert results["m_step"].rows_per_second is None
    e_step = results["e_step"]
    assert e_step.rows_per_second == pytest.approx(64 / e_step.median_seconds)
    assert e_step.product_share == pytest.approx(4 * 2 * 5 * e_step.rows_per_second / device.product_speed)
    assert [case for case, result in results.items() if not result.compile_seconds] == ["fit"]
    (tmp_path / "a.json").write_text(json.dumps(report.to_dict(), allow_nan=False))
    assert bench.load(tmp_path / "a.json") == report


def test_an_accelerator_has_the_cpus_shapes_and_larger():
    assert set(runner.CPU_PLAN) < set(runner.ACCELERATOR_PLAN)
    assert runner.ACCELERATOR_PLAN[bench.Shape(1_000_000, 128, 1024)] is None


def test_a_shape_too_large_for_the_device_costs_only_itself(monkeypatch):
    class Workload:
        def __init__(self, shape, device):
            if shape != TINY:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")

        def cases(self, trainers):
            return {"e_step": lambda case: RESULT}

    monkeypatch.setattr(runner, "Workload", Workload)
    with pytest.warns(RuntimeWarning, match="too little memory for 9,999"):
        report = bench.run(platform="cpu", shapes=[(9999, 2, 2), TINY])
    assert report.devices[0].results == (RESULT,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trainers": ["nobody"]}, "nobody"),
        ({"trainers": "em"}, "list of names"),
        ({"platform": "abacus"}, "abacus"),
        ({"shapes": []}, "at least one"),
        ({"shapes": [TINY, (2, 2, 3)]}, "a row for each"),
    ],
)
def test_bad_arguments_are_refused_before_any_timing(options, message, monkeypatch):
    monkeypatch.delattr(runner, "Workload")
    with pytest.raises(ValueError, match=message):
        bench.run(**options)


def test_nested_stages_of_compiling_count_once():
    assert timing._covered([(2, 3), (1, 4), (6, 7), (3.5, 5)]) == 5


def test_timing_waits_for_the_result():
    class Later:
        is_ready = False

        def block_until_ready(self):
            self.is_ready = True

    later = Later()
    timing.seconds(lambda: {"result": later})
    assert later.is_ready


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_reports_read_as_people_save_them(encoding, tmp_path):
    report = report_of(RESULT, name="Zoë's")
    text = json.dumps(report.to_dict() | {"note": "mine"}, ensure_ascii=False, indent=1)
    (tmp_path / "a.json").write_text(text, encoding, newline="\r\n")
    assert bench.load(tmp_path / "a.json") == report


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{", "", "not one JSON report"),
        ("jaxgmm-bench", "other", "not a benchmark report"),
        ('"version": 1', '"version": 2', "upgrade"),
        ("0.004", "NaN", r"results\[0\].median_seconds"),
        ("0.004", '"0.004"', "median_seconds"),
        ("0.004", "0", "above zero"),
        ('"rows": 64', '"rows": true', "shape.rows"),
        ('"name"', '"title"', r"devices\[0\].name"),
        ('"results": [', '"results": [], "others": [', "no results"),
    ],
)
def test_a_bad_report_is_named_with_its_fault(old, new, message, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(report_of(RESULT).to_dict()).replace(old, new))
    with pytest.raises(ValueError, match=rf"a\.json.*{message}"):
        bench.load(tmp_path / "a.json")


def test_reports_are_matched_by_shape_and_case(capsys):
    other = replace(RESULT, case="fit", median_seconds=7.0)
    bench.compare({"a": report_of(RESULT), "b": report_of(other, replace(RESULT, median_seconds=0.001))})
    *_, e_step, fit = capsys.readouterr().out.splitlines()
    assert e_step.split()[-4:] == ["e_step", "4", "1", "(4x)"]
    assert fit.split()[-2:] == ["fit", "7,000"]


def test_a_reports_text_stays_text(tmp_path, capsys):
    text = "[red]$\\oops{$\x1b[2J"
    report = report_of(replace(RESULT, case=text, shape=TINY._replace(covariance=text)), name=text)
    reports = {"_a": replace(report, jax_version=text), "b": report_of(RESULT)}
    bench.show(reports["_a"])
    bench.compare(reports)
    printed = capsys.readouterr().out
    assert "\x1b" not in printed and printed.count("[red]$\\oops{$\\x1b[2J") == 7
    figure = bench.plot(reports)
    figure.savefig(tmp_path / "a.svg")
    assert len(figure.legends[0].get_texts()) == 2
    assert np.concatenate([line.get_xdata() for line in figure.axes[0].lines[:2]]).tolist() == [0.004, 0.004]
