"""A lightweight decoder on the pretrained encoder that model.encoder names."""

from ml_collections import ConfigDict

from mcan_jax.config.fields import base_config
from mcan_jax.config.recipes import augment_for_any_photo


def get_config(data: str = "synthetic") -> ConfigDict:
    config = base_config("encoder_unet", data)
    config.pretrained = ConfigDict({"encoder": "imagenet"})  # The default checkpoint of model.encoder.
    config.train.rate_factors = ConfigDict({"encoder": 0.05})
    config.lock()
    config.model.dtype = "auto"
    config.data.image_size = 192
    config.preprocess.standardise = "imagenet"
    augment_for_any_photo(config.augment)

    config.predict.flips = True
    config.predict.one_lesion = True

    config.train.levels = True
    config.train.loss = "bce_iou"
    config.train.epochs = 1 if data.startswith("synthetic") else 30
    config.train.batch_size = 16
    config.train.learning_rate = 3e-3
    config.train.warmup_share = 0.05
    config.train.cosine_floor = 0.01
    config.train.weight_decay = 0.05
    config.train.clip_norm = 1.0
    config.train.keep = "last"  # The best epoch on one source overfits that source's annotation style.
    return config
