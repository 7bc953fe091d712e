"""LCAUnet with our recipe. Without a dataset name, a short demo on synthetic lesions."""

from ml_collections import ConfigDict

from mcan_jax.config.fields import base_config
from mcan_jax.pretrained.swin import HUB_NAME


def get_config(data: str = "synthetic_small") -> ConfigDict:
    config = base_config("lcaunet", data)
    config.pretrained = ConfigDict({"swin": HUB_NAME, "pidinet": ""})
    # 1e-4 for the pretrained Swin, and 1e-2 for the output convolutions, which start near zero and must grow.
    config.train.rate_factors = ConfigDict({"swin": 0.2, "heads": 20.0})
    config.lock()
    config.model.dtype = "auto"
    config.data.image_size = 224
    config.preprocess.standardise = "imagenet"

    config.augment.flip_probability = 0.5
    config.augment.warp_probability = 0.7
    config.augment.max_degrees = 15.0
    config.augment.max_zoom = 1.2
    config.augment.max_shift = 0.05
    config.augment.colour_probability = 0.7
    config.augment.max_brightness = 0.1
    config.augment.max_contrast = 0.2

    config.train.epochs = 1 if data.startswith("synthetic") else 30
    config.train.batch_size = 4
    config.train.learning_rate = 5e-4
    config.train.warmup_share = 0.03
    config.train.cosine_floor = 0.01
    config.train.weight_decay = 0.01
    config.train.clip_norm = 1.0
    return config
