"""LCAUnet's edge encoder: the PiDiNet trunk (Su et al., ICCV 2021), its adapters and its weight loader."""

import re
from pathlib import Path
from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from lesion_io.errors import UserError
from mcan_jax.models.encoders.weight_conversion import apply_rename_rules, convert_weights
from mcan_jax.models.initializers import uniform
from mcan_jax.models.interface import Params
from mcan_jax.models.layers import Conv, PatchConv
from mcan_jax.ops import channels_last

DifferenceKind = Literal["vanilla", "central", "angular", "radial"]
BLOCK_KINDS: tuple[DifferenceKind, ...] = ("angular", "radial", "vanilla")
ANGULAR_NEIGHBOR_INDICES = (3, 0, 1, 6, 4, 2, 7, 8, 5)  # The counterclockwise neighbor of each 3×3 tap.
NEIGHBOR_OFFSETS = [(row, column) for row in (-1, 0, 1) for column in (-1, 0, 1) if row or column]


def build_difference_matrix(kind: DifferenceKind) -> np.ndarray:
    """Returns the linear map [size, size, 9] from the nine stored taps to the equivalent standard kernel."""
    if kind == "radial":  # Outer pixel minus inner pixel, in each direction. Tap 0 is unused.
        matrix = np.zeros((5, 5, 9), np.float32)
        for tap, (row, column) in enumerate(NEIGHBOR_OFFSETS, start=1):
            matrix[2 + 2 * row, 2 + 2 * column, tap] = 1
            matrix[2 + row, 2 + column, tap] = -1
        return matrix
    flat_matrix = np.eye(9, dtype=np.float32)
    if kind == "central":  # Each pixel minus the center pixel.
        flat_matrix[4] -= 1
    if kind == "angular":  # Each pixel minus its neighbor around the center.
        flat_matrix -= flat_matrix[list(ANGULAR_NEIGHBOR_INDICES)]
    return flat_matrix.reshape(3, 3, 9)


class DifferenceConv(nn.Module):
    """A pixel difference convolution: dense if `features` is given, and depthwise otherwise."""

    kind: DifferenceKind
    features: int | None = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        in_features, out_features = (x.shape[-1], self.features) if self.features else (1, x.shape[-1])
        taps = self.param("kernel", uniform(fan=9 * in_features), (3, 3, in_features, out_features))
        matrix = build_difference_matrix(self.kind)
        taps = taps.reshape(9, in_features, out_features)
        kernel = jnp.tensordot(matrix, taps, 1, precision="highest").astype(x.dtype)
        if self.features:
            return channels_last.conv(x, kernel)
        nonzero_taps = tuple(tap for tap in np.ndindex(matrix.shape[:2]) if matrix[tap].any())
        return channels_last.depthwise_conv(x, kernel, taps=nonzero_taps)


class EdgeBlock(nn.Module):
    """A residual block of a depthwise `DifferenceConv` and a 1×1 convolution. `downsample` max-pools first."""

    features: int
    kind: DifferenceKind
    downsample: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        init = uniform(fan=x.shape[-1])
        shortcut = x
        if self.downsample:
            x = channels_last.max_pool(x)
            shortcut = Conv(self.features, (1, 1), use_bias=True, kernel_init=init, name="shortcut")(x)
        differences = nn.relu(DifferenceConv(self.kind, name="difference")(x))
        return shortcut + Conv(self.features, (1, 1), kernel_init=init, name="pointwise")(differences)


class EdgeStage(nn.Module):
    """The trunk's blocks at one resolution."""

    features: int
    downsample: bool

    def setup(self) -> None:
        downsampling = [EdgeBlock(self.features, "central", downsample=True)] if self.downsample else []
        self.blocks = [*downsampling, *(EdgeBlock(self.features, kind) for kind in BLOCK_KINDS)]

    def __call__(self, x: Array) -> Array:
        for block in self.blocks:
            x = block(x)
        return x


class EdgeTrunk(nn.Module):
    """Maps NHWC images to feature maps at strides 1, 2, 4 and 8."""

    width: int = 60

    def setup(self) -> None:
        self.stem = DifferenceConv("central", self.width)
        self.stages = [EdgeStage(self.width * factor, downsample=factor > 1) for factor in (1, 2, 4, 4)]

    def __call__(self, images: Array) -> list[Array]:
        x, feature_maps = self.stem(images), []
        for stage in self.stages:
            x = stage(x)
            feature_maps.append(x)
        return feature_maps


class Adapter(nn.Module):
    """Downsamples a trunk feature map by 4, to the body encoder's resolution, and keeps its channel count."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        channels = x.shape[-1]
        x = nn.relu(channels_last.instance_norm(PatchConv(2 * channels, name="widen")(x)))
        return nn.relu(channels_last.instance_norm(PatchConv(channels, name="narrow")(x)))


DOWNLOAD_HINT = "Download trained_models/table5_pidinet.pth from https://github.com/hellozhuo/pidinet."
IGNORED_TENSORS = r"^(dilations|attentions|conv_reduces|classifier)\."  # PiDiNet's side-output heads.
FLAX_TO_PIDINET = {r"^stem": "init_block", r"difference": "conv1", r"pointwise": "conv2", r"kernel$": "weight"}


def load_weights(source: str, template: Params) -> Params:
    """Loads the PiDiNet checkpoint file `source` into the structure of `template`. Requires PyTorch."""
    path = Path(source).expanduser()
    if not path.is_file():
        raise UserError(f"pretrained.pidinet is '{source}', which is not a file. {DOWNLOAD_HINT}")
    try:
        import torch
    except ImportError:
        raise UserError(
            'Reading the PiDiNet checkpoint requires PyTorch. In a clone, run: pip install ".[torch]"'
        ) from None
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)["state_dict"]
        tensors = {name.removeprefix("module."): tensor.numpy() for name, tensor in state.items()}
    except Exception as error:  # The exception type depends on the invalid file's content.
        raise UserError(
            f"{path} is not a PiDiNet checkpoint ({type(error).__name__}). {DOWNLOAD_HINT}"
        ) from error
    return convert_weights(
        tensors, template, get_tensor_names=_get_tensor_names, ignore_pattern=IGNORED_TENSORS, source=source
    )


def _get_tensor_names(path: str) -> list[str]:
    one_based_path = re.sub(
        r"stages_(\d)\.blocks_(\d)", lambda match: f"block{int(match[1]) + 1}_{int(match[2]) + 1}", path
    )
    return [apply_rename_rules(one_based_path, FLAX_TO_PIDINET)]
