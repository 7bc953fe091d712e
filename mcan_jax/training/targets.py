"""The training targets of each image: its mask, mixed with a teacher's probabilities, and its level."""

import functools
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lesion_io import filesystem
from lesion_io.parallel import map_in_threads
from lesion_io.progress import track_progress
from mcan_jax.data import levels
from mcan_jax.data.batches import TrainingBatch
from mcan_jax.data.dataset import Dataset, Examples
from mcan_jax.inference import postprocessing
from mcan_jax.inference.ensemble import Ensemble
from mcan_jax.runtime import devices
from mcan_jax.storage.model_file import TrainedModel

LEVELS_FILE, TEACHER_FILE = "levels.npy", "teacher.npy"  # In the run's targets directory.
MAX_CACHE_BYTES = 2**31  # Of decoded examples in host memory, when training on an accelerator.


class TrainingExamples:
    """Reads batches of training images with their targets.

    Args:
        examples: The train split.
        image_size: The size of its images.
        default_level: The level of a mask without a measured one, and of the teacher's probabilities.
        mask_levels: float32 [count]: each mask's measured level.
        teacher_probabilities: uint8 [count, size, size].
        teacher_weight: The weight of `teacher_probabilities` in the targets. The masks have the rest.
    """

    def __init__(
        self,
        examples: Examples,
        *,
        image_size: int,
        default_level: float = 0.0,
        mask_levels: np.ndarray | None = None,
        teacher_probabilities: np.ndarray | None = None,
        teacher_weight: float = 0.0,
    ) -> None:
        self._examples, self._teacher_probabilities = examples, teacher_probabilities
        self._teacher_weight = 0.0 if teacher_probabilities is None else teacher_weight
        if mask_levels is None:
            mask_levels = np.full(len(examples), default_level, np.float32)
        self._levels = self._teacher_weight * default_level + (1 - self._teacher_weight) * mask_levels
        # Decoding a batch takes longer than an accelerator's step, but is negligible beside a CPU's.
        cache_size = 0 if devices.is_cpu() else MAX_CACHE_BYTES // (4 * image_size**2)
        self._get_example = functools.lru_cache(cache_size)(self._read_example)

    def read_batch(self, indices: Sequence[int]) -> TrainingBatch:
        pixels, masks = zip(*map(self._get_example, indices), strict=True)
        targets, weight = np.stack(masks) * np.uint8(255), self._teacher_weight
        if self._teacher_probabilities is not None:
            targets = np.round(weight * self._teacher_probabilities[indices] + (1 - weight) * targets)
        return TrainingBatch(np.stack(pixels), targets.astype(np.uint8, copy=False), self._levels[indices])

    def _read_example(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        example = self._examples[index]
        return example["image"], example["mask"]


def load_or_compute_targets(path: Path, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Caches the result of `compute` at `path`, so that a resumed run does not need the teacher."""
    if not path.exists():
        np.save(content := io.BytesIO(), compute())
        path.parent.mkdir(exist_ok=True)
        filesystem.write_atomic(path, content.getvalue())
    return np.load(path, mmap_mode="r")


def measure_mask_levels(dataset: Dataset) -> np.ndarray:
    """Returns the level of each training mask.

    Model-labelled masks get 0. They have one annotation style, so their contrast varies only with the image,
    and training on it would drive the slope to 0: `predict.level` would have no effect on such images.
    """

    def measure_contrast(example: dict[str, np.ndarray]) -> float:
        return levels.measure_contour_contrast(example["image"], example["mask"] > 0)

    contrasts = _map_examples(measure_contrast, dataset.get_split("train"), "Measuring the masks' levels")
    return levels.compute_levels(np.where(dataset.flag_model_labeled_train_masks(), np.nan, contrasts))


def compute_teacher_probabilities(teacher: TrainedModel, examples: Examples, *, image_size: int) -> np.ndarray:
    """Returns uint8 [count, image_size, image_size]. `examples` must have the teacher's own image size."""
    ensemble, teacher_size = Ensemble([teacher]), teacher.config.data.image_size

    def predict_probability(example: dict[str, np.ndarray]) -> np.ndarray:
        probability = ensemble({teacher_size: example["image"]}).probability
        resized = postprocessing.resize_probability(probability, shape=(image_size, image_size))
        return np.round(255 * resized).astype(np.uint8)

    return _map_examples(predict_probability, examples, "Running the teacher")


def _map_examples(function: Callable[..., Any], examples: Examples, label: str) -> np.ndarray:
    return np.array(list(track_progress(map_in_threads(function, examples), label=label, total=len(examples))))
