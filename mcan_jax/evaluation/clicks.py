"""Interactive evaluation: the IoU after each simulated click, and the clicks needed to reach a target IoU."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from lesion_io.images.input_image import InputImage
from mcan_jax.data.click_encoding import NEGATIVE, POSITIVE
from mcan_jax.data.dataset import Dataset
from mcan_jax.evaluation import statistics
from mcan_jax.evaluation.metrics import compute_iou, find_contour_pixels
from mcan_jax.evaluation.plans import EvaluationPlan
from mcan_jax.evaluation.scoring import PredictedExample, map_predictions
from mcan_jax.geometry.components import find_lesions
from mcan_jax.inference.ensemble import Ensemble
from mcan_jax.inference.prompted_segmentation import segment_with_prompt
from mcan_jax.inference.prompts import parse_prompt

MAX_CLICK_COUNT = 20
TARGET_IOU = 0.85
CLICK_COLUMN_PREFIXES = ("iou_click_", "clicks_to_target")  # In per_image.csv.
CLICK_PROTOCOL = (
    "starting from the unprompted mask, each click is at the point farthest from the border of the largest "
    "error region, and the model gets all clicks so far"
)


class SimulatedClick(NamedTuple):
    x: int
    y: int
    label: int  # POSITIVE in a false-negative region, and NEGATIVE in a false-positive one.


class ClickScore(NamedTuple):
    id: str
    ious: list[float]  # After 0, 1, ... clicks.
    has_original_image: bool

    def count_clicks_to_target(self) -> int:
        """Returns the first click count with TARGET_IOU or more, or the number of clicks if there is none."""
        return next((count for count, iou in enumerate(self.ious) if iou >= TARGET_IOU), len(self.ious) - 1)

    def to_columns(self) -> dict[str, float]:
        """Returns this image's extra columns of per_image.csv."""
        columns = {f"iou_click_{count}": iou for count, iou in enumerate(self.ious) if count}
        return columns | {"clicks_to_target": self.count_clicks_to_target()}


def score_clicks(plan: EvaluationPlan, click_count: int) -> list[ClickScore]:
    """Simulates `click_count` clicks on each example, with the masks that `predict` returns for them."""
    ensemble = Ensemble([model.trained for model in plan.models])

    def score_example(example: PredictedExample) -> ClickScore:
        original, shape = _open_original_image(plan.dataset, example), example.ground_truth.shape
        image, mask = original or InputImage(example.pixels), example.predicted.native
        ious, clicks = [compute_iou(mask, example.ground_truth)], []
        for _ in range(click_count):
            if click := select_next_click(mask, example.ground_truth):
                clicks.append(click)
                prompt = parse_prompt(
                    [(x, y) for x, y, _ in clicks], [label for *_, label in clicks], shape=shape
                )
                assert prompt
                mask = segment_with_prompt(ensemble, image, prompt, shape=shape).mask
            ious.append(compute_iou(mask, example.ground_truth))
        return ClickScore(example.id, ious, original is not None)

    rows = map_predictions(
        score_example, plan.mask_source, plan.dataset.get_split(plan.split), "Simulating clicks"
    )
    return [ClickScore(*row) for row in rows]


def summarize_clicks(scores: Sequence[ClickScore]) -> dict[str, Any]:
    """Returns the `clicks` section of metrics.json."""
    rows = [
        {str(count): iou for count, iou in enumerate(score.ious)} | {"clicks": score.count_clicks_to_target()}
        for score in sorted(scores, key=lambda score: score.id)  # The order of the other bootstraps.
    ]
    *ious, clicks = statistics.estimate_means(rows).values()
    return {
        "max_clicks": len(ious) - 1,
        "iou": [estimate.value for estimate in ious],
        "target_iou": TARGET_IOU,
        "clicks_to_target": clicks.value,
        "target_not_reached": float(np.mean([max(score.ious) < TARGET_IOU for score in scores])),
        "intervals": {"iou": [estimate.interval for estimate in ious], "clicks_to_target": clicks.interval},
        "without_original_image": sum(not score.has_original_image for score in scores),
    }


def select_next_click(mask: np.ndarray, ground_truth: np.ndarray) -> SimulatedClick | None:
    """Returns the click for the largest 8-connected region of false negatives or of false positives, if any."""
    errors = {POSITIVE: ground_truth & ~mask, NEGATIVE: mask & ~ground_truth}
    regions = [(region, label) for label, error in errors.items() for region in find_lesions(error)[:1]]
    if not regions:
        return None
    region, label = max(regions, key=lambda pair: pair[0].area)
    row, column = find_innermost_pixel(region.local_mask)
    return SimulatedClick(region.box[0] + column, region.box[1] + row, label)


def find_innermost_pixel(region: np.ndarray) -> tuple[int, int]:
    """Returns the (row, column) of the first maximum of the Euclidean distance transform of padded `region`.

    A branch-and-bound search over a quadtree gives the exact result without visiting every pixel.
    """
    padded = np.pad(region, 1)
    border = KDTree(find_contour_pixels(~padded))
    cells, cell_size = np.zeros((1, 2), int), 1 << max(padded.shape).bit_length()
    while True:
        centers = np.minimum(cells + cell_size // 2, np.subtract(padded.shape, 1))
        distances = border.query(centers)[0] * np.where(padded[*centers.T], 1, -1)
        if cell_size == 1:
            row, column = min(cells[distances == distances.max()].tolist())
            return row - 1, column - 1
        # The signed distance is 1-Lipschitz, up to a discretization error of √2 across the border.
        cells = cells[distances + (cell_size / 2 + 1) * math.sqrt(2) >= distances.max()]
        cell_size //= 2
        cells = (cells[:, None] + cell_size * np.array([[0, 0], [0, 1], [1, 0], [1, 1]])).reshape(-1, 2)
        cells = cells[(cells < padded.shape).all(1)]


def _open_original_image(dataset: Dataset, example: PredictedExample) -> InputImage | None:
    """Returns None if the source is gone. If the id occurs in several splits, the pixels identify the file."""
    images = [InputImage(file.read()) for file in dataset.get_image_files(example.id)]
    if len(images) < 2:
        return next(iter(images), None)

    def compute_difference(image: InputImage) -> float:
        pixels, _ = image.decode_resized(dataset.image_size)
        return float(np.abs(pixels.astype(int) - example.pixels).mean())

    return min(images, key=compute_difference)
