import flax.linen as nn
import jax
import pytest

from mcan_jax import ops
from mcan_jax.models import macs
from mcan_jax.models.interface import get_variable_shapes
from mcan_jax.models.lcaunet import LCAUnet
from mcan_jax.models.mcan import MCAN
from mcan_jax.models.mobile_unet import MobileUNet


class SingleLayerModel(nn.Module):
    layer: object

    @nn.compact
    def __call__(self, images, train):
        return images[..., 0] + self.layer(images).mean()


def count_macs(model, size):
    return macs.count(model, get_variable_shapes(model, image_size=size), image_size=size)


def scan_dense_three_times(x):
    repeat = nn.scan(
        lambda layer, x, _: (layer(x), None), variable_axes={"params": 0}, split_rngs={"params": True}, length=3
    )
    return repeat(nn.Dense(3), x, None)[0]


@pytest.mark.parametrize(
    ("layer", "macs_per_pixel"),
    [
        (lambda x: nn.Conv(5, (3, 3))(x), 9 * 3 * 5),
        (lambda x: nn.Conv(5, (3, 3), kernel_dilation=2)(x), 9 * 3 * 5),
        (lambda x: nn.Conv(4, (3, 3), strides=2)(x), 9 * 3 * 4 // 4),
        (lambda x: nn.Conv(6, (3, 3), feature_group_count=3)(x), 9 * 6),
        (lambda x: nn.ConvTranspose(5, (2, 2), (2, 2))(x), 4 * 3 * 5),
        (lambda x: nn.ConvTranspose(5, (3, 3), (2, 2), padding="VALID")(x), 9 * 3 * 5),
        (lambda x: nn.remat(nn.Dense)(5)(x), 3 * 5),
        (scan_dense_three_times, 3 * 3 * 3),
        (lambda x: nn.MultiHeadAttention(1)(x.reshape(1, 64, 3)), 4 * 3 * 3 + 2 * 64 * 3),
        (lambda x: jax.image.resize(x, (1, 16, 16, 3), "bilinear"), 0),
    ],
)
def test_mac_count_of_builtin_layers(layer, macs_per_pixel):
    assert count_macs(SingleLayerModel(layer), 8) == 64 * macs_per_pixel


@pytest.mark.parametrize(("model", "tolerance"), [(MCAN(), 1e-3), (LCAUnet(), 1e-4), (MobileUNet(), 0)])
def test_mac_count_matches_pytorch_flop_counter(model, tolerance):
    torch = pytest.importorskip("torch")
    from benchmarks import operations

    model_class, size = operations.REFERENCE_MODELS[type(model).__name__]
    with torch.device("meta"):
        expected = operations.count_macs(model_class(), size)
    with ops.forms_for("cpu"):  # The CPU implementations must not change the count.
        assert count_macs(model, size) == pytest.approx(expected, rel=tolerance)
