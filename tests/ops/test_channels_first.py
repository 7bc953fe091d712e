"""The CPU implementation of each NCHW operation matches the reference values and gradients."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from mcan_jax.models import losses
from mcan_jax.ops import channels_first as ops
from tests.helpers.arrays import assert_close, sample_normal
from tests.helpers.op_comparison import assert_implementations_agree, assert_same_function


@pytest.mark.parametrize("kernel_size", [(1, 1), (3, 3), (1, 11), (11, 1), (5, 3)])
@pytest.mark.parametrize("spatial_shape", [(7, 12), (2, 1)])
def test_conv(kernel_size, spatial_shape):
    assert_implementations_agree(
        ops.conv, sample_normal(2, 3, *spatial_shape), sample_normal(*kernel_size, 3, 5)
    )


@pytest.mark.parametrize(("groups", "out_channels"), [(2, 10), (6, 6)])
def test_grouped_conv(groups, out_channels):
    assert_implementations_agree(
        partial(ops.conv, groups=groups),
        sample_normal(2, 6, 5, 7),
        sample_normal(3, 3, 6 // groups, out_channels),
    )


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize(
    ("kernel_size", "dilation", "batch_size"), [((5, 5), 1, 6), ((3, 3), 2, 5), ((7, 3), 3, 4), ((3, 3), 7, 1)]
)
def test_dilated_dense_and_depthwise_conv(groups, kernel_size, dilation, batch_size):
    assert_implementations_agree(
        partial(ops.conv, groups=groups, dilation=dilation),
        sample_normal(batch_size, 3, 8, 5),
        sample_normal(*kernel_size, 3 // groups, 3),
    )


def test_dynamic_conv_with_one_kernel_for_each_example():
    assert_implementations_agree(
        partial(ops.dynamic_conv, weights=None), sample_normal(3, 4, 5, 8), sample_normal(3, 3, 3, 4, 6)
    )


@pytest.mark.parametrize("shape", [(3, 4, 5, 8), (1, 2, 1, 1)])
def test_dynamic_conv(shape):
    assert_implementations_agree(
        ops.dynamic_conv, sample_normal(*shape), sample_normal(2, 3, 3, shape[1], 6), sample_normal(shape[0], 2)
    )


@pytest.mark.parametrize("has_ties", [False, True])
def test_conv_norm_pool(has_ties):
    conv_inputs = sample_normal(3, 3, 6, 10), sample_normal(2, 3, 3, 3, 8), sample_normal(3, 2)
    if has_ties:  # Small integers, whose sums are exact and often equal.
        conv_inputs = [np.round(array / 1.5) for array in conv_inputs]
    scale = sample_normal(8)
    assert scale.min() < 0 < scale.max()
    operation = partial(ops.conv_norm_pool, groups=4)
    assert_implementations_agree(operation, *conv_inputs, sample_normal(3, 8), scale, sample_normal(8, seed=2))


def test_group_norm_matches_flax():
    x, scale, bias = sample_normal(2, 12, 3, 5), sample_normal(12), sample_normal(12, seed=2)
    variables = {"params": {"scale": scale, "bias": bias}}
    expected = nn.GroupNorm(4, epsilon=1e-5).apply(variables, np.moveaxis(x, 1, 3))
    assert_close(ops.group_norm(x, scale, bias, groups=4), np.moveaxis(expected, 3, 1))


def test_max_pool_with_ties():
    assert_implementations_agree(ops.max_pool, np.round(sample_normal(2, 3, 6, 10)))


@pytest.mark.parametrize("length", [16, 4])
def test_average_rows(length):
    assert_implementations_agree(partial(ops.average_rows, window=7), sample_normal(2, 5, 3, length))


@pytest.mark.parametrize("spatial_shape", [(5, 8), (1, 2)])
def test_upsample(spatial_shape):
    def interpolate(x):
        for axis, length in enumerate(spatial_shape, start=2):
            positions = np.linspace(0, length - 1, 2 * length)
            x = jnp.apply_along_axis(partial(jnp.interp, positions, np.arange(length)), axis, x)
        return x

    assert_same_function(ops.upsample, interpolate, sample_normal(2, 3, *spatial_shape))
    assert_implementations_agree(ops.upsample, sample_normal(2, 3, *spatial_shape))


def test_cross_entropy_matches_optax_for_zero_and_large_logits():
    logits, targets = (
        np.round(sample_normal(2, 5, 7)) * 40 ** sample_normal(2, 1, 7),
        np.round(sample_normal(2, 5, 7, seed=1)) % 2,
    )
    assert_same_function(
        losses.cross_entropy,
        lambda *pair: optax.sigmoid_binary_cross_entropy(*pair).mean((1, 2)),
        logits,
        targets,
    )


def test_compiled_dynamic_conv_with_biases_matches_eager_result():
    """JAX 0.10 miscompiled this fusion of a weighted sum and a matrix product on a CPU."""

    def convolve(x, kernels, weights, biases):
        return ops.dynamic_conv(x, kernels, weights) + (weights @ biases)[..., None, None]

    inputs = [sample_normal(*shape) for shape in [(2, 3, 64, 96), (3, 3, 3, 3, 8), (2, 3), (3, 8)]]
    with jax.default_matmul_precision("highest"):
        assert_close(jax.jit(convolve)(*inputs), convolve(*inputs))
