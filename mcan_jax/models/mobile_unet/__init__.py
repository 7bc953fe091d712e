"""The MobileUNet model: a lightweight U-Net with a MobileNetV3 encoder."""

from mcan_jax.models.mobile_unet.model import MobileUNet

__all__ = ["MobileUNet"]
