"""U-Net, the papers' baseline, with our recipe. --config.model.name=attention_unet gives the other one."""

from ml_collections import ConfigDict

from mcan_jax.config.fields import base_config


def get_config(data: str = "synthetic_small") -> ConfigDict:
    config = base_config("unet", data).lock()
    config.data.image_size = 128
    config.preprocess.standardise = "image_mean"

    config.augment.flip_probability = 0.5
    config.augment.warp_probability = 0.8
    config.augment.max_degrees = 180.0
    config.augment.max_zoom = 1.4
    config.augment.max_shift = 0.1
    config.augment.colour_probability = 0.8
    config.augment.max_contrast = 0.3
    config.augment.max_tint = 0.1

    config.train.epochs = 2 if data.startswith("synthetic") else 100
    config.train.batch_size = 8
    config.train.learning_rate = 1e-3
    config.train.warmup_share = 0.05
    config.train.cosine_floor = 0.01
    config.train.weight_decay = 0.05
    config.train.clip_norm = 1.0
    return config
