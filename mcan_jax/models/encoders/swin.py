"""The Swin-T encoder (Liu et al., ICCV 2021) of EncoderUNet and LCAUnet, and the loader of its weights."""

import re

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from mcan_jax.models.attention import SHIFT_SIZE, WINDOW_SIZE, LayerNorm, Mlp, WindowAttention, apply_dense
from mcan_jax.models.encoders.base import Encoder
from mcan_jax.models.encoders.weight_conversion import apply_rename_rules, convert_weights, read_tensors
from mcan_jax.models.interface import Params
from mcan_jax.models.layers import PatchConv
from mcan_jax.pretrained.swin import HUB_NAME, HUB_REVISION

TINY_WIDTH, TINY_DEPTHS = 96, (2, 2, 6, 2)


def _pad_to_windows(x: Array, pixel: Array) -> Array:
    """Appends rows and columns of `pixel`, [channels], until the windows tile `x`."""
    padding = [(0, -size % WINDOW_SIZE) for size in x.shape[1:3]]
    if not np.any(padding):
        return x
    is_padding = np.pad(np.zeros(x.shape[1:3], np.float32), padding, constant_values=1)
    return jnp.pad(x, [(0, 0), *padding, (0, 0)]) + (is_padding[..., None] * pixel).astype(x.dtype)


class SwinBlock(nn.Module):
    """Window attention and an MLP. A `shifted` block offsets its windows by half the window size."""

    shifted: bool

    @nn.compact
    def __call__(self, x: Array, drop_path_scales: Array) -> Array:
        """`drop_path_scales` holds the stochastic depth scales of the two residual branches."""
        shift = SHIFT_SIZE if self.shifted else 0
        y = jnp.roll(LayerNorm(name="norm")(x), (-shift, -shift), (1, 2))
        qkv = apply_dense(y, 3 * x.shape[-1], name="qkv")
        # timm pads with zeros before this layer, which gives the same values with more matrix products.
        qkv = _pad_to_windows(qkv, self.variables["params"]["qkv"]["bias"])
        query, key, value = jnp.split(qkv, 3, axis=-1)
        y = WindowAttention(self.shifted, name="attention")(query, key, value, output_size=x.shape[1:3])
        x += drop_path_scales[0] * jnp.roll(y, (shift, shift), (1, 2))
        return x + drop_path_scales[1] * Mlp(name="mlp")(x)


class SwinStage(nn.Module):
    """4×4 patch embedding if `embed_patches` is set, or else 2×2 patch merging, followed by Swin blocks."""

    features: int
    embed_patches: bool

    @nn.compact
    def __call__(self, x: Array, drop_path_scales: Array, *, entry_residual: Array | None = None) -> Array:
        """`drop_path_scales` has one entry per block, so its length sets the depth.

        `entry_residual` is added to the input of the first block.
        """
        norm = LayerNorm(name="norm")
        if self.embed_patches:
            x = norm(PatchConv(self.features, patch_size=4, use_bias=True, name="entry")(x))
        else:
            batch, height, width, channels = x.shape
            # The checkpoints concatenate the four pixels of a patch in column-major order.
            patches = x.reshape(batch, height // 2, 2, width // 2, 2, channels).transpose(0, 1, 3, 4, 2, 5)
            x = norm(patches.reshape(*patches.shape[:3], -1))
            x = apply_dense(x, self.features, use_bias=False, name="entry")
        if entry_residual is not None:
            x += entry_residual
        has_multiple_windows = min(x.shape[1:3]) > WINDOW_SIZE
        for index, block_scales in enumerate(drop_path_scales):
            is_shifted = index % 2 == 1 and has_multiple_windows
            x = SwinBlock(is_shifted, name=f"blocks_{index}")(x, block_scales)
        return x


class Swin(nn.Module):
    """Four Swin stages. A call runs only the stage `level`, because LCAUnet fuses features between stages."""

    width: int = TINY_WIDTH

    def setup(self) -> None:
        self.stages = [SwinStage(self.width * 2**level, embed_patches=level == 0) for level in range(4)]

    def __call__(self, x: Array, drop_path_scales: Array, *, level: int) -> Array:
        return self.stages[level](x, drop_path_scales)


class SwinTiny(Encoder):
    """Maps NHWC images to feature maps with 96, 192, 384 and 768 channels. It has the parameters of `Swin`."""

    stem_width = TINY_WIDTH
    stem_stride = 4
    has_normalized_outputs = False

    @nn.compact
    def __call__(self, images: Array, train: bool, *, stem_residual: Array | None = None) -> list[Array]:
        x, feature_maps = images, []
        for level, depth in enumerate(TINY_DEPTHS):
            stage = SwinStage(TINY_WIDTH * 2**level, embed_patches=level == 0, name=f"stages_{level}")
            x = stage(x, jnp.ones((depth, 2), x.dtype), entry_residual=stem_residual if level == 0 else None)
            feature_maps.append(x)
        return feature_maps


IGNORED_TENSORS = r"^(head|norm|classifier|swin\.layernorm)\.|(relative_position_index|attn_mask)$"
FLAX_TO_TIMM = {
    r"\.(kernel|scale)$": ".weight",
    r"^stages_0\.entry": "patch_embed.proj",
    r"^stages_0\.norm": "patch_embed.norm",
    r"^stages_(\d)\.entry": r"layers.\1.downsample.reduction",
    r"^stages_(\d)\.norm": r"layers.\1.downsample.norm",
    r"^stages_(\d)\.blocks_(\d+)": r"layers.\1.blocks.\2",
    r"(?<=\d)\.norm": ".norm1",
    r"qkv": "attn.qkv",
    r"attention\.output": "attn.proj",
    r"attention\.position_bias": "attn.relative_position_bias_table",
    r"mlp\.norm": "norm2",
    r"widen": "fc1",
    r"narrow": "fc2",
}
TIMM_TO_TRANSFORMERS = {
    r"^patch_embed\.proj": "swin.embeddings.patch_embeddings.projection",
    r"^patch_embed": "swin.embeddings",
    r"^layers": "swin.encoder.layers",
    r"norm1": "layernorm_before",
    r"norm2": "layernorm_after",
    r"attn\.proj": "attention.output.dense",
    r"attn": "attention.self",
    r"mlp\.fc1": "intermediate.dense",
    r"mlp\.fc2": "output.dense",
}


def load_weights(source: str, template: Params, *, field: str = "pretrained.swin") -> Params:
    """Loads the timm or transformers checkpoint at `source` into the structure of `template`."""
    tensors = read_tensors(source, field=field, hub_name=HUB_NAME, revision=HUB_REVISION)
    is_transformers = any(name.startswith("swin.") for name in tensors)
    return convert_weights(
        tensors,
        template,
        get_tensor_names=_get_transformers_names if is_transformers else _get_timm_names,
        ignore_pattern=IGNORED_TENSORS,
        source=source,
    )


def _get_timm_names(path: str) -> list[str]:
    return [apply_rename_rules(path, FLAX_TO_TIMM)]


def _get_transformers_names(path: str) -> list[str]:
    name = apply_rename_rules(apply_rename_rules(path, FLAX_TO_TIMM), TIMM_TO_TRANSFORMERS)
    # transformers puts patch merging in the previous stage, and stores query, key and value separately.
    name = re.sub(r"\d(?=\.downsample)", lambda stage: str(int(stage[0]) - 1), name)
    return [name.replace("qkv", role) for role in ("query", "key", "value")] if "qkv" in name else [name]
