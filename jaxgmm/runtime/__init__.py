"""How the mathematics runs: on NumPy or JAX arrays, eagerly or compiled, and on which devices."""
