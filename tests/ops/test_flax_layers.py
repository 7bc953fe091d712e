"""On a CPU, built-in Flax layers use the CPU implementations, with the same values and gradients."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mcan_jax import ops
from tests.helpers.arrays import assert_close, make_random_variables, sample_normal
from tests.helpers.op_comparison import assert_implementations_agree

SUPPORTED_LAYERS = {
    "winograd": (nn.Conv(48, (3, 3)), (1, 14, 15, 48)),
    "valid": (nn.Conv(3, (3, 5), padding="VALID"), (2, 7, 8, 4)),
    "pointwise": (nn.Conv(3, (1, 1), strides=2), (2, 7, 8, 4)),
    "strided": (nn.Conv(3, (3, 3), strides=2), (2, 7, 8, 4)),
    "masked and reflected": (
        nn.Conv(3, (3, 3), padding="REFLECT", mask=sample_normal(3, 3, 4, 3) > 0),
        (7, 8, 4),
    ),
    "depthwise": (nn.Conv(4, (5, 5), strides=2, feature_group_count=4), (2, 8, 7, 4)),
    "transposed": (nn.ConvTranspose(3, (2, 2), (2, 2)), (2, 3, 4, 4)),
    "transposed, overlapping": (nn.ConvTranspose(3, (3, 4), (2, 2), use_bias=False), (2, 3, 4, 4)),
    "transposed, valid": (nn.ConvTranspose(3, (2, 5), (3, 2), padding="VALID"), (2, 3, 4, 4)),
    "transposed, with gaps": (nn.ConvTranspose(3, (1, 2), (2, 4)), (2, 3, 4, 4)),
    "norm": (nn.BatchNorm(use_running_average=False, momentum=0.7, epsilon=0.1), (2, 3, 4, 4)),
}
UNSUPPORTED_LAYERS = {
    "atrous": nn.Conv(3, (3, 3), kernel_dilation=2),
    "grouped": nn.Conv(4, (3, 3), feature_group_count=2),
    "one-dimensional": nn.Conv(4, 3),
    "bfloat16": nn.Conv(4, (3, 3), dtype=jnp.bfloat16),
    "flipped": nn.ConvTranspose(3, (2, 2), (2, 2), transpose_kernel=True),
    "norm over axis 1": nn.BatchNorm(use_running_average=False, axis=1),
    "norm in evaluation": nn.BatchNorm(use_running_average=True),
}


def trace_layer(layer, shape, platform):
    x = sample_normal(*shape)
    with ops.forms_for(platform):
        return str(
            jax.make_jaxpr(lambda variables: layer.apply(variables, x, mutable=True)[0])(
                make_random_variables(layer, x)
            )
        )


@pytest.mark.parametrize(("layer", "shape"), SUPPORTED_LAYERS.values(), ids=SUPPORTED_LAYERS)
def test_supported_layer_is_intercepted_with_same_results(layer, shape):
    assert trace_layer(layer, shape, "cpu") != trace_layer(layer, shape, "cuda")
    x = sample_normal(*shape)
    assert_implementations_agree(
        lambda variables, x: layer.apply(variables, x, mutable=True)[0], make_random_variables(layer, x), x
    )


@pytest.mark.parametrize("layer", UNSUPPORTED_LAYERS.values(), ids=UNSUPPORTED_LAYERS)
def test_unsupported_layer_is_not_intercepted(layer):
    assert trace_layer(layer, (2, 6, 6, 4), "cpu") == trace_layer(layer, (2, 6, 6, 4), "cuda")


class WrappedLayers(nn.Module):
    """Layers with tied weights, rematerialization, weight normalization and partitioning."""

    @nn.compact
    def __call__(self, x):
        partitioned_init = nn.with_partitioning(nn.initializers.ones, (None,))
        tied_conv, norm = (
            nn.Conv(4, (3, 3), bias_init=partitioned_init),
            nn.BatchNorm(momentum=0.5, scale_init=partitioned_init),
        )
        x = nn.remat(lambda module, x: module(x))(tied_conv, tied_conv(x))
        x = nn.WeightNorm(nn.Conv(4, (3, 3)))(norm(x, use_running_average=False))
        return norm(x, False)


def test_wrapped_layers_give_the_same_outputs_and_running_statistics():
    x, results = sample_normal(2, 6, 6, 4), []
    variables = make_random_variables(WrappedLayers(), x)
    for platform in ("cpu", "cuda"):
        with ops.forms_for(platform), jax.default_matmul_precision("highest"):
            results.append(jax.jit(lambda: WrappedLayers().apply(variables, x, mutable="batch_stats"))())
    assert_close(*results)
    before, after = (each["batch_stats"]["BatchNorm_0"]["var"] for each in (variables, results[0][1]))
    assert not np.allclose(before, after)
