"""Computes an image's contours at any level, from one run of the model."""

import functools
from collections.abc import Callable
from statistics import fmean

import numpy as np

from lesion_io.images.input_image import InputImage
from mcan_jax.geometry.rasterization import trace_contours
from mcan_jax.inference.ensemble import Ensemble
from mcan_jax.inference.prompted_segmentation import compute_prompted_logits
from mcan_jax.inference.prompts import Prompt


class LevelContours:
    """Runs the model on an image. It retains the logits, but not the image.

    Args:
        ensemble: The model.
        image: The image.
        shape: Its height and width.
        prompt: Selects a lesion, as in `Predictor.predict`.

    Attributes:
        viewport: The box of the image that the probability map covers.
        threshold: The minimum probability of a lesion pixel.

    Example:
        >>> contours = LevelContours(mcan_jax.load().ensemble, InputImage("lesion.jpg"), shape=(480, 640))
        >>> contours.compute_probability(level_offset=1).sum() < contours.compute_probability().sum()
        True
    """

    def __init__(
        self, ensemble: Ensemble, image: InputImage, *, shape: tuple[int, int], prompt: Prompt | None = None
    ) -> None:
        self.threshold = ensemble.threshold
        self._model_level = fmean(segmenter.predict_config.level for segmenter in ensemble.segmenters)
        self._compute_at_level: Callable[..., np.ndarray]
        if prompt:
            prompted = compute_prompted_logits(ensemble, image, prompt, shape=shape)
            self.viewport, self._compute_at_level = prompted.viewport, prompted.compute_probability
        else:
            pixels_by_size = {size: image.decode_resized(size)[0] for size in ensemble.image_sizes}
            logits = ensemble.compute_logits(pixels_by_size)
            self.viewport = (0, 0, shape[1], shape[0])
            self._compute_at_level = functools.partial(ensemble.compute_probability, logits)
        self._clip_box = prompt.box if prompt and prompt.box else self.viewport

    def compute_probability(self, *, level_offset: float = 0) -> np.ndarray:
        """Returns the map of `viewport`, at the model's level plus `level_offset`. Higher is tighter."""
        return self._compute_at_level(level=self._model_level + level_offset if level_offset else None)

    def compute_contours(self, *, level_offset: float = 0) -> list[np.ndarray]:
        """Returns that map's contours as [vertex_count, 2] in image pixels, clipped to the prompt's box."""
        probability = self.compute_probability(level_offset=level_offset)
        contours = trace_contours(probability, self.viewport, threshold=self.threshold)
        return [contour.clip(self._clip_box[:2], self._clip_box[2:]) for contour in contours]
