"""MCAN with its paper's recipe. Where the paper is silent, values follow the code of its baseline, SCSONet.

Two things depart from it and are not fields. Its Dice smoothing reads "10" yet is called small, so we use
SCSONet's 1. And IoU chooses the checkpoint, where SCSONet uses the loss. For its family's split, in which the
reported part also makes that choice, name the data isic2017_paper and score --split=val.
"""

from ml_collections import ConfigDict

from mcan_jax.config.fields import base_config


def get_config(data: str = "synthetic") -> ConfigDict:
    config = base_config("mcan", data).lock()
    config.data.image_size = 256
    config.preprocess.balance = "min_max"  # To 0…1; SCSONet's 0…255 would saturate the first softmax.

    config.augment.flip_probability = 0.5
    config.augment.warp_probability = 0.5
    config.augment.max_degrees = 180.0  # A new angle for each image; SCSONet draws one for the whole run.
    config.augment.interpolation = "nearest"
    config.augment.border = "zero"

    config.train.epochs = 300
    config.train.batch_size = 8
    config.train.learning_rate = 1e-3
    config.train.cosine_epochs = 50
    config.train.cosine_floor = 0.1  # 1e-4
    config.train.weight_decay = 0.01
    return config
