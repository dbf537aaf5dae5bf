import subprocess
import sys

# Asked which interface it was built for, this handler leaves the answer at 0.0, which XLA refuses.
PROGRAM = """
import ctypes, types, jax, numpy, jaxgmm
jax.config.update("jax_num_cpu_devices", 2)  # an error, had importing started the backend
handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda frame: None)
jaxgmm.runtime.native._module = lambda: types.SimpleNamespace(handler=lambda: jax.ffi.pycapsule(handler))
print(jaxgmm.has_cpu_kernel())
model = jaxgmm.GMM(numpy.ones(1, "f4"), numpy.zeros((1, 1), "f4"), numpy.ones((1, 1), "f4"))
print(f"{jax.jit(jaxgmm.log_prob)(model, numpy.zeros((9, 1), 'f4'))[0]:.4f}")
"""


def test_jax_starts_without_a_kernel_that_it_refuses():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.stdout.split() == ["False", "-0.9189"], done.stderr
