"""Migrates evaluation directories as `compare` reads them. The files are not rewritten.

Those of release 0.2.0 lack `validation_overlap`, `resized_predictions`, the column `mask_checksum`, and
training_time.json. Those of 0.3.0 have everything that `compare` reads.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mcan_jax.storage.history import read_history, sum_training_seconds


def migrate_evaluation(
    summary: dict[str, Any], rows: Sequence[Mapping[str, str]], *, run_directory: Path | None
) -> tuple[dict[str, Any], list[dict[str, str]]]:
    """Returns metrics.json and the rows of per_image.csv in the current format.

    Args:
        summary: The content of metrics.json.
        rows: The rows of per_image.csv.
        run_directory: The run whose eval/ directory contains the evaluation, if any.
    """
    is_run_validation = run_directory and summary["split"] == "val"
    defaults = {
        "validation_overlap": [row["id"] for row in rows] if is_run_validation else None,
        "resized_predictions": None,
    }
    return defaults | summary, [{"mask_checksum": "", **row} for row in rows]


def recover_training_seconds(run_directory: Path | None) -> float | None:
    """Returns the training time of an evaluation that has no training_time.json, from its run's history."""
    return sum_training_seconds(read_history(run_directory)) if run_directory else None
