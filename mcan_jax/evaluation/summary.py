"""Aggregates per-image scores into metrics.json, and writes it with per_image.csv."""

import collections
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lesion_io import tables
from mcan_jax.data.dataset import Dataset
from mcan_jax.evaluation import statistics
from mcan_jax.evaluation.groups import IdsByGroup, group_by_source
from mcan_jax.evaluation.leakage import LeakageResult
from mcan_jax.evaluation.metrics import BOUNDARY_TOLERANCE, JACCARD_THRESHOLD, ConfusionMatrix
from mcan_jax.evaluation.scoring import ImageScore

EvaluationSummary = dict[str, Any]  # The content of metrics.json, or the part of it for a subset of images.
METRICS_FILE, PER_IMAGE_FILE = "metrics.json", "per_image.csv"
TRAINING_TIME_FILE = "training_time.json"  # Separate, so that metrics.json is reproducible.


def summarize_scores(
    scores: Sequence[ImageScore],
    leakage: LeakageResult,
    dataset: Dataset,
    *,
    split: str,
    groups_by_column: Mapping[str, IdsByGroup] | None = None,
) -> EvaluationSummary:
    """Returns the content of metrics.json, except `model` and `clicks`."""

    def summarize_column(column: str, groups: IdsByGroup) -> dict[str, EvaluationSummary]:
        return _summarize_groups(scores, groups, lambda value: f"{dataset.title}, {split}, {column} {value}")

    size, source_groups = dataset.image_size, group_by_source(dataset, [score.id for score in scores])
    is_in_training = np.array(leakage.is_in_training or [False] * len(scores))
    is_in_validation = np.array(leakage.is_in_validation or [False] * len(scores))
    return {
        "data": dataset.describe_split(split),
        "split": split,
        "folds": dataset.folds,
        "image_size": size,
        "official_count": dataset.get_official_count(split),
        **_aggregate_scores(scores),
        "by_source": _summarize_groups(scores, source_groups, lambda title: f"{title}, {split}"),
        "by": {column: summarize_column(column, groups) for column, groups in (groups_by_column or {}).items()},
        "resized_predictions": _count_resized_predictions(scores),
        "left_out": dataset.describe_excluded_duplicates(split),
        "area_bias": _summarize_area_bias(scores),
        "empty_masks": sorted(score.id for score in scores if score.is_empty),
        "empty_masks_with_lesion": sum(score.is_empty and score.lesion_fraction > 0 for score in scores),
        "model_made_masks": dataset.get_model_labeled_ids(split),
        "overlap": _select_ids(scores, leakage.is_in_training),
        "validation_overlap": _select_ids(scores, leakage.is_in_validation),
        "overlap_is_complete": leakage.is_complete,
        "overlap_unchecked": list(leakage.unchecked),
        "without_overlap": _aggregate_remaining_scores(scores, is_in_training),
        "without_either_overlap": (
            _aggregate_remaining_scores(scores, is_in_training | is_in_validation)
            if is_in_validation.any()
            else None
        ),
        "protocols": {
            "per_image": "mean over images, at each mask's native resolution",
            "pooled": f"one confusion matrix of all pixels, at {size}×{size}",
            "failed": f"the fraction of images with an IoU under {JACCARD_THRESHOLD}",
            "hd95": "the larger of the two directed 95th percentiles, as a fraction of the image diagonal",
            "boundary_f": f"with a tolerance of {BOUNDARY_TOLERANCE:.0%} of the image diagonal",
            "area_bias": "predicted area over ground-truth area, minus 1, for the images that have a lesion",
            "intervals": statistics.BOOTSTRAP_DESCRIPTION,
            "overlap": leakage.description,
        },
    }


def write_results(
    output_directory: Path,
    summary: EvaluationSummary,
    scores: Sequence[ImageScore],
    leakage: LeakageResult,
    extra_columns: Sequence[Mapping[str, Any]] | None = None,
) -> None:
    """Writes METRICS_FILE and PER_IMAGE_FILE. `extra_columns` has one mapping per element of `scores`."""
    rows = [
        {
            "id": score.id,
            **score.metrics,
            "lesion_share": score.lesion_fraction,
            "contrast": score.contrast,
            "seen_in_training": _format_flag(leakage.is_in_training, index),
            "truth_checksum": score.ground_truth_checksum,
            "data": summary["data"],
            "seen_in_validation": _format_flag(leakage.is_in_validation, index),
            "area_bias": score.area_bias,
            "mask_checksum": score.mask_checksum,
            **(extra_columns[index] if extra_columns else {}),
        }
        for index, score in enumerate(scores)
    ]
    groups_by_column = {"source": summary["by_source"]}
    groups_by_column |= {f"by_{column}": groups for column, groups in summary["by"].items()}
    for column, groups in groups_by_column.items():
        if group_by_id := {id: name for name, group in groups.items() for id in group["ids"]}:
            rows = [row | {column: group_by_id[row["id"]]} for row in rows]
    output_directory.mkdir(parents=True, exist_ok=True)
    tables.write_csv(output_directory / PER_IMAGE_FILE, sorted(rows, key=lambda row: str(row["id"])))
    tables.write_json(output_directory / METRICS_FILE, summary)


def _summarize_groups(
    scores: Sequence[ImageScore], groups: IdsByGroup, format_label: Callable[[str], str]
) -> dict[str, EvaluationSummary]:
    summaries = {}
    for name, ids in groups.items():
        group_ids = set(ids)
        group_scores = [score for score in scores if score.id in group_ids]
        summaries[name] = {
            "data": f"{format_label(name)}, {len(group_scores)} images",
            **_aggregate_scores(group_scores),
            "ids": sorted(group_ids),
        }
    return summaries


def _aggregate_scores(scores: Sequence[ImageScore]) -> EvaluationSummary:
    """Returns `count`, the `per_image` and `pooled` metrics, and their `intervals`."""
    # A fixed order makes the bootstrap independent of the order of the examples.
    scores = sorted(scores, key=lambda score: (score.id, score.ground_truth_checksum))
    estimates_by_protocol = {
        "per_image": statistics.estimate_means([score.metrics for score in scores]),
        "pooled": statistics.estimate_statistics(
            np.array([score.resized_confusion for score in scores], np.int64),
            lambda counts: ConfusionMatrix(*counts.sum(0).tolist()).compute_metrics(),
        ),
    }

    def select_field(field: str) -> EvaluationSummary:
        return {
            protocol: {name: getattr(estimate, field) for name, estimate in estimates.items()}
            for protocol, estimates in estimates_by_protocol.items()
        }

    return {"count": len(scores), **select_field("value"), "intervals": select_field("interval")}


def _aggregate_remaining_scores(
    scores: Sequence[ImageScore], is_excluded: np.ndarray
) -> EvaluationSummary | None:
    """Returns None if no image is excluded, or all are."""
    remaining = list(itertools.compress(scores, ~is_excluded))
    return _aggregate_scores(remaining) if 0 < len(remaining) < len(scores) else None


def _count_resized_predictions(scores: Sequence[ImageScore]) -> EvaluationSummary | None:
    size_counts = collections.Counter(score.resized_from for score in scores if score.resized_from)
    return {"count": size_counts.total(), "from": dict(sorted(size_counts.items()))} if size_counts else None


def _summarize_area_bias(scores: Sequence[ImageScore]) -> EvaluationSummary | None:
    biases = np.array(sorted(score.area_bias for score in scores if score.area_bias is not None))
    if not len(biases):
        return None
    # One small lesion that is oversegmented tenfold would dominate a mean.
    median = statistics.estimate_statistics(biases, lambda sample: {"median": float(np.median(sample))})[
        "median"
    ]
    return {"median": median.value, "interval": median.interval, "too_wide": float(np.mean(biases > 0))}


def _select_ids(scores: Sequence[ImageScore], flags: list[bool] | None) -> list[str] | None:
    return None if flags is None else sorted(score.id for score in itertools.compress(scores, flags))


def _format_flag(flags: list[bool] | None, index: int) -> str:
    return "" if flags is None else str(flags[index]).lower()
