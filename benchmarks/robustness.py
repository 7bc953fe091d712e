"""Scores a model on perturbed images: python -m benchmarks.robustness MODEL DIRECTORY [DIRECTORY ...].

Each directory contains images/ and masks/. All are scored unchanged, and the first also under each
perturbation. Use validation data, because the final score is meant for model selection.
"""

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from PIL import Image

import mcan_jax
from benchmarks import perturbations
from benchmarks.perturbations import ImageAndMask, Perturbation
from benchmarks.review import compute_auroc
from lesion_io.parallel import map_in_threads
from mcan_jax.evaluation.metrics import JACCARD_THRESHOLD, ConfusionMatrix
from mcan_jax.inference.predictor import Predictor
from mcan_jax.runtime import settings


class RobustnessResult(NamedTuple):
    iou: float
    confidence: float
    is_flagged: bool
    is_wrong: bool


def read_pairs(directory: Path) -> list[ImageAndMask]:
    mask_paths = {path.stem.removesuffix("_segmentation"): path for path in (directory / "masks").iterdir()}
    return [
        (
            Image.open(path).convert("RGB"),
            Image.open(mask_paths[path.stem]).convert("L").point(lambda value: 255 * (value > 127)),
        )
        for path in sorted((directory / "images").iterdir())
    ]


def apply_perturbation(pairs: list[ImageAndMask], perturbation: Perturbation) -> Iterator[ImageAndMask]:
    """Yields each perturbed pair, seeded by its index, and skips those that `perturbation` cannot handle."""
    perturbed = (perturbation(*pair, np.random.default_rng(seed)) for seed, pair in enumerate(pairs))
    return (pair for pair in perturbed if pair)


def evaluate_pair(predictor: Predictor, pair: ImageAndMask) -> RobustnessResult:
    """Scores one pair. A mask is wrong if its IoU is under 0.65, or it misses one of two adjacent lesions."""
    prediction, target = predictor.predict(pair[0]), np.asarray(pair[1]) > 127
    iou = ConfusionMatrix.from_masks(prediction.mask, target).compute_metrics()["iou"]
    halves = zip(np.array_split(prediction.mask, 2, axis=1), np.array_split(target, 2, axis=1), strict=True)
    misses_lesion = target.shape[1] > 2 * target.shape[0] and any(
        expected.any() and not predicted.any() for predicted, expected in halves
    )
    is_wrong = iou < JACCARD_THRESHOLD or misses_lesion
    return RobustnessResult(iou, prediction.confidence, prediction.review, is_wrong)


def report_results(name: str, predictor: Predictor, pairs: Iterable[ImageAndMask]) -> float:
    """Prints the table row for `pairs`, and returns their mean IoU."""
    results = map_in_threads(lambda pair: evaluate_pair(predictor, pair), pairs)
    ious, confidences, is_flagged, is_wrong = map(np.array, zip(*results, strict=True))
    auroc = f"{compute_auroc(confidences, is_wrong):.3f}" if is_wrong.any() and not is_wrong.all() else ""
    rates = f"{is_flagged.mean():.0%} | {(is_wrong & ~is_flagged).mean():.0%}"
    print(f"| {name} | {len(ious)} | {ious.mean():.3f} | {rates} | {auroc} |", flush=True)
    return float(ious.mean())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.robustness", description=__doc__)
    parser.add_argument("model", help="a bundled model's name, a model file or a run directory")
    parser.add_argument("directories", nargs="+", type=Path)
    arguments = parser.parse_args()
    settings.configure()
    predictor, datasets = mcan_jax.load(arguments.model), list(map(read_pairs, arguments.directories))

    def report_perturbations(perturbations_by_name: dict[str, Perturbation]) -> list[float]:
        return [
            report_results(name, predictor, apply_perturbation(datasets[0], perturbation))
            for name, perturbation in perturbations_by_name.items()
        ]

    print("| Images | Count | IoU | Flagged | Wrong and not flagged | AUROC |", "|---" * 6 + "|", sep="\n")
    clean_ious = [
        report_results(directory.name, predictor, pairs)
        for directory, pairs in zip(arguments.directories, datasets, strict=True)
    ]
    capture_ious = report_perturbations(perturbations.CAPTURE_PERTURBATIONS)
    report_perturbations(perturbations.LESION_COLOR_PERTURBATIONS | perturbations.CONTENT_PERTURBATIONS)
    score = fmean([*clean_ious, fmean(capture_ious)])
    print(f"\nThe mean of each directory's IoU and of the capture perturbations' mean IoU: {score:.4f}")


if __name__ == "__main__":
    main()
