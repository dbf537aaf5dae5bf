"""Rows are padded, with zero weights, to one of a few lengths: each length costs a compilation."""

import math

import numpy as np

SMALLEST = 256
COARSE_LIMIT = 65536


def padded_length(rows: int, growth: int = 4) -> int:
    """Powers of ``growth`` while padding is cheap, then eighths of an octave, to spare memory."""
    if rows > COARSE_LIMIT:
        step = 1 << (rows.bit_length() - 4)
        return -(-rows // step) * step
    length = SMALLEST
    while length < rows:
        length *= growth
    return length


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """JAX's CPU backend takes a buffer on a 64-byte boundary without copying it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    begin = -raw.ctypes.data % 64
    return raw[begin : begin + size].view(dtype).reshape(shape)


def pad(
    x: np.ndarray, weights: np.ndarray | None, length: int, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    rows, padded_weights = aligned_zeros((length, x.shape[1]), dtype), aligned_zeros((length,), dtype)
    with np.errstate(over="ignore"):  # callers check the range, and say what to do
        rows[: len(x)] = x
    padded_weights[: len(x)] = 1 if weights is None else weights
    return rows, padded_weights
