"""Saves one prediction that was made in Python."""

from collections.abc import Collection
from pathlib import Path

from PIL import Image

from lesion_io.errors import UserError
from lesion_io.filesystem import write_atomic
from mcan_jax.geometry.crops import CropOptions
from mcan_jax.inference.prediction import Prediction
from mcan_jax.prediction_store.output_files import is_replaceable
from mcan_jax.prediction_store.prediction_directory import PredictionDirectory


def save_prediction(prediction: Prediction, path: Path, kinds: Collection[str], crop: CropOptions) -> Path:
    """Saves to `path`, which is a directory unless it has an image suffix. Returns the mask's path."""
    if path.suffix.lower() not in Image.registered_extensions() or path.is_dir():
        return path / PredictionDirectory(path).add_prediction(prediction, save=kinds, crop=crop).mask
    if path.suffix.lower() != ".png" or kinds:
        raise UserError(
            f"Only the mask can be saved as one file, and as a .png, not as {path.name}. "
            "Give a directory, or save the result of .overlay() or .crop() yourself."
        )
    if not is_replaceable(path):
        raise UserError(f"Cannot overwrite {path}: it has no valid mcan-jax checksum. Use another name.")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(path, prediction.encode_mask())
    return path
