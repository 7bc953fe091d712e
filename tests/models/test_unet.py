import jax
import pytest

from lesion_io.errors import UserError
from mcan_jax.models import macs
from mcan_jax.models.interface import get_variable_shapes
from mcan_jax.models.unet import AttentionGate, AttentionUNet, UNet
from tests.helpers.arrays import count_elements, make_random_variables, sample_normal


@pytest.mark.parametrize(("model", "count"), [(UNet(), 31_037_633), (AttentionUNet(), 31_388_201)])
def test_parameter_count_and_outputs(model, count):
    variables = get_variable_shapes(model, image_size=16)
    assert count_elements(variables["params"]) == count
    logits, updated = jax.eval_shape(
        lambda variables: model.apply(variables, sample_normal(2, 16, 48, 3), True, mutable="batch_stats"),
        variables,
    )
    assert logits.shape == (2, 16, 48)
    assert updated["batch_stats"] == variables["batch_stats"]


def test_unet_mac_count_matches_formula():
    widths = [3, 8, 16, 32, 64, 128]
    encoder = sum(9 * (widths[level] + widths[level + 1]) * widths[level + 1] / 4**level for level in range(5))
    decoder = sum((2 + 9 * 3) * widths[level + 1] ** 2 / 4**level for level in range(4))
    model = UNet(width=8)
    assert macs.count(model, get_variable_shapes(model, image_size=32), image_size=32) == 32**2 * (
        encoder + decoder + 8
    )


def test_attention_gate_is_constant_across_channels():
    skip, decoded = sample_normal(2, 4, 4, 6), sample_normal(2, 4, 4, 6, seed=1)
    variables = make_random_variables(AttentionGate(), skip, decoded, True)
    gated, _ = jax.jit(lambda: AttentionGate().apply(variables, skip, decoded, True, mutable="batch_stats"))()
    weights = jax.device_get(gated) / skip
    assert 0 < weights.min() < weights.max() < 1
    assert weights.std(-1).max() < 1e-6


def test_check_size_rejects_unsupported_size():
    with pytest.raises(UserError, match="multiples of 16"):
        UNet().check_size(100, 128)
