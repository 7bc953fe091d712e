"""Skin-lesion segmentation in JAX and Flax.

    import mcan_jax

    mask = mcan_jax.load().predict("lesion.jpg").mask

    config = mcan_jax.get_config("mcan:folder", {"data.source": "my_data", "train.epochs": 20})
    run = mcan_jax.train(config, workdir="runs/x")
    scores = mcan_jax.evaluate(run, config, split="test")

Each public name is imported lazily, so that importing the package is fast.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mcan_jax.runtime import installation  # Also sets runtime.IMPORTED_AT.

if TYPE_CHECKING:
    from lesion_io.errors import DataError, UserError
    from mcan_jax.api.ablation import ablate
    from mcan_jax.api.comparison import compare
    from mcan_jax.api.configs import get_config
    from mcan_jax.api.evaluation import calibrate, evaluate
    from mcan_jax.api.models import export, load
    from mcan_jax.api.preparation import prepare
    from mcan_jax.api.training import train
    from mcan_jax.batch.predictor import BatchPredictor
    from mcan_jax.geometry.crops import CropOptions
    from mcan_jax.prediction_store.prediction_directory import PredictionDirectory

__version__ = "0.3.0"
__all__ = [
    "BatchPredictor",
    "CropOptions",
    "DataError",
    "PredictionDirectory",
    "UserError",
    "ablate",
    "calibrate",
    "compare",
    "evaluate",
    "export",
    "get_config",
    "load",
    "prepare",
    "train",
]
_MODULE_BY_NAME = {
    "BatchPredictor": "mcan_jax.batch.predictor",
    "CropOptions": "mcan_jax.geometry.crops",
    "DataError": "lesion_io.errors",
    "PredictionDirectory": "mcan_jax.prediction_store.prediction_directory",
    "UserError": "lesion_io.errors",
    "ablate": "mcan_jax.api.ablation",
    "calibrate": "mcan_jax.api.evaluation",
    "compare": "mcan_jax.api.comparison",
    "evaluate": "mcan_jax.api.evaluation",
    "export": "mcan_jax.api.models",
    "get_config": "mcan_jax.api.configs",
    "load": "mcan_jax.api.models",
    "prepare": "mcan_jax.api.preparation",
    "train": "mcan_jax.api.training",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'mcan_jax' has no attribute '{name}'")
    with installation.explain_missing_packages():
        return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return __all__
