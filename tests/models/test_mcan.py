import jax
import numpy as np
import pytest

import mcan_jax
from lesion_io.errors import UserError
from mcan_jax import ops
from mcan_jax.models import losses
from mcan_jax.models.interface import init_variables
from mcan_jax.models.mcan import AEAM, MCAN, DynamicConv, ISDConv
from mcan_jax.onnx import graph_cache
from mcan_jax.storage.model_file import write_model_file
from mcan_jax.storage.sources import open_model
from mcan_jax.storage.trust import TrustPolicy
from tests.helpers import user_models
from tests.helpers.arrays import (
    assert_close,
    count_elements,
    get_param_shapes,
    make_random_params,
    sample_normal,
)
from tests.helpers.random_models import create_random_model

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({}, 132_689),
        ({"aeam": False, "inception": False}, 145_213),
        ({"inception": False}, 149_373),
        ({"aeam": False}, 128_529),
        ({"dynamic_kernels": 1}, 126_445),
        ({"dynamic_kernels": 4}, 144_793),
        ({"soft_gate": True}, 132_689 + 416),
    ],
)
def test_parameter_count(fields, count):
    assert count_elements(get_param_shapes(MCAN(**fields), image_size=32)) == count


@pytest.mark.parametrize(("block", "channels"), [(AEAM(), 8), (DynamicConv(16), 16), (ISDConv(16), 16)])
def test_exported_blocks_accept_nhwc_inputs(block, channels):
    x = sample_normal(2, 6, 10, 8)
    assert jax.eval_shape(block.apply, {"params": make_random_params(block, x)}, x).shape == (
        2,
        6,
        10,
        channels,
    )


def test_init_rejects_unsupported_image_size():
    with pytest.raises(UserError, match="multiples of 32"):
        get_param_shapes(MCAN(), image_size=100)


def test_initial_weights_depend_on_seed_and_have_he_variance():
    first, second = (init_variables(MCAN(aeam=False), seed=seed, image_size=32)["params"] for seed in (0, 1))
    assert np.std(first["encoder_6"]["conv"]["kernel"]) == pytest.approx((2 / (9 * 64)) ** 0.5, rel=0.03)
    assert np.std(first["encoder_3"]["kernels"]) == pytest.approx((2 / (9 * 24)) ** 0.5, rel=0.03)
    assert not np.allclose(first["head"]["kernel"], second["head"]["kernel"])
    squeezes = first["encoder_4"]["channel"]
    assert not np.allclose(squeezes["squeeze_upper"]["kernel"], squeezes["squeeze_lower"]["kernel"])


@pytest.mark.parametrize(
    ("fields", "shape", "platform"),
    [
        ({}, (128, 128), "cpu"),
        ({"soft_gate": True, "inception": False, "aeam": False, "dynamic_kernels": 3}, (64, 96), "cuda"),
    ],
)
def test_logits_loss_and_gradients_match_pytorch(fields, shape, platform):
    torch = pytest.importorskip("torch")
    from benchmarks import mcan_torch, torch_losses, torch_references

    torch.manual_seed(0)
    reference, model = mcan_torch.MCAN(**fields), MCAN(**fields)
    with torch.no_grad():
        for name, weights in reference.named_parameters():
            if weights.ndim == 1 or name.endswith("bias"):
                weights += 0.3 * torch.randn_like(weights)
        reference.encoder_norms[0].weight[::3] *= -1
    images = 0.5 + 0.2 * sample_normal(2, *shape, 3) + 0.2 * sample_normal(2, 1, 1, 3)
    masks = (sample_normal(2, *shape) > 0.5).astype(np.float32)

    expected_logits = reference(torch.from_numpy(images).permute(0, 3, 1, 2).contiguous())
    expected_loss = torch_losses.compute_mcan_loss(expected_logits, torch.from_numpy(masks)[:, None])
    expected_loss.backward()

    def compute_loss_and_logits(params, images, masks):
        outputs = model.apply({"params": params}, images, train=True)
        return losses.bce_dice(outputs["mask"], masks).mean(), outputs["mask"]

    params = torch_references.to_flax_params(reference, get_param_shapes(model, image_size=32))
    grad_fn = jax.jit(jax.value_and_grad(compute_loss_and_logits, has_aux=True))
    with ops.forms_for(platform):
        (loss, logits), gradients = grad_fn(params, images, masks)
    assert float(loss) == pytest.approx(expected_loss.item(), rel=1e-5)
    assert_close(logits, expected_logits.detach().numpy()[:, 0])
    assert_close(
        gradients, torch_references.to_flax_params(reference, params, gradients=True), 2e-3, floor=1e-4
    )


def test_built_in_blocks_as_custom_blocks_give_the_same_model():
    custom = MCAN(skip_block="mcan_jax.models.mcan:AEAM", stage_block=ISDConv)
    images = sample_normal(1, 32, 32, 3)
    variables = {"params": make_random_params(MCAN(), images, False)}
    expected, actual = (
        jax.jit(model.apply, static_argnums=2)(variables, images, False) for model in (MCAN(), custom)
    )
    assert_close(actual, expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.skip_block": "CBAM"}, "'CBAM' is not a block"),
        ({"model.skip_block": "flax.linen:Conv"}, "needs a default"),
        ({"model.stage_block": user_models.GateBlock}, r"As encoder_4, .* must return \[1, 16, 16, 32\]"),
    ],
)
def test_invalid_custom_block_is_rejected_with_the_config(overrides, message):
    with pytest.raises(UserError, match=message):
        mcan_jax.get_config("mcan", overrides)


@pytest.mark.parametrize("field", ["model.skip_block", "model.stage_block"])
def test_model_file_with_a_custom_block_needs_trust_and_runs_in_jax(tmp_path, field):
    config = mcan_jax.get_config("mcan", {field: user_models.BatchNormBlock, "data.image_size": 32})
    write_model_file(create_random_model(config), path := tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="BatchNormBlock, and importing it would run its code"):
        mcan_jax.load(path)
    model = open_model(path, TrustPolicy(trust_all=True))
    assert "batch_stats" in model.variables and graph_cache.load_graph(model) is None
