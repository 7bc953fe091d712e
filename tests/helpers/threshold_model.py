"""A model with one parameter: the gray level below which it predicts lesion. It compiles and trains quickly."""

import flax.linen as nn


class ThresholdModel(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        threshold = 0.3 + 30 * self.param("shift", nn.initializers.zeros, ())
        return 20 * (threshold - images.mean(-1))
