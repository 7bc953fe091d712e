"""Reads evaluation directories, and merges the seeds and folds of one method on one dataset."""

import collections
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Self

from lesion_io import tables
from lesion_io.errors import UserError
from mcan_jax.evaluation.metrics import METRIC_HEADINGS, MetricValues
from mcan_jax.evaluation.summary import METRICS_FILE, PER_IMAGE_FILE, TRAINING_TIME_FILE, EvaluationSummary
from mcan_jax.storage.migrations import evaluation as migrations

_READ_ERRORS = (KeyError, TypeError, ValueError, FileNotFoundError)


class ImageKey(NamedTuple):
    """Identifies a scored image across evaluations."""

    id: str
    ground_truth_checksum: str
    occurrence: int  # The number of preceding rows with the same id and checksum.


@dataclasses.dataclass(frozen=True)
class StoredEvaluation:
    directory: Path
    summary: EvaluationSummary
    metrics_by_image: dict[ImageKey, MetricValues]
    mask_checksums: dict[ImageKey, str]

    @classmethod
    def read(cls, directory: Path) -> Self:
        occurrences: collections.Counter[tuple[str, str]] = collections.Counter()
        metrics_by_image, mask_checksums = {}, {}
        try:
            summary, rows = migrations.migrate_evaluation(
                json.loads((directory / METRICS_FILE).read_bytes()),
                tables.read_csv(directory / PER_IMAGE_FILE),
                run_directory=find_parent_run(directory),
            )
            for row in rows:
                identity = row["id"], row["truth_checksum"]
                key = ImageKey(*identity, occurrences[identity])
                occurrences[identity] += 1
                metrics_by_image[key] = {name: float(row[name]) for name in METRIC_HEADINGS}
                mask_checksums[key] = row["mask_checksum"]
            if len(metrics_by_image) == summary["count"]:
                return cls(directory, summary, metrics_by_image, mask_checksums)
        except _READ_ERRORS:
            pass
        raise UserError(
            f"The evaluation in {directory} is edited, corrupt or in an unsupported format. "
            "Run --mode=eval again."
        )

    @property
    def data_label(self) -> str:
        """The summary's `data` without the fold, so it is the same for all folds."""
        label = self.summary["data"]
        return label.rpartition(", fold ")[0] if self.summary["folds"] else label

    def read_training_seconds(self) -> float | None:
        try:
            return float(json.loads((self.directory / TRAINING_TIME_FILE).read_bytes())["seconds"])
        except _READ_ERRORS:
            return migrations.recover_training_seconds(find_parent_run(self.directory))


@dataclasses.dataclass(frozen=True)
class MethodResult:
    """One method on one dataset. Folds are concatenated, and seeds are averaged per image."""

    name: str
    path: Path  # As the user passed it.
    evaluations: list[StoredEvaluation]
    metrics_by_image: dict[ImageKey, MetricValues]

    @property
    def summaries(self) -> list[EvaluationSummary]:
        return [evaluation.summary for evaluation in self.evaluations]

    @property
    def data_label(self) -> str:
        first = self.summaries[0]
        if all(summary["data"] == first["data"] for summary in self.summaries):
            return first["data"]
        return f"{self.evaluations[0].data_label}, {first['folds']} folds, {len(self.metrics_by_image)} images"


def find_parent_run(directory: Path) -> Path | None:
    """Returns the run directory whose eval/ contains `directory`, if there is one."""
    parent = directory.resolve().parent
    return parent.parent if parent.name == "eval" and (parent.parent / "config.json").exists() else None


def read_method_results(name: str, path: Path, directories: Sequence[Path]) -> list[MethodResult]:
    """Reads the evaluation `directories` of one method, and returns one result per dataset and split."""
    evaluations_by_data = collections.defaultdict(list)
    for evaluation in map(StoredEvaluation.read, directories):
        evaluations_by_data[evaluation.data_label, evaluation.summary["split"]].append(evaluation)
    return [
        MethodResult(name, path, evaluations, _average_metrics(name, evaluations))
        for evaluations in evaluations_by_data.values()
    ]


def _average_metrics(name: str, evaluations: Sequence[StoredEvaluation]) -> dict[ImageKey, MetricValues]:
    _check_same_method(name, evaluations)
    rows_by_image = collections.defaultdict(list)
    for evaluation in evaluations:
        for key, values in evaluation.metrics_by_image.items():
            rows_by_image[key].append(values)
    if len(set(map(len, rows_by_image.values()))) > 1:
        raise UserError(f"{name} scores some images more often than others. Give each fold the same seeds.")
    return {
        key: {metric: fmean(row[metric] for row in rows) for metric in METRIC_HEADINGS}
        for key, rows in sorted(rows_by_image.items())
    }


def _check_same_method(name: str, evaluations: Sequence[StoredEvaluation]) -> None:
    """Raises UserError unless `evaluations` are seeds of one recipe on the same data, or all of its folds."""
    evaluations_by_fold = collections.defaultdict(list)
    for evaluation in evaluations:
        evaluations_by_fold[evaluation.summary["data"]].append(evaluation)
    pairs = [(first, other) for first, *others in evaluations_by_fold.values() for other in others]
    for first, other in pairs:
        if (run := find_parent_run(other.directory)) and run == find_parent_run(first.directory):
            raise UserError(
                f"{run} has several evaluations on {other.data_label}. Pass one, such as {other.directory}."
            )
    recipes = {
        (evaluation.summary["image_size"], evaluation.summary["model"].get("recipe"))
        for evaluation in evaluations
    }
    # Mask directories have no recipe hash, so two of them never count as seeds of one method.
    are_seeds = all(
        "recipe" in other.summary["model"]
        and other.summary["model"]["data_digests"] == first.summary["model"].get("data_digests")
        and other.metrics_by_image.keys() == first.metrics_by_image.keys()
        for first, other in pairs
    )
    if len(recipes) > 1 or not are_seeds:
        raise UserError(
            f"{name} contains evaluations that are not the seeds or folds of one method: their recipes or "
            "data differ. Pass each as a separate --input."
        )
    if len(evaluations_by_fold) not in (1, fold_count := evaluations[0].summary["folds"]):
        raise UserError(f"{name} contains {len(evaluations_by_fold)} of {fold_count} folds. Finish the others.")
