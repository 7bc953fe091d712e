"""Models, losses and augmentations as a user would write them. They compile quickly."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax


class BatchNormModel(nn.Module):
    """Built-in Flax layers only: batch norm, dropout and a transposed convolution."""

    width: int = 4

    @nn.compact
    def __call__(self, images, train):
        x = nn.Conv(self.width, (3, 3), strides=2)(images)
        x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.5)(x))
        x = nn.Dropout(0.1, deterministic=not train)(x)
        return nn.ConvTranspose(1, (2, 2), strides=(2, 2))(x)


class TwoChannelModel(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        return nn.Dense(2)(images)


class ClickModel(nn.Module):
    """A per-pixel linear model, with a zero-initialized layer for clicks."""

    clicks: bool = False

    @nn.compact
    def __call__(self, images, train, click_maps=None):
        logits = nn.Dense(1, name="head")(nn.BatchNorm(use_running_average=not train, name="norm")(images))
        if click_maps is not None:
            logits += nn.Dense(1, use_bias=False, kernel_init=nn.initializers.zeros, name="prompt")(click_maps)
        return logits


def compute_focal_loss(logits, masks):
    return optax.sigmoid_focal_loss(logits, masks)


def compute_inverted_loss(logits, masks):
    return optax.sigmoid_binary_cross_entropy(logits, 1 - masks)


def add_noise(key, image, mask):
    return jnp.clip(image + 0.05 * jax.random.normal(key, image.shape), 0, 1), mask


def identity_augmentation(key, image, mask):
    return image, mask


class DeepSupervisionModel(nn.Module):
    """Only the auxiliary loss reaches the layer `auxiliary`."""

    auxiliary_weight: float = 0.5

    @property
    def auxiliary_weights(self):
        return {"side": self.auxiliary_weight}

    @nn.compact
    def __call__(self, images, train):
        return {"mask": nn.Dense(1, name="head")(images), "side": nn.Dense(1, name="auxiliary")(images)}


class GateBlock(nn.Module):
    """A skip block."""

    @nn.compact
    def __call__(self, x):
        return x * nn.sigmoid(nn.Dense(1)(x))


class BatchNormBlock(nn.Module):
    """A stage block with batch statistics."""

    features: int

    @nn.compact
    def __call__(self, x, train):
        return nn.BatchNorm(use_running_average=not train)(nn.Conv(self.features, (1, 1))(x))


def create_momentum_optimizer(learning_rate):
    return optax.sgd(learning_rate, momentum=0.9)
