"""Time jaxgmm on every device present, beside scikit-learn and gmmx where they are installed.

python benchmarks/speed.py run [--only steps] [--frames frames.npy] [--json here.json] [--chart speed.png]
python benchmarks/speed.py compare here.json there.json [--chart speed.png]
"""

import json
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import jax
import peers
import typer
from cases import GROUPS
from harness import OURS, SKLEARN, Bench, Frames, print_table, processor
from threadpoolctl import threadpool_info

import jaxgmm
from jaxgmm.runtime import native

app = typer.Typer(add_completion=False, help=__doc__)


@app.command()
def run(
    only: Annotated[list[str] | None, typer.Option(help=f"Groups, of {', '.join(GROUPS)}.")] = None,
    frames: Annotated[Path | None, typer.Option(help="Real rows as .npy, at least 200,000 x 60.")] = None,
    platform: Annotated[str | None, typer.Option(help="Only this one: cpu, gpu or tpu.")] = None,
    repeats: int = 3,
    json_path: Annotated[Path | None, typer.Option("--json")] = None,
    chart: Path | None = None,
) -> None:
    """Measure this machine."""
    if unknown := set(only or ()) - set(GROUPS):
        raise typer.BadParameter(f"no group {min(unknown)!r}; there are {', '.join(GROUPS)}")
    packages = ["jaxgmm", "jax"] + ["scikit-learn"] * peers.HAS_SKLEARN + ["gmmx"] * peers.HAS_GMMX
    packages += ["torchgmm"] * peers.HAS_TORCHGMM
    report: dict[str, Any] = {
        "machine": processor(),
        "frames": str(Frames(frames)),
        "instructions": native.instructions() if jaxgmm.has_cpu_kernel() else "no kernel",
        "blas": [
            f"{lib['internal_api']} for {lib.get('architecture')}"
            for lib in threadpool_info()
            if lib["user_api"] == "blas"
        ],
        "versions": {name: version(name) for name in packages},
        "rows": [],
    }
    typer.echo("; ".join(f"{name}: {value}" for name, value in report.items() if name != "rows"))
    devices = jax.devices(platform) if platform else [*jax.devices("cpu"), *jax.devices()]
    for device in {d.device_kind: d for d in devices[::-1]}.values():
        bench = Bench(Frames(frames), repeats, device.platform)
        for name in only or GROUPS:
            before = len(report["rows"])
            with jax.default_device(device):
                for row in GROUPS[name](bench):
                    report["rows"].append({"device": device.device_kind} | asdict(row))
                    if json_path:  # a run that is cut short keeps what it has measured
                        json_path.write_text(json.dumps(report, indent=1) + "\n")
            _print_rows(f"{name} on {device.device_kind}", report["rows"][before:])
    if chart:
        _draw([report], chart)


@app.command()
def compare(files: list[Path], chart: Path | None = None) -> None:
    """Set the results of several machines side by side."""
    reports = [json.loads(file.read_text()) for file in files]
    columns: dict[str, dict[str, str]] = {}
    for file, report in zip(files, reports, strict=True):
        for row in report["rows"]:
            times = row["seconds"]
            if OURS in times:
                ratio = f" ({times[SKLEARN] / times[OURS]:.1f}x)" if SKLEARN in times else ""
                title = f"{file.stem}: {report['machine']}, {report.get('instructions', '')}, {row['device']}"
                columns.setdefault(title, {})[row["case"]] = f"{times[OURS] * 1e3:,.2f}{ratio}"
    names = dict.fromkeys(case for column in columns.values() for case in column)
    rows = [[name, *(column.get(name) for column in columns.values())] for name in names]
    print_table("milliseconds (times as fast as scikit-learn there)", ["case", *columns], rows)
    if chart:
        _draw(reports, chart)


def _print_rows(title: str, rows: list[dict[str, Any]]) -> None:
    def cells(row: dict[str, Any]) -> list[Any]:
        ours = row["seconds"].get(OURS)
        others = [
            f"{name} {t * 1e3:,.2f} ({t / ours:.2f}x)" for name, t in row["seconds"].items() if name != OURS
        ]
        facts = [f"{name} {value:.3g}" for name, value in row["facts"].items()]
        return [row["case"], ours and ours * 1e3, row["first_call"], "\n".join(others), "\n".join(facts)]

    print_table(title, ["case", "ms", "first call, extra s", "beside it, ms", "also"], map(cells, rows))


def _draw(reports: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [(report, row) for report in reports for row in report["rows"] if SKLEARN in row["seconds"]]
    figure = Figure(figsize=(9, 1 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    ratios = [row["seconds"][SKLEARN] / row["seconds"][OURS] for _, row in rows]
    several = len({(report["machine"], row["device"]) for report, row in rows}) > 1
    labels = [
        row["case"] + (f" ({report['machine']}, {row['device']})" if several else "") for report, row in rows
    ]
    axes.bar_label(axes.barh(range(len(rows)), ratios), fmt="%.1f", padding=3)
    axes.set_yticks(range(len(rows)), labels, parse_math=False)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="times as fast as scikit-learn", ylim=(len(rows) - 0.4, -0.6))
    axes.margins(x=0.08)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    app()
