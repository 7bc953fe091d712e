"""LCAUnet (Ma et al., arXiv 2305.00837), as described in docs/networks.md."""

import flax.linen as nn
import numpy as np
from jax import Array

from lesion_io.errors import UserError
from mcan_jax.models.attention import HEAD_DIM, WINDOW_SIZE, sample_drop_path_scales
from mcan_jax.models.encoders.pidinet import Adapter, EdgeTrunk
from mcan_jax.models.encoders.swin import Swin
from mcan_jax.models.interface import Probe, check_size_multiple, identity_probe
from mcan_jax.models.lcaunet.decoder import LCAUnetDecoder, OutputHeads
from mcan_jax.models.lcaunet.lcaf import LCAF

SIZE_MULTIPLE = 32 * WINDOW_SIZE  # Attention windows must tile the last stage, which has a stride of 32.


class LCAUnet(nn.Module):
    """A U-Net with an edge encoder and a body encoder that are fused at four levels: 80,580,931 parameters.

    Attributes:
        edge_encoder: Whether to include the edge encoder.
        lcaf: Whether to fuse edge and body features by cross-attention, instead of by addition.
        pgmf: Whether the decoder's deep features modulate its skips, instead of being concatenated.
        width: The channel count of the body encoder's first stage, a multiple of 32.
        edge_width: The channel count of the edge encoder's first stage.
        depths: The number of Swin blocks in each of the four stages.
        drop_rate: The stochastic depth rate of the last block. It increases linearly from 0.
        dtype: The computation dtype. The parameters, the edge trunk and the logits are always float32.

    Example:
        >>> model, images = LCAUnet(width=32, depths=(1, 1, 1, 1)), jnp.zeros((1, 224, 224, 3))
        >>> variables = model.init(jax.random.key(0), images, train=False)
        >>> model.apply(variables, images, train=False)["mask"].shape
        (1, 224, 224)
    """

    edge_encoder: bool = True
    lcaf: bool = True
    pgmf: bool = True
    width: int = 96
    edge_width: int = 60
    depths: tuple[int, ...] = (2, 2, 6, 2)
    drop_rate: float = 0.25
    dtype: str = "float32"

    @nn.compact
    def __call__(
        self, images: Array, train: bool, *, keys: Array | None = None, probe: Probe = identity_probe
    ) -> dict[str, Array]:
        """Maps `images` [batch, height, width, 3] to "mask" logits [batch, height, width].

        With `train`, it requires `keys`, one per image, and also returns the logits "edge_0" to "edge_3".
        """
        self.check_size(*images.shape[1:3])
        if train and keys is None:
            raise ValueError("train=True requires `keys`, with one PRNG key per image.")

        edges = []
        if self.edge_encoder:
            # Always float32: differences of large, similar values cancel catastrophically in bfloat16.
            trunk = EdgeTrunk(self.edge_width, name="edge_trunk")(images)
            edges = [Adapter(name=f"adapters_{level}")(x.astype(self.dtype)) for level, x in enumerate(trunk)]
        images = images.astype(self.dtype)

        swin = Swin(self.width, name="swin")
        x, feature_maps = images, []
        for level, drop_path_scales in enumerate(self._sample_drop_path_scales(keys if train else None)):
            x = probe(f"Body encoder {level + 1}", swin(x, drop_path_scales[:-1], level=level), -1)
            if self.edge_encoder:
                edge = probe(f"Edge encoder {level + 1}", edges[level], -1)
                x = LCAF(self.lcaf, name=f"fusions_{level}")(edge, x, drop_path_scales[-1])
            feature_maps.append(x)

        features = LCAUnetDecoder(self.width // 2, self.pgmf, name="decoder")(images, feature_maps)
        return OutputHeads(name="heads")(features, edges if train or self.is_initializing() else ())

    def _sample_drop_path_scales(self, keys: Array | None) -> list[Array]:
        """Returns each level's scales: one per Swin block, then one for LCAF, at the last block's rate."""
        block_rates = np.split(np.linspace(0, self.drop_rate, sum(self.depths)), np.cumsum(self.depths)[:-1])
        rates = np.concatenate([[*rates, rates[-1]] for rates in block_rates])
        scales = sample_drop_path_scales(keys, np.stack([rates, rates], -1)).astype(self.dtype)
        ends = np.cumsum(np.add(self.depths, 1))
        return [scales[end - depth - 1 : end] for end, depth in zip(ends, self.depths, strict=True)]

    @nn.nowrap
    def check_size(self, height: int, width: int) -> None:
        check_size_multiple("LCAUnet", height, width, multiple=SIZE_MULTIPLE)

    def __post_init__(self) -> None:
        if self.width <= 0 or self.width % HEAD_DIM or len(self.depths) != 4 or min(self.depths) < 1:
            raise UserError(
                f"LCAUnet requires a width that is a multiple of {HEAD_DIM} and four depths of 1 or more, "
                f"but got width={self.width} and depths={self.depths}."
            )
        if not 0 <= self.drop_rate < 1:
            raise UserError(f"LCAUnet requires a drop_rate in [0, 1), but got {self.drop_rate}.")
        super().__post_init__()
