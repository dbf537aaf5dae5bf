import os
import subprocess
import sys

from jaxgmm.cli.cache import cache_folder

# A command that compiles some programs, and then warns of something else.
COMMAND = """
import sys, warnings, jax, numpy
from jaxgmm import cli
cli.cache.MOST_BYTES = int(sys.argv[1])
cli.app = lambda prog_name: None
cli.main()
for size in sys.argv[2:]:
    print(jax.jit(lambda x: x.sum())(numpy.ones(int(size))))
warnings.warn("unrelated")
"""


def run(home, most_bytes, *sizes):
    """The cache's entries afterwards."""
    environment = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
    words = [sys.executable, "-c", COMMAND, *map(str, (most_bytes, *sizes))]
    done = subprocess.run(
        words, env=environment | {"XDG_CACHE_HOME": str(home)}, capture_output=True, text=True
    )
    assert done.stdout.split() == [f"{size}.0" for size in sizes], done.stderr
    assert "unrelated" in done.stderr and "compilation cache" not in done.stderr
    return {path: path.read_bytes() for path in home.glob("jaxgmm/*-cache")}


def test_the_cache_heals_and_is_bounded(tmp_path):
    ((entry, whole),) = run(tmp_path, 10**6, 3).items()
    entry.write_bytes(whole[: len(whole) // 2])
    assert len(run(tmp_path, 10**6, 3)[entry]) > 0.9 * len(whole)

    (tmp_path / "jaxgmm/old-cache").write_bytes(bytes(10**6))  # with no time of use, as 0.1.0 wrote them
    most_bytes = 5 * len(whole) // 2
    assert 0 < sum(map(len, run(tmp_path, most_bytes, *range(4, 10)).values())) <= most_bytes


def test_a_cache_that_others_can_write_to_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "jaxgmm"
    (tmp_path / "jaxgmm").chmod(0o777)
    assert cache_folder() is None
