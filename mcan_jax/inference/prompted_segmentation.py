"""Segments the lesion that a prompt selects, zooming in on it if it is small."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lesion_io.images.input_image import InputImage
from mcan_jax.data.click_encoding import POSITIVE, encode_clicks
from mcan_jax.geometry.components import Box, compute_bounding_box, find_lesions, normalize_box, to_slices
from mcan_jax.geometry.region_properties import pad_box
from mcan_jax.inference import postprocessing
from mcan_jax.inference.confidence import LOW_PROBABILITY, compute_sharpness
from mcan_jax.inference.ensemble import Ensemble
from mcan_jax.inference.prompts import Prompt, check_point_support
from mcan_jax.inference.tta import Logits

BOX_MARGIN = 0.2  # The context around a box prompt, as a fraction of its longer side.
BACKGROUND_LOGIT = -100.0
# A box adds clip(slope × (radius − r), *range) to the logits, where r is 1 on its inscribed ellipse. The range
# is narrow, so that this prior decides only the pixels about which the model is uncertain.
BOX_PRIOR_SLOPE, BOX_PRIOR_RADIUS, BOX_PRIOR_RANGE = 10, 0.8, (-2, 4)
MAX_SUPERSAMPLING = 2  # Averaging every pixel of a large decoded image takes longer than a forward pass.

# The lesion's fill is the fraction of the viewport's width or height that it spans, whichever is greater.
MIN_FILL, TARGET_FILL = 0.3, 0.55  # Below MIN_FILL, the next pass zooms in to TARGET_FILL.
MAX_ZOOM_STEPS = 3
MAX_ZOOM_PER_STEP = 4
# In a wide shot, a blurred mask can merge several lesions, or cover a patch of darker skin. The mask from a
# viewport of half the size replaces it if that is sharper by SHARPNESS_TOLERANCE.
MAX_BLURRED_SHARPNESS, SHARPNESS_TOLERANCE = 0.85, 0.05

# A point that the model disobeys gets a Gaussian logit offset, with this sigma as a fraction of the viewport.
CORRECTION_SIGMA = 1 / 32
CORRECTION_MARGIN = 0.5  # The minimum distance of a point's logit from the threshold.
PROBABILITY_EPSILON = 1e-4


class PromptedSegmentation(NamedTuple):
    mask: np.ndarray  # bool, at the image's size.
    confidence: float
    review: bool
    probability: np.ndarray  # float32 [size, size]. It covers `viewport`.
    viewport: Box


class Viewport:
    """A box of an image, resized to the input size of each model of `ensemble`.

    Attributes:
        box: The box, in pixels of an image of `shape`.
        pixels_by_size: uint8 [size, size, 3] for each input size.
    """

    def __init__(self, ensemble: Ensemble, image: InputImage, box: Box, *, shape: tuple[int, ...]) -> None:
        self._ensemble, self.box = ensemble, box
        self._origin, self._size = np.array(box[:2]), np.subtract(box[2:], box[:2])
        self.pixels_by_size = {
            size: np.asarray(
                image.decode_region(
                    normalize_box(box, shape), (size, size), max_supersampling=MAX_SUPERSAMPLING
                )
            )
            for size in ensemble.image_sizes
        }

    def compute_logits(self, prompt: Prompt) -> list[Logits]:
        """Returns each model's logits, with the prior of `prompt.box`.

        With clicks there is only one view, to which `add_rotated_view` adds another.
        """
        return [
            self._apply_box(
                segmenter.compute_click_logits(*self._get_click_inputs(prompt, segmenter.image_size))
                if self._ensemble.supports_points
                else segmenter.compute_logits(self.pixels_by_size[segmenter.image_size][None])[0],
                prompt.box,
            )
            for segmenter in self._ensemble.segmenters
        ]

    def add_rotated_view(self, all_logits: list[Logits], prompt: Prompt) -> list[Logits]:
        """Adds a 180° rotation to the output of `compute_logits`. Two views keep a click's latency low."""
        merged = []
        for segmenter, logits in zip(self._ensemble.segmenters, all_logits, strict=True):
            if segmenter.predict_config.flips:
                inputs = self._get_click_inputs(prompt, segmenter.image_size)
                views, slope = segmenter.compute_click_logits(*(np.flip(array, (0, 1)) for array in inputs))
                views, slope = self._apply_box(Logits(np.flip(views, (1, 2)), np.flip(slope)), prompt.box)
                logits = Logits(np.concatenate([logits.views, views]), (logits.slope + slope) / 2)
            merged.append(logits)
        return merged

    def normalize_points(self, points: np.ndarray) -> np.ndarray:
        """Returns the centers of the pixels `points` as fractions of the viewport."""
        return (points + 0.5 - self._origin) / self._size

    def _get_click_inputs(self, prompt: Prompt, size: int) -> tuple[np.ndarray, np.ndarray]:
        points, labels = prompt.points, prompt.labels
        if prompt.box and POSITIVE not in labels:  # A click at its center, which is not enforced.
            points = np.vstack([points, np.add(prompt.box[:2], prompt.box[2:]) / 2 - 0.5])
            labels = np.append(labels, POSITIVE)
        fractions = self.normalize_points(points).astype(np.float32)
        return self.pixels_by_size[size], encode_clicks(fractions, labels, size=size)

    def _apply_box(self, logits: Logits, box: Box | None) -> Logits:
        """Adds the prior of `box`, and masks the margin, where a larger lesion could be selected instead."""
        if not box:
            return logits
        cell_size = self._size / len(logits.slope)
        centers = self._origin + cell_size * (np.arange(len(logits.slope))[:, None] + 0.5)
        in_columns, in_rows = ((centers > box[:2] - cell_size) & (centers < box[2:] + cell_size)).T
        x, y = (2 * (centers - box[:2]) / np.subtract(box[2:], box[:2]) - 1).T.astype(np.float32)
        radii = np.sqrt(x**2 + y[:, None] ** 2)
        prior = (BOX_PRIOR_SLOPE * (BOX_PRIOR_RADIUS - radii)).clip(*BOX_PRIOR_RANGE)
        views = np.where(np.outer(in_rows, in_columns), logits.views + prior, BACKGROUND_LOGIT)
        return logits._replace(views=views)


class PromptedLogits:
    """The models' outputs for a prompt. It retains the resized viewport, but not the image.

    Attributes:
        viewport: The box of the image that the maps cover.
        probability: The map that obeys the prompt, at the models' own levels.
    """

    def __init__(self, ensemble: Ensemble, viewport: Viewport, logits: list[Logits], prompt: Prompt) -> None:
        self._ensemble, self._viewport, self._logits, self._prompt = ensemble, viewport, logits, prompt
        self.viewport = viewport.box
        self._raw_probability = ensemble.average_probabilities(logits)
        self.probability = _apply_prompt(ensemble, self._raw_probability, prompt, viewport)

    def compute_probability(self, *, level: float | None = None) -> np.ndarray:
        """Returns `probability` at `level`, which overrides each model's own level."""
        if level is None:
            return self.probability
        probability = self._ensemble.average_probabilities(self._logits, level=level)
        return _apply_prompt(self._ensemble, probability, self._prompt, self._viewport)

    def compute_confidence(self) -> float:
        pixels = self._viewport.pixels_by_size[len(self.probability)]
        return self._ensemble.compute_confidence(self._logits, self.probability, pixels, one_lesion=False)

    @functools.cached_property
    def sharpness(self) -> float:
        """The sharpness of the selected lesion alone, before the points are enforced."""
        is_selected = self.probability >= self._ensemble.threshold
        is_connected = postprocessing.select_components(self._raw_probability > LOW_PROBABILITY, is_selected)
        return compute_sharpness(self._raw_probability * is_connected)

    def add_rotated_view(self) -> PromptedLogits:
        if not any(segmenter.predict_config.flips for segmenter in self._ensemble.segmenters):
            return self
        logits = self._viewport.add_rotated_view(self._logits, self._prompt)
        return PromptedLogits(self._ensemble, self._viewport, logits, self._prompt)


def compute_prompted_logits(
    ensemble: Ensemble, image: InputImage, prompt: Prompt, *, shape: tuple[int, ...]
) -> PromptedLogits:
    """Runs the models on the lesion that `prompt` selects. It takes the arguments of `segment_with_prompt`."""
    if len(prompt.points):
        for model in ensemble.models:
            check_point_support(model)

    def run_models(box: Box) -> PromptedLogits:
        viewport = Viewport(ensemble, image, box, shape=shape)
        return PromptedLogits(ensemble, viewport, viewport.compute_logits(prompt), prompt)

    if prompt.box:
        logits = run_models(pad_box(prompt.box, BOX_MARGIN, shape))
    else:
        logits = _locate_lesion(run_models, prompt, shape=shape, threshold=ensemble.threshold)
    return logits.add_rotated_view() if ensemble.supports_points else logits


def segment_with_prompt(
    ensemble: Ensemble, image: InputImage, prompt: Prompt, *, shape: tuple[int, ...]
) -> PromptedSegmentation:
    """Segments the lesion that `prompt` selects. The mask contains every positive point and no negative one.

    Args:
        ensemble: The model.
        image: The image.
        prompt: The output of `parse_prompt`.
        shape: The height and width that the prompt's coordinates refer to, and that the mask gets.

    Raises:
        UserError: If the prompt has points, and a model was not trained with clicks.
    """
    logits = compute_prompted_logits(ensemble, image, prompt, shape=shape)
    probability, viewport, threshold = logits.probability, logits.viewport, ensemble.threshold
    mask = _create_mask(probability, viewport, prompt, shape=shape, threshold=threshold)
    lesion_count = len(find_lesions(probability >= threshold)) if mask[to_slices(viewport)].any() else 0
    confidence = logits.compute_confidence() if lesion_count else 0.0
    review = ensemble.is_low_confidence(confidence) or lesion_count > 1
    return PromptedSegmentation(mask, confidence, review, probability, viewport)


def _locate_lesion(
    run_models: Callable[[Box], PromptedLogits], prompt: Prompt, *, shape: tuple[int, ...], threshold: float
) -> PromptedLogits:
    """Starts with the whole image, and returns the output for a viewport that follows the lesion."""

    def follow_lesion(logits: PromptedLogits, step_count: int) -> PromptedLogits:
        for _ in range(step_count):
            box = _choose_next_viewport(logits.probability >= threshold, logits.viewport, prompt, shape)
            if box == logits.viewport:
                break
            logits = run_models(box)
        return logits

    unzoomed = run_models((0, 0, shape[1], shape[0]))
    if (zoomed := follow_lesion(unzoomed, MAX_ZOOM_STEPS)) is not unzoomed:
        return zoomed
    points, half_size = prompt.points[prompt.labels == POSITIVE], (np.array(shape[::-1]) + 1) // 2
    if not len(points) or (np.ptp(points, axis=0) >= half_size - 1).any():
        return unzoomed
    if unzoomed.sharpness > MAX_BLURRED_SHARPNESS:
        return unzoomed
    half = run_models(_center_viewport(points + 0.5, half_size, shape))
    if half.sharpness < unzoomed.sharpness + SHARPNESS_TOLERANCE:
        return unzoomed
    zoomed = follow_lesion(half, 1)
    return zoomed if zoomed.sharpness > half.sharpness - SHARPNESS_TOLERANCE else half


def _choose_next_viewport(mask: np.ndarray, viewport: Box, prompt: Prompt, shape: tuple[int, ...]) -> Box:
    """Returns a square around the lesion in `mask` if it is small or cut off, and otherwise `viewport`."""
    if not (lesion_box := compute_bounding_box(mask)):
        return viewport
    origin, size, image_size = np.array(viewport[:2]), np.subtract(viewport[2:], viewport[:2]), shape[::-1]
    corners = np.reshape(lesion_box, (2, 2)) / len(mask)
    is_cut_off = ((corners[0] == 0) & (origin > 0)) | ((corners[1] == 1) & (origin + size < image_size))
    if np.ptp(corners, axis=0).max() >= MIN_FILL and not is_cut_off.any():
        return viewport
    points = np.concatenate([origin + corners * size, prompt.points[prompt.labels == POSITIVE] + 0.5])
    # A viewport smaller than the model's input would lose context and gain no detail.
    side = max(np.ptp(points, axis=0).max() / TARGET_FILL, size.max() / MAX_ZOOM_PER_STEP, len(mask))
    return _center_viewport(points, np.minimum(round(side), image_size), shape)


def _center_viewport(points: np.ndarray, size: np.ndarray, shape: tuple[int, ...]) -> Box:
    """Centers a box of `size` on the bounding box of `points`, and shifts it into an image of `shape`."""
    origin = np.rint((points.min(0) + points.max(0) - size) / 2).astype(int).clip(0, shape[::-1] - size)
    (left, top), (right, bottom) = origin.tolist(), (origin + size).tolist()
    return left, top, right, bottom


def _apply_prompt(
    ensemble: Ensemble, probability: np.ndarray, prompt: Prompt, viewport: Viewport
) -> np.ndarray:
    """Returns the probability map after enforcing the points, and keeping only the selected components."""
    size, threshold = len(probability), ensemble.threshold
    fractions = viewport.normalize_points(prompt.points)
    is_visible = ((fractions >= 0) & (fractions < 1)).all(1)
    positions, labels = fractions[is_visible] * size, prompt.labels[is_visible]
    for position, label in zip(positions, labels, strict=True):
        probability = _enforce_point(probability, position, is_positive=label == POSITIVE, threshold=threshold)

    columns, rows = positions.astype(int).T
    is_positive, is_selected = labels == POSITIVE, probability >= threshold
    if is_positive.any():
        is_selected = postprocessing.select_components(is_selected, (rows[is_positive], columns[is_positive]))
    elif prompt.box or ensemble.one_lesion:
        is_selected = postprocessing.select_largest_component(is_selected)
    if ensemble.one_lesion:
        is_selected = postprocessing.fill_holes(
            is_selected, kept_cells=(rows[~is_positive], columns[~is_positive])
        )
    return postprocessing.override_probability(probability, is_selected, threshold=threshold)


def _enforce_point(
    probability: np.ndarray, position: np.ndarray, *, is_positive: bool, threshold: float
) -> np.ndarray:
    """Adds the smallest Gaussian logit offset that gives the 2×2 cells around `position` the point's label."""
    size, sign = len(probability), 1 if is_positive else -1
    x_offsets, y_offsets = np.arange(size) + 0.5 - position[:, None]
    cells = np.ix_(np.abs(y_offsets) < 1, np.abs(x_offsets) < 1)

    def to_logits(values: np.ndarray | float) -> np.ndarray:
        clipped: np.ndarray = np.clip(values, PROBABILITY_EPSILON, 1 - PROBABILITY_EPSILON)
        return np.log(clipped / (1 - clipped))

    deficits = CORRECTION_MARGIN - sign * (to_logits(probability[cells]) - to_logits(threshold))
    if deficits.max() <= 0:
        return probability
    y_weights, x_weights = np.exp(-0.5 * (np.array([y_offsets, x_offsets]) / (CORRECTION_SIGMA * size)) ** 2)
    gaussian = np.outer(y_weights, x_weights)
    amplitude = (deficits / gaussian[cells]).max()
    return postprocessing.sigmoid(to_logits(probability) + sign * amplitude * gaussian).astype(np.float32)


def _create_mask(
    probability: np.ndarray, viewport: Box, prompt: Prompt, *, shape: tuple[int, ...], threshold: float
) -> np.ndarray:
    """Returns the mask at the image's size, clipped to `prompt.box`."""
    (left, top, right, bottom), box = viewport, prompt.box or viewport
    mask = postprocessing.compute_mask(probability, shape=(bottom - top, right - left), threshold=threshold)
    if box != (0, 0, shape[1], shape[0]):
        box_mask = mask[box[1] - top : box[3] - top, box[0] - left : box[2] - left]
        mask = np.zeros(shape, bool)
        mask[to_slices(box)] = box_mask
    # Points with opposite labels can share a cell of the probability map.
    mask[prompt.points[:, 1], prompt.points[:, 0]] = prompt.labels == POSITIVE
    return mask
