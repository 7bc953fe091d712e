"""The reference implementations are the default, and support every JAX transformation and platform."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mcan_jax import ops
from mcan_jax.models.encoders.mobilenet import BlockConfig, InvertedResidual
from mcan_jax.models.interface import get_variable_shapes
from mcan_jax.models.lcaunet import LCAUnet
from mcan_jax.models.mcan import AEAM, MCAN, DynamicConv, ISDConv
from mcan_jax.models.mobile_unet import MobileUNet
from tests.helpers.arrays import assert_close, make_random_variables, sample_normal

BLOCKS = [AEAM(), DynamicConv(16), ISDConv(16)]
MOBILE_BLOCK = InvertedResidual(BlockConfig(3, 16, 8), use_relu=False, use_squeeze_excite=True)
MODELS_AND_SIZES = [
    (MCAN(), 32),
    (MobileUNet(), 32),
    (LCAUnet(width=32, edge_width=4, depths=(1, 1, 1, 1)), 224),
]


def test_forms_for_is_thread_local_and_part_of_jit_cache_key():
    function = jax.jit(lambda x: ops.barrier(x) + 1)

    def has_barrier():
        return "optimization_barrier" in function.lower(1.0).as_text()

    assert not has_barrier()
    with ops.forms_for("cpu"), ThreadPoolExecutor() as pool:
        assert has_barrier()
        assert not pool.submit(has_barrier).result()
        with ops.forms_for("gpu"):
            assert not has_barrier()
    assert not has_barrier()


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: type(block).__name__)
def test_vmapped_init_matches_init_per_key(block):
    keys = jax.random.split(jax.random.key(0), 2)

    def init(key):
        return block.init(key, sample_normal(1, 4, 4, 8))

    stacked, second = jax.jit(lambda keys: (jax.vmap(init)(keys), init(keys[1])))(keys)
    assert_close(jax.tree.map(lambda weights: weights[1], stacked), second, 0)
    assert any(not np.array_equal(*weights) for weights in jax.tree.leaves(stacked))


@pytest.mark.parametrize(
    ("block", "kwargs"), [*((block, {}) for block in BLOCKS), (MOBILE_BLOCK, {"train": True})]
)
def test_reference_jvp_matches_cpu_gradient(block, kwargs):
    x, tangent = sample_normal(2, 8, 8, 8), sample_normal(2, 8, 8, 8, seed=1)
    variables = make_random_variables(block, x, **kwargs)

    def compute_loss(x):
        return jnp.sin(block.apply(variables, x, mutable="batch_stats", **kwargs)[0]).sum()

    _, derivative = jax.jit(lambda x: jax.jvp(compute_loss, (x,), (tangent,)))(x)
    with ops.forms_for("cpu"):
        gradient = jax.jit(jax.grad(compute_loss))(x)
    assert derivative == pytest.approx(np.vdot(gradient, tangent), rel=1e-3)


@pytest.mark.parametrize(("model", "size"), MODELS_AND_SIZES, ids=["mcan", "mobile_unet", "lcaunet"])
def test_gpu_program_has_convolutions_and_no_barriers_for_symbolic_batch(model, size):
    def compute_loss(variables, images):
        return model.apply(variables, images, train=False)["mask"].sum()

    images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), size, size, 3), jnp.float32)
    with ops.forms_for("cuda"):
        exporter = jax.export.export(jax.jit(jax.grad(compute_loss)), platforms=["cuda"])
        program = exporter(get_variable_shapes(model, image_size=size), images).mlir_module()
    assert program.count("stablehlo.convolution") > 50
    assert "optimization_barrier" not in program
