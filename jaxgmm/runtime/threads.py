"""How many threads the kernel may use: the limits that OpenMP libraries follow."""

import os
from typing import Any

import threadpoolctl


def cores() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def initial_limit() -> int:
    """The cores, or ``OMP_NUM_THREADS`` if that is fewer. joblib sets that variable in its workers."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()  # a list is for nested loops
    if outermost.isdecimal() and int(outermost) > 0:
        return min(int(outermost), cores())
    return cores()


class KernelController(threadpoolctl.LibController):
    """Lets ``threadpoolctl.threadpool_limits`` find the kernel, and limit it as it would OpenMP."""

    user_api = "openmp"
    internal_api = "jaxgmm"
    filename_prefixes = ("_avx512", "_avx2", "_neon")
    check_symbols = ("jaxgmm_thread_limit",)

    def get_num_threads(self) -> int:
        return self.dynlib.jaxgmm_thread_limit()

    def set_num_threads(self, num_threads: int) -> Any:
        return self.dynlib.jaxgmm_set_thread_limit(min(num_threads, cores()))

    def get_version(self) -> None:
        return None
