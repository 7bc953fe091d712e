"""Local cross-attention fusion (LCAF) of edge features and body features."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from mcan_jax.models.attention import LayerNorm, Mlp, WindowAttention, apply_dense
from mcan_jax.models.layers import Conv


class LCAF(nn.Module):
    """Window cross-attention with queries from the edge features, and keys and values from the body features.

    Attributes:
        use_attention: If false, the two feature maps are summed instead, as in the ablation.
    """

    use_attention: bool = True

    @nn.compact
    def __call__(self, edge: Array, body: Array, drop_path_scales: Array) -> Array:
        """Returns features shaped like `body`. `drop_path_scales` has an entry for each of the two branches."""
        channels = body.shape[-1]
        # This norm has per-pixel parameters, which ties a trained model to its image size.
        edge = Conv(channels, (1, 1), name="edge_projection")(LayerNorm(rank=3, name="edge_norm")(edge))
        normalized_body = LayerNorm(name="body_norm")(body)
        if not self.use_attention:
            return normalized_body + edge
        query = apply_dense(edge, channels, name="query")
        key, value = jnp.split(apply_dense(normalized_body, 2 * channels, name="key_value"), 2, axis=-1)
        x = body + drop_path_scales[0] * WindowAttention(name="attention")(query, key, value)
        return x + drop_path_scales[1] * Mlp(name="mlp")(x)
