"""Compares the values and gradients of two implementations of an operation."""

import jax

from mcan_jax import ops
from tests.helpers.arrays import assert_close, sample_normal


def compute_value_and_gradients(function, *inputs, platform="cuda"):
    def compute_vjp(*inputs):
        value, vjp_fn = jax.vjp(function, *inputs)
        return value, vjp_fn(jax.tree.map(lambda leaf: sample_normal(*leaf.shape, seed=1), value))

    with ops.forms_for(platform), jax.default_matmul_precision("highest"):  # Disables TF32 on a GPU.
        return jax.jit(compute_vjp)(*inputs)


def assert_implementations_agree(operation, *inputs):
    assert_close(
        *(compute_value_and_gradients(operation, *inputs, platform=platform) for platform in ("cpu", "cuda"))
    )


def assert_same_function(function, reference, *inputs):
    assert_close(
        compute_value_and_gradients(function, *inputs), compute_value_and_gradients(reference, *inputs)
    )
