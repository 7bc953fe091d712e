import jax
import numpy as np
import pytest

from lesion_io.errors import UserError
from mcan_jax import ops
from mcan_jax.models.interface import get_variable_shapes
from mcan_jax.models.mobile_unet import MobileUNet
from tests.helpers.arrays import assert_close, count_elements, sample_normal

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shapes():
    return get_variable_shapes(MobileUNet(), image_size=32)


def test_parameter_count_per_module(shapes):
    assert {name: count_elements(weights) for name, weights in shapes["params"].items()} == {
        "encoder": 2_971_952,
        "decoder": 194_450,
    }
    assert shapes["batch_stats"].keys() == {"encoder", "decoder"}


def test_unsupported_sizes_and_widths_are_rejected():
    with pytest.raises(UserError, match="multiples of 32"):
        MobileUNet().check_size(160, 100)
    with pytest.raises(UserError, match="four widths"):
        MobileUNet(widths=(16, 32))


def test_outputs_gradients_and_batch_stats_match_pytorch(shapes):
    torch = pytest.importorskip("torch")
    from benchmarks import mobile_unet_torch, torch_references

    torch.manual_seed(0)
    reference = mobile_unet_torch.MobileUNet().double()
    with torch.no_grad():
        for weights in reference.parameters():
            if weights.ndim == 1:
                weights += 0.2 * torch.randn_like(weights)
    images, cotangent = sample_normal(2, 64, 96, 3), sample_normal(2, 64, 96)
    expected = reference(torch.from_numpy(images).double().permute(0, 3, 1, 2))
    ((expected["mask"] + expected["slope"]) * torch.from_numpy(cotangent)).mean().backward()

    def compute_loss(params, batch_stats):
        variables = {"params": params, "batch_stats": batch_stats}
        outputs, updated = MobileUNet().apply(variables, images, train=True, mutable="batch_stats")
        return ((outputs["mask"] + outputs["slope"]) * cotangent).mean(), (outputs, updated["batch_stats"])

    params = jax.tree.map(np.float32, torch_references.to_flax_params(reference, shapes["params"]))
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), shapes["batch_stats"])
    with ops.forms_for("cpu"):
        gradients, (outputs, batch_stats) = jax.jit(jax.grad(compute_loss, has_aux=True))(params, zeros)
    assert_close(outputs, {name: output.detach().numpy() for name, output in expected.items()}, 1e-3)
    assert_close(
        gradients, torch_references.to_flax_params(reference, params, gradients=True), 5e-3, floor=1e-3
    )
    assert_close(batch_stats["encoder"]["last"]["mean"], reference.encoder.last.norm.running_mean.numpy(), 1e-3)
