"""The PyTorch reference of EncoderUNet: timm's encoders, under the decoder of the MobileUNet reference."""

import importlib
import importlib.util
import sys
from typing import Any
from unittest import mock

import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.mobile_unet_torch import MobileUNetDecoder, upsample_outputs

TIMM_NAMES = {
    "mobilenetv3_large": "mobilenetv3_large_100",
    "resnet18": "resnet18",
    "resnet50": "resnet50",
    "convnext_tiny": "convnext_tiny",
    "swin_tiny": "swin_tiny_patch4_window7_224",
}
PRE_NORM_ENCODERS = ("convnext_tiny", "swin_tiny")
TORCHVISION_MODULES = ("", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets")


def import_timm() -> Any:
    """Imports timm, which imports torchvision although these encoders do not use it."""
    if "timm" in sys.modules or importlib.util.find_spec("torchvision"):
        return importlib.import_module("timm")
    stubs = {f"torchvision{module}": mock.MagicMock() for module in TORCHVISION_MODULES}
    sys.modules.update(stubs)
    try:
        return importlib.import_module("timm")
    finally:
        for name in stubs:  # Otherwise transformers would detect torchvision.
            del sys.modules[name]


class TimmEncoder(nn.Module):
    """Maps NCHW images to four NCHW feature maps. The weights are those of `hub_name`, or else random."""

    def __init__(self, name: str, *, hub_name: str = ""):
        super().__init__()
        self.is_swin = name == "swin_tiny"
        options = {"strict_img_size": False, "drop_path_rate": 0.0} if self.is_swin else {}
        self.model = import_timm().create_model(
            f"hf-hub:{hub_name}" if hub_name else TIMM_NAMES[name],
            pretrained=bool(hub_name),
            features_only=True,
            **options,
        )
        self.widths = self.model.feature_info.channels()[-4:]

    def forward(self, images: Tensor) -> list[Tensor]:
        return [x.permute(0, 3, 1, 2) if self.is_swin else x for x in self.model(images)[-4:]]


class EncoderUNet(nn.Module):
    def __init__(self, encoder="resnet18", widths=(16, 32, 64, 64)):
        super().__init__()
        self.encoder, self.normalizes_skips = TimmEncoder(encoder), encoder in PRE_NORM_ENCODERS
        self.decoder = MobileUNetDecoder(widths, self.encoder.widths)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        skips = self.encoder(images)
        if self.normalizes_skips:
            skips = [F.layer_norm(x.permute(0, 2, 3, 1), x.shape[1:2]).permute(0, 3, 1, 2) for x in skips]
        return upsample_outputs(self.decoder(skips))
