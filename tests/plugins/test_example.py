"""The tutorial's plugin, found through its own entry point."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "plugins" / "example"
USE = """
import sys, numpy as np, jaxgmm, jaxgmm.cli, jaxgmm.testing
x = np.random.default_rng(0).normal(size=(120, 3))
(member,) = jaxgmm.fit_many([x], 3, trainer="damped-em")
assert jaxgmm.fit(x, 3, trainer="damped-em").log_likelihood == member.log_likelihood
assert jaxgmm.fit(x / 100, 3, trainer="shrunk").model.variances.min() > 0.1
sys.argv[1:] = "evaluate --trainer damped-em:rate=0.8 --scorer capped --components 2 --json".split()
jaxgmm.cli.main()
"""


def test_it_works_by_name_with_no_change_to_jaxgmm(tmp_path):
    """The metadata is written as an installer would write it, so that the test needs no network."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    info = tmp_path / "jaxgmm_example-0.1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: 0.1.0\n")
    points = "".join(f"{name} = {module}\n" for name, module in project["entry-points"]["jaxgmm"].items())
    (info / "entry_points.txt").write_text(f"[jaxgmm]\n{points}")
    environment = os.environ | {
        "PYTHONPATH": f"{tmp_path}{os.pathsep}{EXAMPLE}",
        "XDG_CACHE_HOME": str(tmp_path),
    }
    run = subprocess.run([sys.executable, "-c", USE], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    line = json.loads(run.stdout)
    assert line["trainer"].startswith("damped-em") and line["error_percent"] < 10
