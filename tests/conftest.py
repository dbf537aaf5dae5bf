import os
from pathlib import Path

import jax
import pytest

# Compiling is most of the tests' time, and this halves it. Subprocesses inherit the setting.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")
# Must come before JAX's first operation. Mesh tests share rows among these.
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(scope="session")
def speech():
    """The folder of real recordings, with `an4` and `librispeech` in it."""
    folder = os.environ.get("JAXGMM_SPEECH")
    if not folder:
        pytest.skip("set JAXGMM_SPEECH to run the tests on real speech")
    return Path(folder)


@pytest.fixture
def compilations():
    seen = []

    def listen(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
