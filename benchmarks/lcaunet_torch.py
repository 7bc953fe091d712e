"""The PyTorch reference of LCAUnet (docs/networks.md), for parity tests and as the speed baseline.

Submodules have the names of the Flax parameters, so that `torch_references` can convert the weights.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WINDOW_SIZE = 7
HEAD_DIM = 32


def make_conv(in_channels: int, out_channels: int, size: int = 3) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, size, padding=size // 2, bias=False)


def make_downsampling_conv(in_channels: int, out_channels: int) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 2, stride=2, bias=False)


class DifferenceConv(nn.Conv2d):
    """A pixel difference convolution. `kind` is C (central), A (angular), R (radial) or V (vanilla)."""

    def __init__(self, in_channels: int, out_channels: int, kind: str, groups: int = 1) -> None:
        super().__init__(in_channels, out_channels, 3, groups=groups, bias=False)
        self.kind = kind

    def forward(self, x: Tensor) -> Tensor:
        taps = self.weight.flatten(2)
        if self.kind == "C":
            taps = torch.cat([taps[..., :4], taps[..., 4:5] - taps.sum(-1, keepdim=True), taps[..., 5:]], -1)
        elif self.kind == "A":
            taps = taps - taps[..., [3, 0, 1, 6, 4, 2, 7, 8, 5]]
        elif self.kind == "R":
            radial_taps = taps.new_zeros(*taps.shape[:2], 25)
            radial_taps[..., [0, 2, 4, 10, 14, 20, 22, 24]] = taps[..., 1:]
            radial_taps[..., [6, 7, 8, 11, 13, 16, 17, 18]] = -taps[..., 1:]
            taps = radial_taps
        size = 5 if self.kind == "R" else 3
        return F.conv2d(x, taps.unflatten(-1, (size, size)), padding=size // 2, groups=self.groups)


class EdgeBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, kind: str) -> None:
        super().__init__()
        self.difference = DifferenceConv(in_channels, in_channels, kind, groups=in_channels)
        self.pointwise = make_conv(in_channels, out_channels, 1)
        self.shortcut = nn.Conv2d(in_channels, out_channels, 1) if kind == "C" else None

    def forward(self, x: Tensor) -> Tensor:
        if self.shortcut:
            x = F.max_pool2d(x, 2)
        return self.pointwise(F.relu(self.difference(x))) + (self.shortcut(x) if self.shortcut else x)


class EdgeTrunk(nn.Module):
    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.stem = DifferenceConv(3, widths[0], "C")
        self.stages = nn.ModuleList()
        for level, width in enumerate(widths):
            downsampling = [EdgeBlock(widths[level - 1], width, "C")] if level else []
            stage = nn.Module()
            stage.blocks = nn.Sequential(*downsampling, *(EdgeBlock(width, width, kind) for kind in "ARV"))
            self.stages.append(stage)

    def forward(self, x: Tensor) -> list[Tensor]:
        x = self.stem(x)
        return [x := stage.blocks(x) for stage in self.stages]


class Adapter(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.widen, self.narrow = (
            make_downsampling_conv(width, 2 * width),
            make_downsampling_conv(2 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(F.instance_norm(self.narrow(F.relu(F.instance_norm(self.widen(x))))))


def partition_windows(x: Tensor) -> Tensor:
    batch, height, width, channels = x.shape
    windows = x.view(batch, height // WINDOW_SIZE, WINDOW_SIZE, width // WINDOW_SIZE, WINDOW_SIZE, channels)
    return windows.transpose(2, 3).reshape(batch, -1, WINDOW_SIZE**2, channels)


class WindowAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.head_count = width // HEAD_DIM
        self.position_bias = nn.Parameter(0.02 * torch.randn(169, self.head_count))
        self.output = nn.Linear(width, width)
        positions = torch.cartesian_prod(torch.arange(WINDOW_SIZE), torch.arange(WINDOW_SIZE))
        offsets = positions[:, None] - positions + 6
        self.register_buffer("position_index", 13 * offsets[..., 0] + offsets[..., 1], persistent=False)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, shifted: bool = False) -> Tensor:
        batch, height, width, channels = query.shape
        q, k, v = (
            partition_windows(x).unflatten(-1, (self.head_count, -1)).transpose(2, 3)
            for x in (query, key, value)
        )
        scores = q @ k.transpose(-1, -2) / HEAD_DIM**0.5 + self.position_bias[self.position_index].permute(
            2, 0, 1
        )
        if shifted:
            region = query.new_zeros(1, height, width, 1)
            region[:, -3:] += 1
            region[:, :, -3:] += 2
            region = partition_windows(region)
            scores = scores - 100 * (region != region.transpose(-1, -2))[:, :, None]
        attended = (scores.softmax(-1) @ v).transpose(2, 3)
        windows = attended.reshape(
            batch, height // WINDOW_SIZE, width // WINDOW_SIZE, WINDOW_SIZE, WINDOW_SIZE, channels
        )
        return self.output(windows.transpose(2, 3).reshape(batch, height, width, channels))


def drop_path(x: Tensor, rate: float, training: bool) -> Tensor:
    return x * F.dropout(x.new_ones(len(x), 1, 1, 1), rate, training)


class Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.narrow(F.gelu(self.widen(self.norm(x))))


class SwinBlock(nn.Module):
    def __init__(self, width: int, shifted: bool, rate: float) -> None:
        super().__init__()
        self.shifted, self.rate = shifted, rate
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.attention, self.mlp = WindowAttention(width), Mlp(width)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(x).roll((-3, -3), (1, 2)) if self.shifted else self.norm(x)
        y = self.attention(*self.qkv(y).chunk(3, -1), self.shifted)
        x = x + drop_path(y.roll((3, 3), (1, 2)) if self.shifted else y, self.rate, self.training)
        return x + drop_path(self.mlp(x), self.rate, self.training)


class SwinStage(nn.Module):
    def __init__(self, level: int, width: int, size: int, rates: list[float]) -> None:
        super().__init__()
        self.level = level
        self.norm = nn.LayerNorm(2 * width if level else width)
        self.entry = nn.Linear(2 * width, width, bias=False) if level else nn.Conv2d(3, width, 4, stride=4)
        blocks = (
            SwinBlock(width, index % 2 == 1 and size > WINDOW_SIZE, rate) for index, rate in enumerate(rates)
        )
        self.blocks = nn.Sequential(*blocks)

    def forward(self, x: Tensor) -> Tensor:
        if not self.level:
            return self.blocks(self.norm(self.entry(x).permute(0, 2, 3, 1)))
        merged = torch.cat([x[:, 0::2, 0::2], x[:, 1::2, 0::2], x[:, 0::2, 1::2], x[:, 1::2, 1::2]], -1)
        return self.blocks(self.entry(self.norm(merged)))


class LCAF(nn.Module):
    def __init__(self, edge_width: int, width: int, size: int, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.edge_norm, self.edge_projection = (
            nn.LayerNorm((edge_width, size, size)),
            make_conv(edge_width, width, 1),
        )
        self.body_norm = nn.LayerNorm(width)
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.attention, self.mlp = WindowAttention(width), Mlp(width)

    def forward(self, edge: Tensor, body: Tensor) -> Tensor:
        query = self.query(self.edge_projection(self.edge_norm(edge)).permute(0, 2, 3, 1))
        attended = self.attention(query, *self.key_value(self.body_norm(body)).chunk(2, -1))
        x = body + drop_path(attended, self.rate, self.training)
        return x + drop_path(self.mlp(x), self.rate, self.training)


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first, self.second = make_conv(in_channels, out_channels), make_conv(out_channels, out_channels)
        self.shortcut = make_conv(in_channels, out_channels) if in_channels != out_channels else None

    def forward(self, x: Tensor) -> Tensor:
        y = F.instance_norm(self.second(F.leaky_relu(F.instance_norm(self.first(x)), 0.02)))
        return F.leaky_relu(y + (F.instance_norm(self.shortcut(x)) if self.shortcut else x), 0.02)


class Modulation(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = make_conv(width, width), make_conv(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(F.leaky_relu(self.first(x), 0.2))


class FusionBlock(nn.Module):
    def __init__(self, deep_width: int, width: int, guided: bool) -> None:
        super().__init__()
        self.skip, self.deep = ResidualBlock(width, width), ResidualBlock(deep_width, deep_width)
        self.enlarge = nn.ConvTranspose2d(deep_width, width, 4, stride=2, padding=1, bias=False)
        self.gain, self.offset = (Modulation(width), Modulation(width)) if guided else (None, None)
        self.merge = ResidualBlock(2 * width, width)

    def forward(self, deep: Tensor, skip: Tensor) -> Tensor:
        skip, prior = self.skip(skip), F.instance_norm(self.enlarge(self.deep(deep)))
        if self.gain and self.offset:
            prior = skip * self.gain(prior) + torch.sigmoid(self.offset(prior))
        return self.merge(torch.cat([prior, skip], 1))


class LCAUnetDecoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.full_detail, self.half_detail = make_conv(3, width), make_downsampling_conv(width, width)
        widths = [factor * width for factor in (16, 8, 4, 2, 1, 1)]
        self.fusers = nn.ModuleList(FusionBlock(widths[i], widths[i + 1], guided=i < 3) for i in range(5))

    def forward(self, images: Tensor, fused: list[Tensor]) -> Tensor:
        full_detail = F.relu(F.instance_norm(self.full_detail(images)))
        skips = [full_detail, F.relu(F.instance_norm(self.half_detail(full_detail))), *fused]
        x = skips.pop()
        for block in self.fusers:
            x = block(x, skips.pop())
        return x


class LCAUnet(nn.Module):
    """Maps images [batch, 3, size, size] to mask logits and four edge logits, each [batch, 1, size, size]."""

    def __init__(
        self, size: int = 224, *, width: int = 96, edge_width: int = 60, depths: Sequence[int] = (2, 2, 6, 2)
    ) -> None:
        super().__init__()
        rates = [chunk.tolist() for chunk in torch.linspace(0, 0.25, sum(depths), device="cpu").split(depths)]
        edge_widths = [factor * edge_width for factor in (1, 2, 4, 4)]
        self.edge_trunk = EdgeTrunk(edge_widths)
        self.adapters = nn.ModuleList(map(Adapter, edge_widths))
        self.swin, self.heads = nn.Module(), nn.Module()
        self.swin.stages = nn.ModuleList(
            SwinStage(level, width << level, size >> (level + 2), rates[level]) for level in range(4)
        )
        self.fusions = nn.ModuleList(
            LCAF(edge_widths[level], width << level, size >> (level + 2), rates[level][-1])
            for level in range(4)
        )
        self.decoder = LCAUnetDecoder(width // 2)
        self.heads.mask = make_conv(width // 2, 1, 1)
        self.heads.edges = nn.ModuleList(nn.Conv2d(channels, 1, 1) for channels in edge_widths)

    def forward(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        edges = [adapter(trunk) for adapter, trunk in zip(self.adapters, self.edge_trunk(images), strict=True)]
        x, fused = images, []
        for stage, fusion, edge in zip(self.swin.stages, self.fusions, edges, strict=True):
            x = fusion(edge, stage(x))
            fused.append(x.permute(0, 3, 1, 2))
        edge_logits = [
            F.interpolate(head(edge), images.shape[2:], mode="bilinear")
            for head, edge in zip(self.heads.edges, edges, strict=True)
        ]
        return self.heads.mask(self.decoder(images, fused)), edge_logits
