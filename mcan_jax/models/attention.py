"""Transformer layers used by Swin, ConvNeXt and LCAF. Each computes in the dtype of its input."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mcan_jax import ops
from mcan_jax.models.initializers import normal

WINDOW_SIZE = 7
SHIFT_SIZE = WINDOW_SIZE // 2
HEAD_DIM = 32
WEIGHT_INIT = normal(0.02)


def apply_dense(x: Array, features: int, *, name: str, use_bias: bool = True) -> Array:
    """Applies a new `nn.Dense` submodule called `name` to `x`."""
    return nn.Dense(features, use_bias, dtype=x.dtype, kernel_init=WEIGHT_INIT, name=name)(x)


class LayerNorm(nn.Module):
    """Layer normalization over the last `rank` axes, with an elementwise scale and bias."""

    rank: int = 1
    epsilon: float = ops.NORM_EPSILON

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-self.rank :])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-self.rank :])
        return (ops.standardise(x, tuple(range(-self.rank, 0)), self.epsilon) * scale + bias).astype(x.dtype)


class Mlp(nn.Module):
    """A pre-norm transformer MLP with an expansion ratio of 4. `epsilon` is that of its norm."""

    epsilon: float = ops.NORM_EPSILON

    @nn.compact
    def __call__(self, x: Array) -> Array:
        normalized = LayerNorm(epsilon=self.epsilon, name="norm")(x)
        hidden = ops.gelu(apply_dense(normalized, 4 * x.shape[-1], name="widen"))
        return apply_dense(hidden, x.shape[-1], name="narrow")


class WindowAttention(nn.Module):
    """Multi-head attention within 7×7 windows of NHWC inputs, followed by an output projection.

    Attributes:
        shifted: Whether the inputs are cyclically shifted. Attention across the wrap-around is then masked.
    """

    shifted: bool = False

    @nn.compact
    def __call__(self, query: Array, key: Array, value: Array, *, output_size: tuple[int, ...] = ()) -> Array:
        """`output_size` is the height and width to which the result of padded inputs is cropped."""
        _, height, width, channels = query.shape
        head_count = channels // HEAD_DIM
        bias_table = self.param("position_bias", WEIGHT_INIT, ((2 * WINDOW_SIZE - 1) ** 2, head_count))
        bias = bias_table.T[:, _build_relative_position_index()]
        if self.shifted:
            bias += _build_shifted_window_mask(height, width)

        query, key, value = (_partition_windows(x, head_count) for x in (query, key, value))
        scores = jnp.einsum(
            "bwhqc,bwhkc->bwhqk", query * HEAD_DIM**-0.5, key, preferred_element_type=jnp.float32
        )
        attended = ops.softmax(scores + bias).astype(value.dtype) @ value
        merged = _merge_windows(attended, height, width)[:, *map(slice, output_size)]
        return apply_dense(merged, channels, name="output")


def _partition_windows[AnyArray: (Array, np.ndarray)](x: AnyArray, head_count: int) -> AnyArray:
    """Reshapes [batch, height, width, channels] to [batch, windows, heads, window pixels, head dim]."""
    batch, height, width, channels = x.shape
    row_count, column_count, head_dim = height // WINDOW_SIZE, width // WINDOW_SIZE, channels // head_count
    windows = x.reshape(batch, row_count, WINDOW_SIZE, column_count, WINDOW_SIZE, head_count, head_dim)
    return windows.transpose(0, 1, 3, 5, 2, 4, 6).reshape(batch, -1, head_count, WINDOW_SIZE**2, head_dim)


def _merge_windows(x: Array, height: int, width: int) -> Array:
    """Inverts `_partition_windows`."""
    batch, _, head_count, _, _ = x.shape
    row_count, column_count = height // WINDOW_SIZE, width // WINDOW_SIZE
    windows = x.reshape(batch, row_count, column_count, head_count, WINDOW_SIZE, WINDOW_SIZE, -1)
    return windows.transpose(0, 1, 4, 2, 5, 3, 6).reshape(batch, height, width, -1)


def _build_relative_position_index() -> np.ndarray:
    """Returns the index into the position bias table for each (query, key) pair of a window."""
    rows, columns = np.divmod(np.arange(WINDOW_SIZE**2), WINDOW_SIZE)
    row_offsets = rows[:, None] - rows + WINDOW_SIZE - 1
    column_offsets = columns[:, None] - columns + WINDOW_SIZE - 1
    return row_offsets * (2 * WINDOW_SIZE - 1) + column_offsets


def _build_shifted_window_mask(height: int, width: int) -> np.ndarray:
    """Returns an additive attention mask: −100 for pixel pairs that only the cyclic shift made adjacent."""
    regions = (np.arange(height)[:, None] >= height - SHIFT_SIZE) + 2 * (np.arange(width) >= width - SHIFT_SIZE)
    regions = _partition_windows(regions[None, :, :, None], head_count=1)
    return np.where(regions == regions.swapaxes(-1, -2), 0, -100).astype(np.float32)


def sample_drop_path_scales(keys: Array | None, rates: np.ndarray) -> Array:
    """Samples the stochastic depth scale of each residual branch and example.

    Args:
        keys: One PRNG key per example, or None in evaluation, where every scale is 1.
        rates: The drop probability of each branch.

    Returns:
        [*rates.shape, batch, 1, 1, 1]: 0 for a dropped branch, and 1 / (1 − rate) otherwise.
    """
    if keys is None:
        return jnp.ones((*rates.shape, 1, 1, 1, 1))
    samples = jax.vmap(lambda key: jax.random.uniform(key, rates.shape), out_axes=-1)(keys)
    return ((samples >= rates[..., None]) / (1 - rates[..., None]))[..., None, None, None]
