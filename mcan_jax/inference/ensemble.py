"""Computes the probability map and confidence of a resized image, from one model or several."""

import functools
import hashlib
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from mcan_jax.data.click_encoding import accepts_clicks
from mcan_jax.geometry.components import find_lesions
from mcan_jax.inference import postprocessing
from mcan_jax.inference.confidence import compute_confidence
from mcan_jax.inference.segmenter import Segmenter
from mcan_jax.inference.tta import Logits
from mcan_jax.storage.model_file import TrainedModel


class Segmentation(NamedTuple):
    """The post-processed output for one image. The maps are float32, at the ensemble's largest image size."""

    probability: np.ndarray
    confidence: float
    review: bool  # True if the confidence is low, or if there is not exactly one lesion.
    excluded_probability: np.ndarray | None = None  # Of the lesions that `one_lesion` removed, if any.


class Ensemble:
    """One model, or the mean of several models' probabilities and thresholds. It is thread-safe."""

    def __init__(self, models: Sequence[TrainedModel], *, batched: bool = False) -> None:
        self.models = models
        self.segmenters = [Segmenter(model, batched=batched) for model in models]
        configs = [segmenter.predict_config for segmenter in self.segmenters]
        self.image_sizes = {segmenter.image_size for segmenter in self.segmenters}
        self.threshold = fmean(config.threshold for config in configs)
        self.confidence_threshold = fmean(config.review_below for config in configs)
        self.one_lesion = all(config.one_lesion for config in configs)

    @functools.cached_property
    def checksum(self) -> str:
        """The checksum of all weights and settings. It changes whenever the masks can change."""
        checksums = sorted(model.compute_checksum() for model in self.models)
        return hashlib.sha256(" ".join(checksums).encode()).hexdigest()

    @property
    def supports_points(self) -> bool:
        return all(accepts_clicks(model.config.model) for model in self.models)

    def __call__(self, pixels_by_size: dict[int, np.ndarray]) -> Segmentation:
        """Segments one image, given as uint8 [size, size, 3] at each of `image_sizes`."""
        return self.postprocess(self.compute_logits(pixels_by_size), pixels_by_size[max(self.image_sizes)])

    def compute_logits(self, pixels_by_size: dict[int, np.ndarray]) -> list[Logits]:
        """Returns each model's logits for one image."""
        return [
            segmenter.compute_logits(pixels_by_size[segmenter.image_size][None])[0]
            for segmenter in self.segmenters
        ]

    def postprocess(self, logits: Sequence[Logits], pixels: np.ndarray) -> Segmentation:
        """Post-processes one image's logits. Validation, evaluation and prediction all use this method.

        Args:
            logits: The logits of each model.
            pixels: The image at the largest of `image_sizes`.
        """
        raw_probability = self.average_probabilities(logits)
        probability = self._apply_one_lesion(raw_probability)
        mask = probability >= self.threshold
        if not mask.any():
            return Segmentation(probability, 0.0, True)
        confidence = self.compute_confidence(logits, raw_probability, pixels, one_lesion=self.one_lesion)
        is_excluded = (raw_probability >= self.threshold) & ~mask
        if self.one_lesion and not is_excluded.any():
            return Segmentation(probability, confidence, self.is_low_confidence(confidence))

        lesions = find_lesions(mask | is_excluded)
        is_excluded_lesion = np.zeros_like(mask)
        for lesion_mask in (lesion.to_mask() for lesion in lesions):
            if not (lesion_mask & mask).any():
                is_excluded_lesion |= lesion_mask
        excluded_probability = (
            postprocessing.override_probability(raw_probability, is_excluded_lesion, threshold=self.threshold)
            if is_excluded_lesion.any()
            else None
        )
        review = self.is_low_confidence(confidence) or len(lesions) > 1
        return Segmentation(probability, confidence, review, excluded_probability)

    def compute_probability(self, logits: Sequence[Logits], *, level: float | None = None) -> np.ndarray:
        """Returns only the probability map of `postprocess`. `level` overrides each model's own level."""
        return self._apply_one_lesion(self.average_probabilities(logits, level=level))

    def average_probabilities(self, logits: Sequence[Logits], *, level: float | None = None) -> np.ndarray:
        """Returns the mean of the models' probabilities, before post-processing."""
        probabilities = [
            self._to_probability(
                model_logits.at_level(segmenter.predict_config.level if level is None else level)
            )
            for model_logits, segmenter in zip(logits, self.segmenters, strict=True)
        ]
        return np.mean(probabilities, 0)

    def compute_confidence(
        self, logits: Sequence[Logits], probability: np.ndarray, pixels: np.ndarray, *, one_lesion: bool
    ) -> float:
        """Returns the confidence of `probability`, given every TTA view in `logits`."""
        views = [
            self._to_probability(view - model_logits.slope * segmenter.predict_config.level)
            for model_logits, segmenter in zip(logits, self.segmenters, strict=True)
            for view in model_logits.views
        ]
        return compute_confidence(views, probability, pixels, threshold=self.threshold, one_lesion=one_lesion)

    def is_low_confidence(self, confidence: float) -> bool:
        return not confidence or confidence < self.confidence_threshold

    def _to_probability(self, logits: np.ndarray) -> np.ndarray:
        size = max(self.image_sizes)
        return postprocessing.resize_probability(postprocessing.sigmoid(logits), shape=(size, size))

    def _apply_one_lesion(self, probability: np.ndarray) -> np.ndarray:
        if not self.one_lesion:
            return probability
        return postprocessing.keep_largest_component(probability, threshold=self.threshold)
