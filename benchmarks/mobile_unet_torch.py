"""The PyTorch reference of MobileUNet, for parity tests and as the speed baseline.

Submodules have the names of the Flax parameters, so that `torch_references` can convert the weights.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Copied from the Flax model, so that the baseline script does not pay for importing JAX.
STEM_WIDTH, LAST_WIDTH = 16, 960
STAGES = (  # Each block's kernel size, expanded channels, output channels and stride.
    ((3, 16, 16, 1),),
    ((3, 64, 24, 2), (3, 72, 24, 1)),
    ((5, 72, 40, 2), (5, 120, 40, 1), (5, 120, 40, 1)),
    ((3, 240, 80, 2), (3, 200, 80, 1), (3, 184, 80, 1), (3, 184, 80, 1)),
    ((3, 480, 112, 1), (3, 672, 112, 1)),
    ((5, 672, 160, 2), (5, 960, 160, 1), (5, 960, 160, 1)),
)
RELU_STAGES, SQUEEZE_EXCITE_STAGES, OUTPUT_STAGES = (0, 1, 2), (2, 4, 5), (1, 2, 4)


class ConvNorm(nn.Module):
    def __init__(self, in_channels, out_channels, kernel_size=1, stride=1, *, groups=1, activation=nn.Identity):
        super().__init__()
        self.conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False
        )
        self.norm = nn.BatchNorm2d(out_channels)
        self.activation = activation(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.norm(self.conv(x)))


class SqueezeExcite(nn.Module):
    def __init__(self, channels):
        super().__init__()
        hidden_channels = 8 * math.ceil(channels / 32)
        self.squeeze, self.excite = nn.Linear(channels, hidden_channels), nn.Linear(hidden_channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return x * F.hardsigmoid(self.excite(F.relu(self.squeeze(x.mean((2, 3))))))[..., None, None]


class InvertedResidual(nn.Module):
    def __init__(self, in_channels, config, stage):
        super().__init__()
        kernel_size, hidden_channels, out_channels, stride = config
        activation = nn.ReLU if stage in RELU_STAGES else nn.Hardswish
        self.widen = (
            ConvNorm(in_channels, hidden_channels, activation=activation)
            if hidden_channels != in_channels
            else nn.Identity()
        )
        self.depthwise = ConvNorm(
            hidden_channels, hidden_channels, kernel_size, stride, groups=hidden_channels, activation=activation
        )
        self.gate = SqueezeExcite(hidden_channels) if stage in SQUEEZE_EXCITE_STAGES else nn.Identity()
        self.narrow = ConvNorm(hidden_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        y = self.narrow(self.gate(self.depthwise(self.widen(x))))
        return x + y if x.shape == y.shape else y


class MobileNetV3(nn.Module):
    def __init__(self):
        super().__init__()
        width = STEM_WIDTH
        self.stem = ConvNorm(3, width, 3, 2, activation=nn.Hardswish)
        self.block = nn.ModuleList(nn.Sequential() for _ in STAGES)
        for stage, block_configs in enumerate(STAGES):
            for config in block_configs:
                self.block[stage].append(InvertedResidual(width, config, stage))
                _, _, width, _ = config
        self.last = ConvNorm(width, LAST_WIDTH, activation=nn.Hardswish)

    def forward(self, images: Tensor) -> list[Tensor]:
        x, skips = self.stem(images), []
        for stage, blocks in enumerate(self.block):
            x = blocks(x)
            if stage in OUTPUT_STAGES:
                skips.append(x)
        return [*skips, self.last(x)]


def upsample(x: Tensor, factor: int) -> Tensor:
    return F.interpolate(x, scale_factor=factor, mode="bilinear")


def upsample_outputs(decoded: Tensor) -> dict[str, Tensor]:
    logits, slope = decoded.split(1, 1)
    return {"mask": upsample(logits, 4)[:, 0], "slope": upsample(2 * F.softplus(slope), 4)[:, 0]}


class MobileUNetDecoder(nn.Module):
    def __init__(self, widths, skip_widths=(24, 40, 112, LAST_WIDTH)):
        super().__init__()
        self.context = nn.Linear(skip_widths[-1], widths[-1])
        self.lateral = nn.ModuleList(nn.Conv2d(*pair, 1) for pair in zip(skip_widths, widths, strict=True))
        self.merge = nn.ModuleList(
            ConvNorm(width, widths[max(level - 1, 0)], 3, activation=nn.ReLU)
            for level, width in enumerate(widths)
        )
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, skips: list[Tensor]) -> Tensor:
        gate = torch.sigmoid(self.context(skips[3].mean((2, 3))))
        x = self.merge[3](self.lateral[3](skips[3]) * gate[..., None, None])
        for level in (2, 1, 0):
            x = self.merge[level](upsample(x, 2) + self.lateral[level](skips[level]))
        return 4 * self.head(x)


class MobileUNet(nn.Module):
    def __init__(self, widths=(16, 32, 64, 64)):
        super().__init__()
        self.encoder, self.decoder = MobileNetV3(), MobileUNetDecoder(widths)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return upsample_outputs(self.decoder(self.encoder(images)))
