"""Pooling and upsampling of NCHW arrays."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import optimization_barrier as barrier

from mcan_jax.ops.cpu.common import shift
from mcan_jax.ops.reductions import reduce_maximum


def space_to_depth(x: Array) -> Array:
    """Moves the four pixels of each 2×2 block to a new axis: [batch, 4, channels, height / 2, width / 2]."""
    batch, channels, height, width = x.shape
    blocks = barrier(x).reshape(batch, channels, height // 2, 2, width // 2, 2)
    return barrier(blocks.transpose(0, 3, 5, 1, 2, 4).reshape(batch, 4, channels, height // 2, width // 2))


def max_pool(x: Array) -> Array:
    return reduce_maximum(*jnp.unstack(space_to_depth(x), axis=1))


def average_rows(x: Array, *, window: int) -> Array:
    length = x.shape[-1]
    window = min(window, length)
    pooling_matrix = (np.arange(length)[:, None] // window == np.arange(length // window)) / np.float32(window)
    return barrier(barrier(x) @ pooling_matrix)


def build_interpolation_matrix(length: int, new_length: int) -> np.ndarray:
    """Returns the matrix [length, new_length] of linear interpolation with aligned corners."""
    positions = np.linspace(0, length - 1, new_length, dtype=np.float32)
    return np.maximum(1 - np.abs(positions - np.arange(length, dtype=np.float32)[:, None]), 0)


def upsample(x: Array) -> Array:
    (batch, channels, height, width), dtype = x.shape, x.dtype
    x = barrier(barrier(x) @ build_interpolation_matrix(width, 2 * width))
    neighbor_weights = (np.arange(height, dtype=x.dtype) / (2 * height - 1))[:, None]
    even_rows = x + neighbor_weights * (shift(x, 1, axis=2) - x)
    odd_rows = x + neighbor_weights[::-1] * (shift(x, -1, axis=2) - x)
    interleaved = barrier(jnp.stack([even_rows, odd_rows], 3, dtype=dtype))
    return interleaved.reshape(batch, channels, 2 * height, 2 * width)
