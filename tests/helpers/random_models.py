"""Creates models with random weights, without running a forward pass."""

import jax
import numpy as np

from mcan_jax.config.building import build_model
from mcan_jax.models.interface import get_variable_shapes
from mcan_jax.storage.model_file import TrainedModel

MCAN_BASE = {"model.aeam": False, "model.inception": False, "model.dynamic_kernels": 1}
SMALL_LCAUNET = {"model.width": 32, "model.edge_width": 12, "model.depths": (2, 1, 1, 1), "pretrained.swin": ""}
# The recipe and overrides of built-in models that have no bundled graph.
MODEL_VARIANTS = {
    "mcan_96": ("mcan", {"data.image_size": 96, "model.soft_gate": True}),
    "mcan_base": ("mcan", {"data.image_size": 64, "preprocess.balance": "grey_world", **MCAN_BASE}),
    **{
        name: ("mcan", {"data.image_size": 96, "model.name": name})
        for name in ("scsonet", "malunet", "ege_unet")
    },
    "mobile_unet": ("mobile_unet", {"data.image_size": 96}),
    "attention_unet": ("mcan", {"data.image_size": 48, "model.name": "attention_unet", "model.width": 4}),
    "lcaunet": ("lcaunet", {"model.dtype": "bfloat16", **SMALL_LCAUNET}),
    "lcaunet_ablation": ("lcaunet", {"model.lcaf": False, "model.pgmf": False, **SMALL_LCAUNET}),
    **{
        name: ("encoder_unet", {"data.image_size": 32, "model.encoder": name, "predict.flips": False})
        for name in ("resnet18", "resnet50", "convnext_tiny", "swin_tiny")
    },
}


def create_random_model(config):
    rng = np.random.default_rng(0)

    def sample_weight(path, leaf):
        if path[-1].key in ("var", "scale"):
            return rng.uniform(0.5, 1.5, leaf.shape).astype(np.float32)
        fan_in = np.prod(leaf.shape[:-1]) if leaf.ndim > 1 else 10
        return rng.normal(0, fan_in**-0.5, leaf.shape).astype(np.float32)

    shapes = get_variable_shapes(build_model(config), image_size=config.data.image_size)
    return TrainedModel.from_config(config, jax.tree.map_with_path(sample_weight, shapes))
