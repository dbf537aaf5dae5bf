"""Time jaxgmm on every device present, beside scikit-learn and gmmx where they are installed.

`jaxgmm bench` times jaxgmm alone, and this builds on it.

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
from comparisons import OURS, SKLEARN, Bench, Frames
from threadpoolctl import threadpool_info

import jaxgmm
from jaxgmm.bench.machine import devices, processor
from jaxgmm.bench.tables import print_table
from jaxgmm.display import printable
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
    for device in devices(platform):
        bench = Bench(Frames(frames), repeats, device)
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
    reports = [json.loads(file.read_bytes()) for file in files]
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
        return [row["case"], ours and ours * 1e3, row["first_call"], "; ".join(others), "; ".join(facts)]

    print_table(title, ["case", "ms", "first call, extra s", "beside it, ms", "also"], map(cells, rows))


def _draw(reports: list[dict[str, Any]], path: Path) -> None:
    """jaxgmm's speed as a multiple of each peer's; or its times, if no peer was measured."""
    from matplotlib.figure import Figure

    rows = [(report, row) for report in reports for row in report["rows"] if OURS in row["seconds"]]
    if not rows:
        raise SystemExit(f"nothing was timed, so {path} was not drawn")
    several = len({(report["machine"], row["device"]) for report, row in rows}) > 1
    rivals = sorted({name for _, row in rows for name in row["seconds"]} - {OURS})
    ratios, times = [], []
    for report, row in rows:
        case = row["case"] + (f" ({report['machine']}, {row['device']})" if several else "")
        taken = row["seconds"]
        times.append((case, taken[OURS] * 1e3))
        for rival in sorted(taken.keys() - {OURS}):
            label = case if len(rivals) == 1 else f"{case}: {rival}"
            ratios.append((label, taken[rival] / taken[OURS]))
    labels, values = zip(*(ratios or times), strict=True)

    figure = Figure(
        figsize=(max(9, 5 + 0.08 * max(map(len, labels))), 1 + 0.3 * len(values)), layout="constrained"
    )
    axes = figure.subplots()
    axes.bar_label(axes.barh(range(len(values)), values), fmt="%.1f", padding=3)
    axes.set_yticks(range(len(values)), list(map(printable, labels)), parse_math=False)
    if ratios:
        axes.axvline(1, color="black", linewidth=0.8)
    measure = f"times as fast as {' or '.join(rivals)}" if ratios else "milliseconds"
    axes.set_xlabel(printable(measure), parse_math=False)
    axes.set_ylim(len(values) - 0.4, -0.6)
    axes.margins(x=0.12)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    app()
