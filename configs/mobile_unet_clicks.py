"""Fine-tunes MobileUNet with clicks: the last stage of the default model, in docs/model-card.md."""

from ml_collections import ConfigDict

from mcan_jax.config.fields import base_config
from mcan_jax.config.recipes import augment_for_any_photo


def get_config(data: str = "synthetic") -> ConfigDict:
    config = base_config("mobile_unet", data)
    config.train.rate_factors = ConfigDict({"encoder": 0.4, "prompt": 5.0})  # New click layers start at zero.
    config.lock()
    config.model.clicks = True
    config.data.image_size = 192
    config.preprocess.standardise = "imagenet"
    augment_for_any_photo(config.augment)
    config.augment.recolor_probability = 0.3
    config.augment.close_up_probability = 0.15
    config.augment.second_probability = 0.12
    config.augment.empty_probability = 0.015

    config.predict.one_lesion = True

    config.train.init_from = "bundled-large"
    config.train.levels = True
    config.train.loss = "bce_iou"
    config.train.epochs = 3 if data.startswith("synthetic") else 20
    config.train.batch_size = 16
    config.train.ghost_batch_size = 8
    config.train.learning_rate = 1e-3
    config.train.warmup_share = 0.02
    config.train.cosine_floor = 0.02
    config.train.weight_decay = 0.05
    config.train.clip_norm = 1.0
    config.train.ema_decay = 0.998
    config.train.keep = "last"  # Validation takes no clicks, so it cannot tell which epoch follows them best.
    return config
