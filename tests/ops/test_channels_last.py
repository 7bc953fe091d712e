"""The CPU implementation of each NHWC operation matches the reference values and gradients."""

from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest

from mcan_jax.ops import channels_last as ops
from mcan_jax.ops import gelu, standardise
from tests.helpers.arrays import assert_close, sample_normal
from tests.helpers.op_comparison import assert_implementations_agree, assert_same_function


@pytest.mark.parametrize("kernel_size", [(1, 1), (3, 3), (1, 11), (11, 1), (5, 3)])
@pytest.mark.parametrize("spatial_shape", [(7, 12), (2, 1)])
def test_conv(kernel_size, spatial_shape):
    assert_implementations_agree(
        ops.conv, sample_normal(2, *spatial_shape, 3), sample_normal(*kernel_size, 3, 5)
    )


@pytest.mark.parametrize("spatial_shape", [(16, 20), (14, 17)])
def test_winograd_conv(spatial_shape):
    assert_implementations_agree(ops.conv, sample_normal(2, *spatial_shape, 48), sample_normal(3, 3, 48, 50))


@pytest.mark.parametrize("kernel_size", [(3, 3), (1, 5)])
def test_im2col_conv(kernel_size):
    assert_implementations_agree(ops.conv, sample_normal(2, 7, 4, 128), sample_normal(*kernel_size, 128, 130))


def test_winograd_conv_at_low_resolution():
    assert_implementations_agree(ops.conv, sample_normal(8, 6, 7, 128), sample_normal(3, 3, 128, 130))


@pytest.mark.parametrize(("size", "stride"), [(1, 2), (3, 2), (5, 3), (7, 2)])
@pytest.mark.parametrize("spatial_shape", [(6, 8), (7, 5)])
def test_strided_conv(size, stride, spatial_shape):
    assert_implementations_agree(
        partial(ops.conv, stride=stride), sample_normal(2, *spatial_shape, 3), sample_normal(size, size, 3, 5)
    )


@pytest.mark.parametrize("size", [3, 5])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("shape", [(2, 4, 9, 5), (1, 1, 1, 5)])
def test_depthwise_conv(size, stride, shape):
    assert_implementations_agree(
        partial(ops.depthwise_conv, stride=stride), sample_normal(*shape), sample_normal(size, size, 1, 5)
    )


def test_depthwise_conv_with_sparse_kernel():
    taps = ((0, 0), (1, 3), (4, 2))
    tap_mask = np.zeros((5, 5, 1, 1), np.float32)
    tap_mask[tuple(zip(*taps, strict=True))] = 1
    assert_implementations_agree(
        lambda x, kernel: ops.depthwise_conv(x, kernel * tap_mask, taps=taps),
        sample_normal(2, 6, 7, 3),
        sample_normal(5, 5, 1, 3),
    )


@pytest.mark.parametrize("size", [2, 4])
def test_patch_conv(size):
    assert_implementations_agree(ops.patch_conv, sample_normal(2, 4, 12, 3), sample_normal(size, size, 3, 5))


@pytest.mark.parametrize("spatial_shape", [(3, 5), (1, 1)])
def test_transposed_conv(spatial_shape):
    assert_implementations_agree(
        ops.transposed_conv, sample_normal(2, *spatial_shape, 3), sample_normal(4, 4, 3, 5)
    )


@pytest.mark.parametrize("activation", [nn.relu, nn.hard_swish, lambda x: x])
def test_batch_norm(activation):
    inputs = 2 + sample_normal(2, 3, 5, 6), 2 * sample_normal(6), sample_normal(6, seed=2)
    assert_implementations_agree(partial(ops.batch_norm, activation=activation), *inputs)


def test_batch_norm_matches_flax():
    x, scale, bias = 2 + sample_normal(2, 3, 5, 6), sample_normal(6), sample_normal(6, seed=2)
    norm = nn.BatchNorm(use_running_average=False, momentum=0)
    expected, updated = norm.apply({"params": {"scale": scale, "bias": bias}}, x, mutable="batch_stats")
    batch_stats = updated["batch_stats"]
    actual = ops.batch_norm(x, scale, bias, activation=nn.relu)
    assert_close(actual, (nn.relu(expected), batch_stats["mean"], batch_stats["var"]))


@pytest.mark.parametrize("axes", [(1, 2), (-1,), (-3, -2, -1)])
def test_standardise(axes):
    x = sample_normal(2, 3, 5, 6)
    assert_close(standardise(x, axes), jax.nn.standardize(x, axes, epsilon=1e-5))
    assert_implementations_agree(lambda x: standardise(x, axes), x)


def test_standardise_with_epsilon():
    x = 1e-3 * sample_normal(2, 6)
    assert_close(standardise(x, (-1,), 1e-6), jax.nn.standardize(x, -1, epsilon=1e-6))
    assert_implementations_agree(lambda x: standardise(x, (-1,), 1e-6), x)


@pytest.mark.parametrize("spatial_shape", [(6, 10), (7, 5)])
def test_overlapping_max_pool_with_ties_and_negative_values(spatial_shape):
    assert_implementations_agree(ops.overlapping_max_pool, np.round(sample_normal(2, *spatial_shape, 3)) - 1)


def test_gelu():
    assert_implementations_agree(gelu, 3 * sample_normal(100))


def test_max_pool_with_ties():
    flax_max_pool = partial(nn.max_pool, window_shape=(2, 2), strides=(2, 2))
    assert_same_function(ops.max_pool, flax_max_pool, np.round(sample_normal(2, 6, 10, 3)))
