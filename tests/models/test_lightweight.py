"""SCSONet, MALUNet and EGE-UNet."""

import jax
import numpy as np
import pytest

from mcan_jax import ops
from mcan_jax.models import interface, losses
from mcan_jax.models.ege_unet import EGEUNet
from mcan_jax.models.malunet import MALUNet
from mcan_jax.models.scsonet import SCSONet
from tests.helpers.arrays import assert_close, count_elements, get_param_shapes, sample_normal

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("model", "count"), [(SCSONet(), 159_439), (MALUNet(), 177_943), (EGEUNet(), 53_374)])
def test_parameter_count_matches_the_authors_code(model, count):
    assert count_elements(get_param_shapes(model, image_size=32)) == count


def test_deep_supervision_can_be_disabled():
    assert list(interface.get_supervision_weights(EGEUNet()).values()) == [1, 0.5, 0.4, 0.3, 0.2, 0.1]
    assert interface.get_supervision_weights(EGEUNet(deep_supervision=False)) == {"mask": 1}


@pytest.mark.parametrize("model", [SCSONet(), MALUNet(), EGEUNet()], ids=lambda model: type(model).__name__)
def test_logits_loss_and_gradients_match_pytorch(model):
    torch = pytest.importorskip("torch")
    from benchmarks import lightweight_torch, torch_losses, torch_references

    torch.manual_seed(0)
    reference, has_levels = getattr(lightweight_torch, type(model).__name__)(), isinstance(model, EGEUNet)
    compute_reference_loss = (
        torch_losses.compute_ege_unet_loss if has_levels else torch_losses.compute_mcan_loss
    )
    with torch.no_grad():
        for key, weights in reference.named_parameters():
            if weights.ndim == 1 or key.endswith("grid"):
                weights += 0.3 * torch.randn_like(weights)
    images = sample_normal(3, 96, 128, 3) * (1 + sample_normal(3, 1, 1, 3))
    masks = (sample_normal(3, 96, 128) > 0.5).astype(np.float32)

    reference_outputs = reference.double()(torch.from_numpy(images).double().permute(0, 3, 1, 2).contiguous())
    expected_loss = compute_reference_loss(reference_outputs, torch.from_numpy(masks).double()[:, None])
    expected_loss.backward()
    expected_logits = reference_outputs[0] if has_levels else reference_outputs

    shapes = interface.get_variable_shapes(model, image_size=32)
    statistics = jax.tree.map(lambda leaf: np.ones(leaf.shape), interface.get_mutable_collections(shapes))

    def compute_loss_and_logits(params, images, masks):
        keys = jax.random.split(jax.random.key(0), len(images))
        outputs, _ = interface.apply_train(model, {"params": params, **statistics}, images, keys)
        weights = interface.get_supervision_weights(model)
        loss = sum(weight * losses.bce_dice(outputs[key], masks).mean() for key, weight in weights.items())
        return loss, outputs["mask"]

    params = torch_references.to_flax_params(reference, shapes["params"])
    with ops.forms_for("cpu"):
        (loss, logits), gradients = jax.jit(jax.value_and_grad(compute_loss_and_logits, has_aux=True))(
            params, images, masks
        )
    assert float(loss) == pytest.approx(expected_loss.item(), rel=1e-5)
    assert_close(logits, expected_logits.detach().numpy()[:, 0])
    assert_close(
        gradients, torch_references.to_flax_params(reference, params, gradients=True), 2e-3, floor=1e-4
    )
