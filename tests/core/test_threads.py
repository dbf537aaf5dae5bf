"""The kernel keeps to the limits that OpenMP libraries follow."""

import os
import subprocess
import sys

import joblib
import pytest

from jaxgmm.runtime import native, threads

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or threads.cores() < 2 or not native.is_built(),
    reason="counts the kernel's threads, of which there must be room for two",
)

# Prints how many threads a pass starts: within the limit, and then outside it.
PROGRAM = """
import contextlib, os, numpy, threadpoolctl, jaxgmm
x = numpy.ones((200_000, 16), "f4")
model = jaxgmm.runtime.dispatch.to_host(jaxgmm.GMM(numpy.full(16, 1 / 16), x[:16], x[:16]))
for limit in ({limit}, contextlib.nullcontext):
    with limit():
        before = set(os.listdir("/proc/self/task"))
        jaxgmm.core.densities.log_prob(model, x)
        print(len(set(os.listdir("/proc/self/task")) - before))
"""


def threads_started(limit="contextlib.nullcontext", **variables):
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command = [sys.executable, "-c", PROGRAM.format(limit=limit)]
    done = subprocess.run(command, env=environment | variables, capture_output=True, text=True, check=True)
    return [int(count) for count in done.stdout.split()]


def test_omp_num_threads():
    assert threads_started(OMP_NUM_THREADS="1") == [0, 0]


def test_threadpool_limits_even_around_the_first_call():
    within, after = threads_started("lambda: threadpoolctl.threadpool_limits(1)")
    assert within == 0 and after > 0


def test_joblib_s_workers_share_the_cores():
    with joblib.parallel_config("loky", inner_max_num_threads=1):
        limits = joblib.Parallel(2)(joblib.delayed(native.thread_limit)() for _ in range(2))
    assert limits == [1, 1]


@pytest.mark.parametrize(
    ("value", "limit"), [("1,4", 1), (" 1 ", 1), ("", None), ("0", None), ("9999", None)]
)
def test_the_variable_is_read_as_openmp_reads_it(value, limit, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert threads.initial_limit() == (limit or threads.cores())
