"""LCAUnet with its paper's recipe. Where the paper is silent, values follow its authors' code.

The loss has the paper's weights: 0.6 for Dice, 0.4 for BCE and 0.2 for the edges. Their code has 1.2, 0.4 and
0.5. One deviation is not a field: the checkpoint is chosen by validation IoU, where their code uses the loss.
"""

from ml_collections import ConfigDict

from mcan_jax.config.fields import base_config
from mcan_jax.pretrained.swin import HUB_NAME

GRAY_WORLD_DATASETS = (
    "isic2017",
    "isic2017_paper",
    "ph2",
)  # The paper names ISIC 2017, and their code adds PH2.


def get_config(data: str = "synthetic_small") -> ConfigDict:
    config = base_config("lcaunet", data)
    # Their code, not the paper, loads and freezes PiDiNet. It is for research only, so you must name the file.
    config.pretrained = ConfigDict({"swin": HUB_NAME, "pidinet": ""})
    config.lock()
    config.model.dtype = "auto"  # The paper states no precision.
    config.data.image_size = 224
    config.preprocess.balance = "grey_world" if data in GRAY_WORLD_DATASETS else "none"
    config.preprocess.standardise = "imagenet"

    config.augment.flip_probability = 0.5
    config.augment.warp_probability = 0.7
    config.augment.max_degrees = 15.0
    config.augment.colour_probability = 0.7
    config.augment.max_brightness = 0.2
    config.augment.max_contrast = 0.2
    config.augment.hsv_probability = 0.7
    config.augment.max_hue_shift = 5.0
    config.augment.max_saturation_shift = 30.0
    config.augment.max_value_shift = 20.0

    config.train.epochs = 80
    config.train.batch_size = 24
    # As in their code. The paper's 0.01 would likely wreck a pretrained Swin.
    config.train.learning_rate = 1e-4
    config.train.schedule = "plateau"
    config.train.plateau_patience = 10
    config.train.weight_decay = 0.01
    return config
