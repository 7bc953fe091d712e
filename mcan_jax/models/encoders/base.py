"""The calling convention that lets any decoder use any encoder."""

from typing import ClassVar

import flax.linen as nn
from jax import Array

STRIDES = (4, 8, 16, 32)


class Encoder(nn.Module):
    """Maps images to four feature maps, finest first, at `STRIDES`. It computes in the dtype of the images.

    Attributes:
        stem_width: The channel count of the stem, which is the first convolution with its norm.
        stem_stride: The stride of the stem.
        has_normalized_outputs: If false, the feature maps are a pre-norm residual stream, whose magnitude is
            arbitrary, so a decoder should normalize them.
    """

    stem_width: ClassVar[int]
    stem_stride: ClassVar[int]
    has_normalized_outputs: ClassVar[bool] = True

    def __call__(self, images: Array, train: bool, *, stem_residual: Array | None = None) -> list[Array]:
        """Returns the feature maps, each [batch, height / stride, width / stride, channels].

        Args:
            images: [batch, height, width, 3], normalized by ImageNet's mean and standard deviation. The
                height and width are multiples of 32.
            train: Whether batch norm, if there is any, uses and updates the batch's statistics.
            stem_residual: [batch, height / stem_stride, width / stem_stride, stem_width], which is added to
                the stem's output.
        """
        raise NotImplementedError
