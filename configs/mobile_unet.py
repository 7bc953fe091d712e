"""A lightweight U-Net with a pretrained MobileNetV3 encoder: the default model's first stage."""

from ml_collections import ConfigDict

from mcan_jax.config.fields import base_config
from mcan_jax.config.recipes import augment_for_any_photo
from mcan_jax.pretrained.mobilenet import HUB_NAME


def get_config(data: str = "synthetic") -> ConfigDict:
    config = base_config("mobile_unet", data)
    config.pretrained = ConfigDict({"mobilenet": HUB_NAME})
    config.train.rate_factors = ConfigDict({"encoder": 0.25})
    config.lock()
    config.data.image_size = 192
    config.preprocess.standardise = "imagenet"
    augment_for_any_photo(config.augment)

    config.predict.flips = True
    config.predict.one_lesion = True

    config.train.levels = True
    config.train.loss = "bce_iou"
    config.train.epochs = 3 if data.startswith("synthetic") else 70
    config.train.batch_size = 16
    config.train.ghost_batch_size = 8
    config.train.learning_rate = 3e-3
    config.train.warmup_share = 0.05
    config.train.cosine_floor = 0.01
    config.train.weight_decay = 0.05
    config.train.clip_norm = 1.0
    config.train.keep = "last"  # The best epoch on one source overfits that source's annotation style.
    return config
