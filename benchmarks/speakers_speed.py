"""The speaker commands as whole processes, beside the same jobs written with other libraries. For Linux.

    python benchmarks/speakers_speed.py classic CORPUS [--components K] [--trainer NAME]...
    python benchmarks/speakers_speed.py roster CORPUS [--resemblyzer PYTHON] [--embedder NAME]
    python benchmarks/speakers_speed.py scale CORPUS [--embedder NAME]

CORPUS has train/ and test/. Each time is the median of runs that follow one to fill the caches.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import wave
from itertools import cycle
from pathlib import Path

JAXGMM = [sys.executable, "-m", "jaxgmm"]
PEERS = Path(__file__).with_name("speakers_peers.py")


def run(command):
    """Seconds, and peak memory in GB."""
    began = time.perf_counter()
    process = subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(map(str, command[:6]))}")
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9


def compare(jobs, runs):
    """Each job is a list of commands. Their runs are interleaved."""
    rounds = [
        {name: sum(run(c)[0] for c in commands) for name, commands in jobs.items()} for _ in range(runs + 1)
    ]
    for name in jobs:
        seconds = statistics.median(each[name] for each in rounds[1:])
        print(f"{name}: {seconds:.2f} s (first {rounds[0][name]:.2f} s)")


def classic(options, _):
    trainers = options.trainer or ["em", "common-axes"]
    ours = [*JAXGMM, "evaluate", options.corpus, "--components", options.components]
    theirs = [sys.executable, PEERS, "sklearn", options.corpus, options.components, *trainers]
    compare(
        {"jaxgmm": [ours + [f"--trainer={name}" for name in trainers]], "scikit-learn": [theirs]},
        options.runs,
    )


def roster(options, scratch):
    path, test = scratch / "roster", options.corpus / "test"
    enroll = [*JAXGMM, "enroll", path, *sorted((options.corpus / "train").iterdir()), *options.fused]
    jobs = {
        "enroll and identify": [["rm", "-f", path], enroll, [*JAXGMM, "identify", path, test]],
        "identify one clip": [[*JAXGMM, "identify", path, min(test.rglob("*.*"))]],
    }
    if options.resemblyzer:
        jobs["Resemblyzer"] = [[options.resemblyzer, PEERS, "resemblyzer", options.corpus]]
    compare(jobs, options.runs)


def scale(options, scratch):
    from jaxgmm.speakers import Roster, audio

    files, path, long = (
        sorted((options.corpus / "test").rglob("*.*")),
        scratch / "roster",
        scratch / "long.wav",
    )
    run([*JAXGMM, "enroll", path, *sorted((options.corpus / "train").iterdir())[:5], *options.fused])
    with wave.open(str(long), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        clips = cycle(
            (audio.read(each, 16_000).clip(-1, 1) * 32767).astype("<i2").tobytes() for each in files
        )
        while file.getnframes() < 3600 * 16_000:
            file.writeframes(next(clips))
    for words in (
        ["identify", path, long, "--every", 3],
        ["diarize", long, *options.fused],
        ["diarize", long, "--roster", path],
    ):
        print(
            "An hour, {} {}: {:.1f} s, {:.2f} GB".format(
                words[0], " ".join(str(w) for w in words if "--" in str(w)), *run([*JAXGMM, *words])
            )
        )

    crowd, times = Roster(), []
    crowd.enroll_many({str(index): file for index, file in zip(range(1000), cycle(files))}, skip_bad=True)
    for file in files[:21]:
        began = time.perf_counter()
        crowd.identify(file)
        times.append(time.perf_counter() - began)
    print(f"one clip among {len(crowd)} speakers, warm: {statistics.median(times[1:]):.3f} s")


def main():
    jobs = {job.__name__: job for job in (classic, roster, scale)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--components", type=int, default=8)
    parser.add_argument("--trainer", action="append")
    parser.add_argument("--resemblyzer", metavar="PYTHON", help="an interpreter that has Resemblyzer")
    parser.add_argument("--embedder")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    options.fused = ["--embedder", options.embedder] if options.embedder else []
    with tempfile.TemporaryDirectory() as scratch:
        jobs[options.job](options, Path(scratch))


if __name__ == "__main__":
    main()
