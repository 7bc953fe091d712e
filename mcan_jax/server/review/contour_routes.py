"""The routes that compute contours for the editor's slider, click tool and box tool. None changes a record."""

import functools
import threading
from typing import Any

import numpy as np
from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.responses import Response

from lesion_io.images.input_image import InputImage
from mcan_jax.geometry.components import find_lesions
from mcan_jax.geometry.rasterization import trace_borders
from mcan_jax.inference import postprocessing
from mcan_jax.inference.ensemble import Ensemble
from mcan_jax.inference.level_contours import LevelContours
from mcan_jax.inference.prompts import Prompt, parse_prompt
from mcan_jax.server.app import AsciiJsonResponse
from mcan_jax.server.decoding_pool import PixelBudget
from mcan_jax.server.review.image_repository import ImageRepository
from mcan_jax.server.review.prediction_worker import PredictionWorker
from mcan_jax.server.review.prompt_edits import Click, compute_click_edit, trace_replaced_lesions
from mcan_jax.server.review.shapes import (
    MAX_LEVEL_OFFSET,
    EditShape,
    PixelIndex,
    rasterize_shapes,
    serialize_contours,
)

SLIDER_STEPS_PER_LEVEL = 4
MAX_DECODED_SIZE = 6144  # The longer side of the cached image, which bounds it to 150 MB.


class MaskRequest(BaseModel):
    shapes: list[EditShape]


class ClickRequest(MaskRequest):
    clicks: list[tuple[PixelIndex, PixelIndex, bool]] = Field(min_length=1)  # As in `Click`.


class BoxRequest(MaskRequest):
    box: tuple[PixelIndex, PixelIndex, PixelIndex, PixelIndex]


class PromptRunner:
    """Runs prompts on a review's images. It caches the last image, whose decoding is slower than the model."""

    def __init__(self, repository: ImageRepository, worker: PredictionWorker, pixel_budget: PixelBudget):
        self._repository, self._worker, self._pixel_budget = repository, worker, pixel_budget
        self._decode_cached = functools.lru_cache(1)(self._decode_image)
        self._decoding_lock = threading.Lock()
        self._prepared_ensemble: Ensemble | None = None

    def run_model(self, image_id: str, shape: tuple[int, int], prompt: Prompt | None) -> LevelContours:
        image = self._load_image(image_id)
        return LevelContours(self._worker.predictor.ensemble, image, shape=shape, prompt=prompt)

    def prepare_image(self, image_id: str, shape: tuple[int, int]) -> None:
        """Decodes the image and loads the model's click graph, so that the first click is fast too."""
        self._load_image(image_id)
        predictor = self._worker.predictor
        if predictor.supports_points and predictor.ensemble is not self._prepared_ensemble:
            self._prepared_ensemble = predictor.ensemble
            self.run_model(image_id, shape, parse_prompt([(0, 0)], None, shape=shape))

    def _load_image(self, image_id: str) -> InputImage:
        with self._decoding_lock:
            return self._decode_cached(image_id)

    def _decode_image(self, image_id: str) -> InputImage:
        record = self._repository.get_record(image_id)
        size = min(record.width, MAX_DECODED_SIZE), min(record.height, MAX_DECODED_SIZE)
        with self._pixel_budget.reserve(record.width * record.height):
            return InputImage(self._repository.open_image(record).decode_region((0, 0, 1, 1), size))


def create_contour_router(
    repository: ImageRepository, worker: PredictionWorker, pixel_budget: PixelBudget
) -> APIRouter:
    router, runner = APIRouter(), PromptRunner(repository, worker, pixel_budget)

    def get_image_shape(image_id: str) -> tuple[int, int]:
        record = repository.get_record(image_id)
        return record.height, record.width

    @router.get("/level-contours")
    def get_level_contours(image_id: str) -> Response:
        """With `area`, the page checks that the saved mask is this model's, before the slider uses these."""
        record = repository.get_record(image_id)
        shape = record.height, record.width
        with pixel_budget.reserve(record.width * record.height):
            output = LevelContours(worker.predictor.ensemble, repository.open_image(record), shape=shape)
            mask = postprocessing.compute_mask(
                output.compute_probability(), shape=shape, threshold=output.threshold
            )
        area = int(np.count_nonzero(mask))
        return AsciiJsonResponse({"area": area, "contoursByLevel": _serialize_levels(output)})

    @router.post("/borders")
    def get_borders(image_id: str, request: MaskRequest) -> Response:
        """The slider moves these borders if the mask is not the model's own."""
        lesions = []
        for lesion in find_lesions(rasterize_shapes(request.shapes, image_shape=get_image_shape(image_id))):
            borders, holes = map(serialize_contours, trace_borders(lesion))
            lesions.append({"area": lesion.area, "borders": borders, "holes": holes})
        return AsciiJsonResponse(lesions)

    @router.post("/prepare-prompts")
    def prepare_prompts(image_id: str) -> None:
        runner.prepare_image(image_id, get_image_shape(image_id))

    @router.post("/click")
    def outline_click(image_id: str, request: ClickRequest) -> Response:
        shape, clicks = get_image_shape(image_id), [Click(*click) for click in request.clicks]
        parse_prompt([clicks[-1][:2]], None, shape=shape)  # Raises if the click is outside the image.
        run_model = functools.partial(runner.run_model, image_id, shape)
        contours = compute_click_edit(request.shapes, clicks, image_shape=shape, run_model=run_model)
        return AsciiJsonResponse({"contours": serialize_contours(contours)})

    @router.post("/box")
    def outline_box(image_id: str, request: BoxRequest) -> Response:
        shape = get_image_shape(image_id)
        output = runner.run_model(image_id, shape, parse_prompt(None, None, request.box, shape=shape))
        replaced = trace_replaced_lesions(request.shapes, request.box, output, image_shape=shape)
        return AsciiJsonResponse(
            {"replacedContours": serialize_contours(replaced), "contoursByLevel": _serialize_levels(output)}
        )

    return router


def _serialize_levels(output: LevelContours) -> dict[str, Any]:
    """Returns the contours at every slider step, by level offset, so that the slider needs no request."""
    max_step = MAX_LEVEL_OFFSET * SLIDER_STEPS_PER_LEVEL
    return {
        f"{offset:g}": serialize_contours(output.compute_contours(level_offset=offset))
        for offset in (step / SLIDER_STEPS_PER_LEVEL for step in range(-max_step, max_step + 1))
    }
