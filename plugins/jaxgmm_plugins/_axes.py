"""Working along a model's axes, whether its components share them or have their own."""

from jax import Array

from jaxgmm import GMM, backend


def as_stack(axes: Array) -> Array:
    """(K, D, D) axes as they are, and shared ones as (1, D, D), which broadcasts over the components."""
    return axes.reshape(-1, *axes.shape[-2:])


def along_axes(model: GMM, vectors: Array) -> Array:
    """(K, D) one vector for each component, taken from the data's coordinates to that component's axes."""
    if model.axes is None:
        return vectors
    return backend.matmul(vectors[:, None], as_stack(model.axes))[:, 0]
