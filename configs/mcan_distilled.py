"""MCAN, distilled from the default model under strong augmentation: the recipe of the bundled MCAN.

The bundled MCAN also has a trained MCAN as train.init_from, and phone images: see docs/model-card.md.
"""

from ml_collections import ConfigDict

from mcan_jax.config.fields import base_config
from mcan_jax.config.recipes import augment_for_any_photo


def get_config(data: str = "synthetic") -> ConfigDict:
    config = base_config("mcan", data).lock()
    config.data.image_size = 128
    config.preprocess.standardise = "image_mean"
    augment_for_any_photo(config.augment)

    config.predict.flips = True
    config.predict.one_lesion = True

    config.train.teacher = "bundled-large"
    config.train.teacher_share = 1.0
    config.train.epochs = 6 if data.startswith("synthetic") else 80
    config.train.batch_size = 8
    config.train.learning_rate = 3e-3
    config.train.warmup_share = 0.03
    config.train.cosine_floor = 0.01
    config.train.weight_decay = 0.05
    config.train.clip_norm = 1.0
    config.train.keep = "last"
    return config
