"""PyTorch references of MALUNet, SCSONet and EGE-UNet, for parity tests and as speed baselines.

Submodules have the names of the Flax parameters, so that `torch_references` can convert the weights.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.mcan_torch import WIDTHS, ChannelReconstruction, PartialConv, upsample

BlockFactory = Callable[[int, int], nn.Module]  # (in_channels, out_channels) -> block


def make_conv(in_channels: int, out_channels: int) -> nn.Module:
    return nn.Conv2d(in_channels, out_channels, 3, padding=1)


def make_depthwise_conv(channels: int, kernel_size: tuple[int, int] = (3, 3), dilation: int = 1) -> nn.Module:
    padding = (dilation * (kernel_size[0] // 2), dilation * (kernel_size[1] // 2))
    return nn.Conv2d(channels, channels, kernel_size, padding=padding, dilation=dilation, groups=channels)


def make_sequence(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layers))


def resize(x: Tensor, shape: Sequence[int]) -> Tensor:
    return F.interpolate(x, shape, mode="bilinear", align_corners=True)


class SixLevelUNet(nn.Module):
    def __init__(self, make_encoder_block: BlockFactory, make_decoder_block: BlockFactory) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(
            (make_conv if index < 3 else make_encoder_block)(*widths)
            for index, widths in enumerate(pairwise((3, *WIDTHS)))
        )
        self.decoder = nn.ModuleList(
            (make_decoder_block if index < 3 else make_conv)(*widths)
            for index, widths in enumerate(pairwise(WIDTHS[::-1]))
        )
        self.encoder_norms = nn.ModuleList(nn.GroupNorm(4, width) for width in WIDTHS[:5])
        self.decoder_norms = nn.ModuleList(nn.GroupNorm(4, width) for width in WIDTHS[4::-1])
        self.head = nn.Conv2d(WIDTHS[0], 1, 1)

    def encode(self, x: Tensor) -> list[Tensor]:
        feature_maps = []
        for block, norm in zip(self.encoder, self.encoder_norms, strict=False):
            x = F.gelu(F.max_pool2d(norm(block(x)), 2))
            feature_maps.append(x)
        return [*feature_maps, F.gelu(self.encoder[5](x))]

    def decode(self, x: Tensor, get_skip: Callable[[int, Tensor], Tensor]) -> Tensor:
        for index, (block, norm) in enumerate(zip(self.decoder, self.decoder_norms, strict=True)):
            x = norm(block(x))
            x = F.gelu(upsample(x) if index else x)
            x = x + get_skip(4 - index, x)
        return upsample(self.head(x))


class AttentionBridge(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.spatial = nn.Conv2d(2, 1, 7, padding=9, dilation=3)
        self.channel_conv = nn.Conv1d(1, 1, 3, padding=1, bias=False)
        self.channel = nn.Linear(sum(WIDTHS[:5]), sum(WIDTHS[:5]))

    def forward(self, skips: Sequence[Tensor]) -> list[Tensor]:
        gated = [x * self.spatial(torch.stack([x.mean(1), x.max(1).values], 1)).sigmoid() for x in skips]
        summed = list(map(torch.add, skips, gated, strict=True))
        means = torch.cat([x.mean((2, 3)) for x in summed], 1)
        gates = self.channel(self.channel_conv(means[:, None])[:, 0]).sigmoid()[..., None, None]
        return list(map(torch.addcmul, gated, summed, gates.split(WIDTHS[:5], 1), strict=True))


class BridgedUNet(SixLevelUNet):
    def __init__(self, make_encoder_block: BlockFactory, make_decoder_block: BlockFactory) -> None:
        super().__init__(make_encoder_block, make_decoder_block)
        self.bridge = AttentionBridge()

    def forward(self, images: Tensor) -> Tensor:
        *skips, x = self.encode(images)
        skips = self.bridge(skips)
        return self.decode(x, lambda level, _: skips[level])


def make_separable_conv(in_channels: int, out_channels: int, size: int) -> nn.Module:
    return make_sequence(
        depthwise=make_depthwise_conv(in_channels, (size, size)),
        norm=nn.GroupNorm(4, in_channels),
        pointwise=nn.Conv2d(in_channels, out_channels, 1),
    )


class DilatedGatedAttention(nn.Module):
    def __init__(self, channels: int, out_channels: int) -> None:
        super().__init__()
        self.dilated = nn.ModuleDict(
            {str(rate): make_depthwise_conv(channels // 4, dilation=rate) for rate in (7, 5, 2, 1)}
        )
        self.norm, self.mix = nn.GroupNorm(4, channels), nn.Conv2d(channels, channels, 1)
        self.gate, self.value = (make_separable_conv(channels, channels, size) for size in (3, 5))
        self.output = make_separable_conv(channels, out_channels, 3)
        self.shortcut = nn.Conv2d(channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        groups = [conv(group) for conv, group in zip(self.dilated.values(), x.chunk(4, 1), strict=True)]
        x = F.gelu(self.mix(self.norm(torch.cat(groups, 1))))
        return F.gelu(self.output(self.gate(x).sigmoid() * F.gelu(self.value(x)))) + self.shortcut(x)


class ExternalAttention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.query = nn.Conv2d(channels, channels, 1)
        self.keys = nn.Conv1d(channels, 4 * channels, 1, bias=False)
        self.values = nn.Conv1d(4 * channels, channels, 1, bias=False)
        self.output, self.norm = nn.Conv2d(channels, channels, 1, bias=False), nn.GroupNorm(4, channels)

    def forward(self, x: Tensor) -> Tensor:
        attention = self.keys(self.query(x).flatten(2)).softmax(2)
        attended = self.values(attention / (1e-9 + attention.sum(1, keepdim=True)))
        return F.gelu(x + self.norm(self.output(attended.view_as(x))))


class MALUNet(BridgedUNet):
    def __init__(self) -> None:
        super().__init__(
            lambda a, b: make_sequence(external=ExternalAttention(a), gated=DilatedGatedAttention(a, b)),
            lambda a, b: make_sequence(gated=DilatedGatedAttention(a, b), external=ExternalAttention(b)),
        )


class ODConv(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.squeeze, self.norm = nn.Linear(in_channels, 16, bias=False), nn.BatchNorm1d(16)
        self.tap_gate, self.input_gate, self.output_gate = (
            nn.Linear(16, size) for size in (9, in_channels, out_channels)
        )
        self.weight = nn.Parameter(torch.randn(1, out_channels, in_channels, 3, 3) / 9)

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        hidden = F.relu(self.norm(self.squeeze(x.mean((2, 3)))))
        kernels = (
            self.weight
            * self.tap_gate(hidden).sigmoid().view(batch, 1, 1, 3, 3)
            * self.input_gate(hidden).sigmoid().view(batch, 1, channels, 1, 1)
            * self.output_gate(hidden).sigmoid().view(batch, -1, 1, 1, 1)
        )
        y = F.conv2d(x.reshape(1, -1, height, width), kernels.flatten(0, 1), padding=1, groups=batch)
        return y.view(batch, -1, height, width)


class HardSpatialReconstruction(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.randn(channels, 1, 1))
        self.bias = nn.Parameter(torch.zeros(channels, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            normalized = F.group_norm(x.reshape(len(x), 16, -1), 16).view(x.shape)
            is_informative = (normalized * self.scale + self.bias) * self.scale / self.scale.sum() >= 0
        informative = x * is_informative
        return informative + (x - informative).roll(x.shape[1] // 2, 1)


class MultiScaleAttention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        size = channels // 8
        self.axis, self.conv = nn.Conv1d(size, size, 1), make_conv(size, size)
        self.norm = nn.GroupNorm(size, size)

    def forward(self, x: Tensor) -> Tensor:
        groups = x.reshape(8 * len(x), -1, *x.shape[2:])
        row_gate, column_gate = (self.axis(groups.mean(axis)).sigmoid() for axis in (3, 2))
        branches = [self.norm(groups * row_gate[..., None] * column_gate[:, :, None]), self.conv(groups)]
        first, second = (
            source.mean((2, 3)).softmax(1)[:, None] @ target.flatten(2)
            for source, target in zip(branches, branches[::-1], strict=True)
        )
        return (groups * (first + second).sigmoid().unflatten(2, x.shape[2:])).reshape(x.shape)


class SCSONet(BridgedUNet):
    def __init__(self) -> None:
        def make_scconv(channels: int) -> dict[str, nn.Module]:
            return {"spatial": HardSpatialReconstruction(channels), "channel": ChannelReconstruction(channels)}

        super().__init__(
            lambda a, b: make_sequence(
                **make_scconv(a), partial=PartialConv(a), conv=make_conv(a, b), attention=MultiScaleAttention(b)
            ),
            lambda a, b: make_sequence(
                conv=make_conv(a, b), partial=PartialConv(b), **make_scconv(b), attention=MultiScaleAttention(b)
            ),
        )
        self.encoder[1], self.decoder[4] = ODConv(WIDTHS[0], WIDTHS[1]), ODConv(WIDTHS[1], WIDTHS[0])


class ChannelNorm(nn.LayerNorm):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_contiguous():  # Channels-last, where PyTorch's kernel needs no transpose.
            return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        centered = x - x.mean(1, keepdim=True)
        normalized = centered * (centered.square().mean(1, keepdim=True) + self.eps).rsqrt()
        return torch.addcmul(self.bias[:, None, None], normalized, self.weight[:, None, None])


class LearnedGate(nn.Module):
    def __init__(self, channels: int, *, has_rows: bool, has_columns: bool) -> None:
        super().__init__()
        self.grid = nn.Parameter(torch.ones(1, channels, 8 if has_rows else 1, 8 if has_columns else 1))
        self.depthwise = make_depthwise_conv(channels, (3 if has_rows else 1, 3 if has_columns else 1))
        self.pointwise = nn.Conv2d(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        shape = [x.shape[axis] if self.grid.shape[axis] > 1 else 1 for axis in (2, 3)]
        return x * self.pointwise(F.gelu(self.depthwise(resize(self.grid, shape))))


class HadamardAttention(nn.Module):
    def __init__(self, channels: int, out_channels: int) -> None:
        super().__init__()
        size = channels // 4
        self.input_norm, self.output_norm = ChannelNorm(channels), ChannelNorm(channels)
        self.pixel_gate = LearnedGate(size, has_rows=True, has_columns=True)
        self.row_gate = LearnedGate(size, has_rows=True, has_columns=False)
        self.column_gate = LearnedGate(size, has_rows=False, has_columns=True)
        self.group_pointwise, self.group_depthwise = nn.Conv2d(size, size, 1), make_depthwise_conv(size)
        self.depthwise, self.pointwise = make_depthwise_conv(channels), nn.Conv2d(channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        first, second, third, fourth = self.input_norm(x).chunk(4, 1)
        fourth = self.group_depthwise(F.gelu(self.group_pointwise(fourth)))
        x = torch.cat([self.pixel_gate(first), self.row_gate(second), self.column_gate(third), fourth], 1)
        return self.pointwise(F.gelu(self.depthwise(self.output_norm(x))))


class GroupAggregationBridge(nn.Module):
    def __init__(self, channels: int, deeper_channels: int) -> None:
        super().__init__()
        size, rates = channels // 2 + 1, (1, 2, 5, 7)
        self.project = nn.Conv2d(deeper_channels, channels, 1)
        self.group_norms = nn.ModuleDict({str(rate): ChannelNorm(size) for rate in rates})
        self.dilated = nn.ModuleDict({str(rate): make_depthwise_conv(size, dilation=rate) for rate in rates})
        self.norm, self.fuse = ChannelNorm(4 * size), nn.Conv2d(4 * size, channels, 1)

    def forward(self, skip: Tensor, deeper_skip: Tensor, logits: Tensor) -> Tensor:
        projected = resize(self.project(deeper_skip), skip.shape[2:])
        groups = [
            self.dilated[rate](self.group_norms[rate](torch.cat([*pair, logits], 1)))
            for rate, *pair in zip(self.dilated, projected.chunk(4, 1), skip.chunk(4, 1), strict=True)
        ]
        return self.fuse(self.norm(torch.cat(groups, 1)))


class EGEUNet(SixLevelUNet):
    """Returns the logits, and those of each level from the highest resolution to the lowest."""

    def __init__(self) -> None:
        super().__init__(HadamardAttention, HadamardAttention)
        self.bridge = nn.ModuleList(GroupAggregationBridge(*widths) for widths in pairwise(WIDTHS))
        self.level_heads = nn.ModuleList(nn.Conv2d(width, 1, 1) for width in WIDTHS[:5])

    def forward(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        skips, level_logits = self.encode(images), []

        def apply_bridge(level: int, x: Tensor) -> Tensor:
            logits = self.level_heads[level](x)
            level_logits.insert(0, resize(logits, images.shape[2:]))
            skips[level] = self.bridge[level](skips[level], skips[level + 1], logits)
            return skips[level]

        return self.decode(skips[5], apply_bridge), level_logits
