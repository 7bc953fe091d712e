"""Measures how well `confidence` detects wrong masks.

    python -m benchmarks.review predictions.csv per_image.csv

Use the suggested confidence threshold only if the inputs come from validation data.
"""

import sys
from pathlib import Path

import numpy as np
from scipy import stats

from lesion_io import tables
from mcan_jax.evaluation.metrics import JACCARD_THRESHOLD


def compute_auroc(confidences: np.ndarray, is_wrong: np.ndarray) -> float:
    """Returns the probability that a correct mask has a higher confidence than a wrong one."""
    correct, wrong = confidences[~is_wrong], confidences[is_wrong]
    return stats.mannwhitneyu(correct, wrong).statistic / (len(correct) * len(wrong))


def main(predictions_path: Path, scores_path: Path) -> None:
    rows, score_rows = map(tables.read_csv, (predictions_path, scores_path))
    ious = {row["id"]: float(row["iou"]) for row in score_rows}
    is_wrong = np.array([ious[Path(row["file"]).stem] < JACCARD_THRESHOLD for row in rows])
    is_flagged = np.array([row["review"] == "true" for row in rows])
    confidences = np.array([float(row["confidence"]) for row in rows])

    def compute_youden_index(threshold: float) -> float:
        return np.mean(confidences[is_wrong] < threshold) - np.mean(confidences[~is_wrong] < threshold)

    auroc = compute_auroc(confidences, is_wrong)
    print(f"{is_wrong.sum()} of {len(rows)} masks have an IoU under {JACCARD_THRESHOLD}. AUROC: {auroc:.3f}")
    print(f"Flagged: {sum(is_flagged[is_wrong])} of those, and {sum(is_flagged[~is_wrong])} of the others.")
    best_threshold = max(np.arange(0, 1, 0.01), key=compute_youden_index)
    print(f"Youden's index is highest with review_below at {best_threshold:.2f}.")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
