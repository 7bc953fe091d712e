"""The PyTorch reference of mcan_jax/models/unet.py, written with built-in layers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LEVEL_COUNT = 4


def _make_double_conv(in_channels: int, features: int) -> nn.Sequential:
    layers = []
    for channels in (in_channels, features):
        convolution = nn.Conv2d(channels, features, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(features), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(LEVEL_COUNT)]
        self.encoder = nn.ModuleList(map(_make_double_conv, [3, *widths[:-1]], widths, strict=True))
        self.bottom = _make_double_conv(widths[-1], 2 * widths[-1])
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * features, features, 2, 2) for features in widths)
        self.decoder = nn.ModuleList(_make_double_conv(2 * features, features) for features in widths)
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        x, skips = images, []
        for block in self.encoder:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for level in reversed(range(LEVEL_COUNT)):
            x = self.decoder[level](torch.cat([skips[level], self.up[level](x)], 1))
        return self.head(x)
