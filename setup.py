"""What pyproject.toml cannot say: the two package roots, and the optional CPU kernel."""

import sysconfig
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, find_namespace_packages, setup

KERNEL = "jaxgmm/core/kernel"
HEADERS = ("jobs", "products", "seeding", "threads", "tile", "vectors")
# Free-threaded Python has no limited API, and setuptools refuses a wheel that asks for it.
LIMITED_API = not sysconfig.get_config_var("Py_GIL_DISABLED")


def kernel() -> list[Extension]:
    """The kernel, on platforms for which pyproject.toml asks for XLA's headers."""
    jaxlib = find_spec("jaxlib")
    if jaxlib is None or not LIMITED_API:
        return []
    return [
        Extension(
            "jaxgmm.core.kernel._kernel",
            sources=[f"{KERNEL}/binding.cc"],
            depends=[f"{KERNEL}/{name}.h" for name in HEADERS],
            include_dirs=[str(Path(jaxlib.submodule_search_locations[0], "include"))],
            extra_compile_args=["-std=c++17", "-O3", "-g0", "-pthread", "-Wno-psabi", "-fvisibility=hidden"],
            py_limited_api=True,
            optional=True,  # without a compiler, plain XLA does the same job
        )
    ]


setup(
    packages=[
        *find_namespace_packages(include=["jaxgmm", "jaxgmm.*"], exclude=["*__pycache__"]),
        "jaxgmm_plugins",
    ],
    package_dir={"jaxgmm": "jaxgmm", "jaxgmm_plugins": "plugins/jaxgmm_plugins"},
    ext_modules=kernel(),
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if LIMITED_API else {},
)
