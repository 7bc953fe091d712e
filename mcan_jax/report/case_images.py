"""Renders single cases for the report: both contours, and heat maps."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from PIL import Image

from lesion_io.masks import binary_masks
from mcan_jax.data import batches
from mcan_jax.data.dataset import Dataset
from mcan_jax.evaluation.mask_sources import MaskSource
from mcan_jax.evaluation.saved_masks import create_thumbnail
from mcan_jax.evaluation.scoring import ImageScore
from mcan_jax.geometry.overlays import draw_contour
from mcan_jax.inference.postprocessing import resize_probability, sigmoid
from mcan_jax.inference.segmenter import Segmenter
from mcan_jax.report.heat_maps import create_grad_cam_fn
from mcan_jax.storage.model_file import TrainedModel

HEAT_MAP_SIZE, HEAT_MAP_OPACITY = 280, 0.65
CASES_PER_CATEGORY = 4
GROUND_TRUTH_COLOR = (20, 60, 255)


class RenderedCase(NamedTuple):
    score: ImageScore
    example: dict[str, Any]
    thumbnail: Image.Image
    overlay_jpeg: bytes


def select_case_indices(scores: Sequence[ImageScore]) -> dict[str, list[int]]:
    """Returns the indices of the worst, typical and best cases by IoU, from the min, median and max."""
    order = sorted(range(len(scores)), key=lambda index: (scores[index].metrics["iou"], scores[index].id))
    count, median_rank = min(CASES_PER_CATEGORY, len(order) // 3), len(order) // 2
    typical_ranks = sorted(range(len(order)), key=lambda rank: abs(rank - median_rank))[: count or len(order)]
    categories = {
        "Worst": order[:count],
        "Typical": [order[rank] for rank in typical_ranks],
        "Best": order[::-1][:count],
    }
    return {category: indices for category, indices in categories.items() if indices}


def render_case(
    score: ImageScore, example: dict[str, Any], dataset: Dataset, mask_source: MaskSource
) -> RenderedCase:
    """Draws the contours of the ground truth and the prediction on the example's thumbnail."""
    ground_truth = binary_masks.decode_stored_mask(example["native_mask"])
    (predicted,) = mask_source(batches.stack_examples([example]))
    thumbnail = create_thumbnail(example, dataset)
    overlay = thumbnail.copy()
    draw_contour(overlay, Image.fromarray(ground_truth), GROUND_TRUTH_COLOR)
    draw_contour(overlay, Image.fromarray(predicted.native))
    return RenderedCase(score, example, thumbnail, _encode_jpeg(overlay))


def render_heat_maps(cases: Mapping[str, RenderedCase], model: TrainedModel) -> dict[str, dict[str, bytes]]:
    """Returns each case's JPEGs by caption: the contours, the probability, and Grad-CAM at each probe."""
    segmenter, grad_cam_fn = Segmenter(model), create_grad_cam_fn(model)

    def render_images(case: RenderedCase) -> dict[str, bytes]:
        pixels = case.example["image"]
        (logits,) = segmenter.compute_logits(pixels[None])
        heat_maps = {"Probability": sigmoid(logits.at_level(segmenter.predict_config.level))} | grad_cam_fn(
            pixels
        )
        background = case.thumbnail.convert("L").convert("RGB")
        background.thumbnail((HEAT_MAP_SIZE, HEAT_MAP_SIZE))
        overlays = {name: _blend_heat_map(background, heat_map) for name, heat_map in heat_maps.items()}
        return {"Contours": case.overlay_jpeg} | overlays

    return {category: render_images(case) for category, case in cases.items()}


def _blend_heat_map(background: Image.Image, heat_map: np.ndarray) -> bytes:
    colors = matplotlib.colormaps["inferno"](
        resize_probability(heat_map, shape=background.size[::-1]), bytes=True
    )
    return _encode_jpeg(Image.blend(background, Image.fromarray(colors).convert("RGB"), HEAT_MAP_OPACITY))


def _encode_jpeg(image: Image.Image) -> bytes:
    image.save(buffer := io.BytesIO(), "JPEG", quality=85, subsampling=0)
    return buffer.getvalue()
