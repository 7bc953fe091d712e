"""Scores each predicted mask of a split against its ground truth."""

from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lesion_io.masks import binary_masks
from lesion_io.parallel import map_in_threads
from lesion_io.progress import track_progress
from mcan_jax.data import batches
from mcan_jax.data.dataset import Examples
from mcan_jax.evaluation import metrics, saved_masks
from mcan_jax.evaluation.mask_sources import MaskSource, PredictedMask
from mcan_jax.evaluation.metrics import ConfusionMatrix, MetricValues
from mcan_jax.runtime import processes


class ImageScore(NamedTuple):
    id: str
    metrics: MetricValues  # At the ground truth's resolution.
    resized_confusion: tuple[int, int, int, int]  # A ConfusionMatrix at the prepared image size.
    lesion_fraction: float
    contrast: float | None
    ground_truth_checksum: str  # Distinguishes images that have the same id in different datasets.
    area_bias: float | None  # Predicted area / ground-truth area − 1.
    mask_checksum: str  # Verifies that a saved mask is the one that was scored.
    resized_from: str | None
    is_empty: bool  # Whether the predicted mask has no lesion pixel.


class ValidationMetrics(NamedTuple):
    iou: float
    dice: float
    loss: float
    confidence: float


class PredictedExample(NamedTuple):
    id: str
    pixels: np.ndarray
    predicted: PredictedMask
    ground_truth: np.ndarray  # At its native resolution.
    resized_ground_truth: np.ndarray


def compute_validation_metrics(
    mask_source: MaskSource, examples: Examples, *, label: str
) -> list[ValidationMetrics]:
    """Returns the metrics that training tracks, for each example. `label` names the progress bar."""

    def score_example(example: PredictedExample) -> tuple[float | None, ...]:
        values = ConfusionMatrix.from_masks(example.predicted.native, example.ground_truth).compute_metrics()
        return values["iou"], values["dice"], example.predicted.loss, example.predicted.confidence

    return [ValidationMetrics(*row) for row in map_predictions(score_example, mask_source, examples, label)]


def score_examples(
    mask_source: MaskSource, examples: Examples, *, label: str, output_directory: Path | None = None
) -> list[ImageScore]:
    """Returns the scores of `examples`, in order. With `output_directory`, it also saves the masks there."""

    def score_example(example: PredictedExample) -> ImageScore:
        if output_directory:
            saved_masks.write_mask(output_directory, example.id, example.predicted.native)
        return _compute_image_score(example)

    return [ImageScore(*row) for row in map_predictions(score_example, mask_source, examples, label)]


def map_batches(
    batch_fn: Callable[[batches.EvaluationBatch], list[Any]], examples: Examples, *, batch_size: int, label: str
) -> list[Any]:
    """Returns the concatenated results of `batch_fn`, which returns one JSON value per example.

    Each process handles its shard of `examples` on a thread pool, and receives the results of all.
    """
    results = map_in_threads(batch_fn, batches.iterate_evaluation_batches(examples, batch_size=batch_size))
    shard_size = len(processes.get_process_shard(range(len(examples))))
    shard_results = list(track_progress(chain.from_iterable(results), label=label, total=shard_size))
    return list(chain.from_iterable(processes.gather_from_processes(shard_results)))


def map_predictions(
    score_fn: Callable[[PredictedExample], Any], mask_source: MaskSource, examples: Examples, label: str
) -> list[Any]:
    """Returns `score_fn` of each example with its predicted mask, as `map_batches` does."""

    def score_batch(batch: batches.EvaluationBatch) -> list[Any]:
        ground_truths = map(binary_masks.decode_stored_mask, batch.native_masks)
        columns = batch.ids, batch.images, mask_source(batch), ground_truths, batch.masks > 0
        return list(map(score_fn, map(PredictedExample, *columns, strict=True)))

    return map_batches(score_batch, examples, batch_size=mask_source.batch_size, label=label)


def _compute_image_score(example: PredictedExample) -> ImageScore:
    mask, ground_truth = example.predicted.native, example.ground_truth
    confusion = ConfusionMatrix.from_masks(mask, ground_truth)
    true_area = confusion.true_positive + confusion.false_negative
    return ImageScore(
        id=example.id,
        metrics=metrics.compute_image_metrics(confusion) | metrics.compute_boundary_metrics(mask, ground_truth),
        resized_confusion=ConfusionMatrix.from_masks(example.predicted.resized, example.resized_ground_truth),
        lesion_fraction=true_area / ground_truth.size,
        contrast=_compute_contrast(example.pixels.mean(-1), example.resized_ground_truth),
        ground_truth_checksum=binary_masks.compute_mask_checksum(ground_truth),
        area_bias=(confusion.false_positive - confusion.false_negative) / true_area if true_area else None,
        mask_checksum=binary_masks.compute_mask_checksum(mask),
        resized_from=example.predicted.resized_from,
        is_empty=not (confusion.true_positive or confusion.false_positive),
    )


def _compute_contrast(gray: np.ndarray, ground_truth: np.ndarray) -> float | None:
    """Returns |background median − lesion mean|, divided by the larger of the two."""
    if ground_truth.all() or not ground_truth.any():
        return None
    lesion, background = float(gray[ground_truth].mean()), float(np.median(gray[~ground_truth]))
    return abs(background - lesion) / max(background, lesion, 1)
