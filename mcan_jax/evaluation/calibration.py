"""Selects the `predict.level` at which a model's masks best match a dataset's ground truth."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from lesion_io.errors import UserError
from mcan_jax.data import batches, duplicates
from mcan_jax.data.dataset import Examples
from mcan_jax.evaluation.dataset_loading import load_dataset
from mcan_jax.evaluation.metrics import compute_iou
from mcan_jax.evaluation.scoring import map_batches
from mcan_jax.inference.ensemble import Ensemble
from mcan_jax.storage.model_file import TrainedModel, write_model_file

CANDIDATE_LEVELS = np.arange(-12, 13) / 4
CALIBRATION_SPLITS = ("train", "val")


@dataclasses.dataclass(frozen=True)
class CalibrationResult:
    level: float
    count: int  # The number of calibration masks.
    iou_before: float  # On the calibration masks, so the gain on other data will be smaller.
    iou_after: float
    data: str
    path: Path

    def __str__(self) -> str:
        return (
            f"predict.level is now {self.level:+g}. On the {self.count} calibration masks of {self.data}, "
            f"the mean IoU goes from {self.iou_before:.4f} to {self.iou_after:.4f}.\nWritten to {self.path}"
        )


def calibrate_level(model: TrainedModel, data_config: ConfigDict, output_path: Path) -> CalibrationResult:
    """Writes `model` to `output_path`, with the level that maximizes the mean IoU on train and val."""
    dataset = load_dataset(data_config, image_size=model.config.data.image_size)
    splits = [split for split in CALIBRATION_SPLITS if split in dataset.splits]
    if not splits:
        raise UserError(
            f"{dataset.title} has only a test split, which must not select settings. Add a train or val split."
        )
    examples = [example for split in splits for example in dataset.get_split(split)]

    # argmax returns the first maximum, so a tie goes to the level nearest to the current one.
    current_level = model.config.predict.level
    levels = sorted({current_level, *CANDIDATE_LEVELS.tolist()}, key=lambda level: abs(level - current_level))
    ious = _compute_mean_ious(model, examples, levels)
    best_index = int(np.argmax(ious))
    calibrated = model.with_overrides({"predict.level": levels[best_index]})
    calibrated.training[-1] = duplicates.add_calibration_descriptors(calibrated.training[-1], dataset, splits)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    write_model_file(calibrated, output_path)
    return CalibrationResult(
        levels[best_index], len(examples), float(ious[0]), float(ious[best_index]), dataset.title, output_path
    )


def _compute_mean_ious(model: TrainedModel, examples: Examples, levels: Sequence[float]) -> np.ndarray:
    """Returns the mean IoU at each of `levels`, at the model's image size, from one forward pass per image."""
    ensemble = Ensemble([model], batched=True)
    (segmenter,) = ensemble.segmenters

    def score_batch(batch: batches.EvaluationBatch) -> list[list[float]]:
        ious = []
        for logits, ground_truth in zip(segmenter.compute_logits(batch.images), batch.masks > 0, strict=True):
            masks = (
                ensemble.compute_probability([logits], level=level) >= ensemble.threshold for level in levels
            )
            ious.append([compute_iou(mask, ground_truth) for mask in masks])
        return ious

    return np.mean(
        map_batches(score_batch, examples, batch_size=segmenter.batch_size, label="Calibrating"), axis=0
    )
